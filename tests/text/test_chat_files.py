"""Whatever a chat record holds that bears on training is honoured, or else named and counted.

Each folder in cases/chat has an input with a trait of a public one, a template, and mostly a plain twin.
"""

import json
import math
import random
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers

from cm6.data.opening import open_curriculum
from cm6.errors import UserError
from cm6.text.chat import Chat, template, turns
from cm6.text.tokenizing import prepare_chat
from tests.text.chats import TEMPLATES, chat_tokenizer, said
from tests.text.corpora import jsonl

CASES = Path(__file__).parent / "cases/chat"
REASONING = "dropped", "an answer's reasoning"


def template_of(case):
    return (CASES / case / "template.jinja").read_text()


PLAIN, WITH_TOOLS = template_of("turn-flags"), template_of("padded-nulls")


def tokenizer_with(source):
    file = str(CASES / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<|done|>", chat_template=source)


@pytest.fixture
def prepare(tmp_path_factory):
    """The report, with each state's text as `texts`, and the notes' counts as `noted`."""

    def run(source, chat_template=PLAIN, **options):
        folder = tmp_path_factory.mktemp("chat")
        tokenizer_with(chat_template).save_pretrained(folder / "tokenizer")
        if isinstance(records := source, list):
            (source := folder / "a.jsonl").write_text(jsonl(records))
        usual = {"block_size": 512, "validation_share": 0, "workers": 1}
        report = prepare_chat([source], folder / "out", folder / "tokenizer", **usual | options)
        curriculum = open_curriculum(folder / "out")
        texts = [curriculum.describe(state, 0)["text"] for state in range(curriculum.states)]
        noted = {(note["kind"], note["subject"]): note["count"] for note in report["notes"]}
        return report | {"texts": texts, "noted": noted}

    return run


# The count that the twin has, and the notes.
TWINS = {
    "turn-flags": ("trained_tokens", 51, {("marked_turn", name): 1 for name in ("loss_mask", "loss_weight", "train")}),
    "bad-answers": ("trained_tokens", 17, {("marked_record", "label"): 1}),
    "dropped-reasoning": ("trained_tokens", 34, {REASONING: 2}),
    "trailing-user": ("trained_tokens", 56, {("cut", ""): 1}),
    "dropped-message": ("tokens", 78, {("respelled", "`system` for `developer`, or `tool` for `ipython`"): 1}),
    "functions-field": ("tokens", 194, {}),
    "chosen-answer": ("trained_tokens", 33, {}),
    "padded-nulls": ("trained_tokens", 53, {("padding", ""): 2}),
    "twice-encoded": ("trained_tokens", 26, {}),
    "turns-as-json": ("trained_tokens", 17, {}),
    "dropped-tools": ("trained_tokens", 27, {("dropped", "their `tools`"): 1}),
    "dropped-images": ("trained_tokens", 8, {("left_aside", "images"): 1}),
    "value-parts": ("trained_tokens", 73, {}),
    "python-list": ("tokens", 55, {}),
    "lists-by-key": ("tokens", 55, {}),
}


@pytest.mark.parametrize("case", TWINS)
def test_a_case_is_trained_as_its_twin_and_any_difference_is_counted(prepare, case):
    (name, count, notes), source = TWINS[case], template_of(case)
    ours, twin = (prepare(next((CASES / case).glob(f"{file}.*")), source) for file in ("input", "twin"))
    assert (ours["texts"], ours[name], ours["noted"]) == (twin["texts"], count, notes)
    assert not any(note["warning"] for note in twin["notes"])


@pytest.mark.parametrize("case", ["string-arguments", "template-options"])
def test_a_case_has_the_text_that_transformers_gives_its_file(prepare, case):
    record = json.loads((CASES / case / "input.jsonl").read_text())
    options = record.get("chat_template_kwargs", {}) | {"tools": record.get("tools"), "tokenize": False}
    (text,) = prepare([record], template_of(case))["texts"]
    theirs = tokenizer_with(template_of(case)).apply_chat_template(record["messages"], **options)
    assert text.replace("⟦", "").replace("⟧", "") == theirs
    assert '⟦CALL water{"bed": "east"}<|done|>⟧' in text or "effort\nlow" in text


ASKED, ANSWER = said("user", "q"), said("assistant", "a")
ONE = "<|turn|>user\nq<|done|><|turn|>assistant\n⟦a<|done|>⟧"


def twice(**first):
    """Two exchanges, with these fields in the first answer."""
    return {"messages": [ASKED, said("assistant", "b") | first, ASKED, ANSWER]}


def trained(report):
    return ["".join(part.partition("<|done|>")[0] for part in text.split("⟦")[1:]) for text in report["texts"]]


def test_a_mark_is_honoured_however_it_is_spelled(prepare):
    against = [{"weight": value} for value in ("0", " 0.0", False, "False", -1)]
    against += [{"Train": "no"}, {"loss": False}, {"masked": True}, {"label": False}, {"weight": 1, "training": 0}]
    against += [{"content": [{"type": "text", "text": "b", "weight": 0}]}, {"train_detail": [{"train": False}]}]
    for_it = [{"weight": value} for value in ("1", True, None, math.nan, "")] + [{"masked": False}]
    report = prepare([*(twice(**one) for one in against + for_it), twice() | {"loss_mask": [0, 0, 0, 1]}])
    assert trained(report) == ["a"] * len(against) + ["ba"] * len(for_it) + ["a"]
    assert report["noted"]["marked_turn", "weight"] == 5


def test_a_record_that_is_marked_is_left_out_and_counted(prepare):
    marks = {"label": "FALSE"}, {"Label": False}, {"weight": 0}, {"kto_tag": False}, {"skip": 1}
    records = [{"messages": [ASKED, ANSWER | {"weight": 0}]}, *(twice() | mark for mark in marks)]
    report = prepare([*records, {"messages": [ASKED, ANSWER], "label": True}])
    assert (report["texts"], report["excluded_conversations"], report["empty_conversations"]) == ([ONE], 6, 0)
    with pytest.raises(UserError, match=r"Nothing is left to train on: 1 excluded .* since `label` marks"):
        prepare(records[1:2])


NAMED = {
    ("unclear_mark", "label"): twice() | {"label": 0},  # It may be a class.
    ("unclear_mark", "weight"): twice(weight=0.5),
    ("unclear_mark", "mask"): twice(mask=True),
    ("marked_other_role", "train"): {"messages": [ASKED | {"train": True}, ANSWER]},
    ("empty_prompt", ""): {"prompt": math.nan, "completion": "a"},
    ("gap_as_word", "NaN"): twice(content="NaN"),
    ("as_written", "accents as separate characters"): twice(content="cafe\u0301"),
    ("as_written", "no-break spaces between most words"): twice(content="a\xa0b"),
    ("left_aside", "context"): {"prompt": "q", "completion": "a", "context": "the passage"},
    ("left_aside", "reasoning"): twice() | {"reasoning": "hm"},
    ("left_aside", "functions"): twice() | {"functions": "main, parse"},
    ("left_aside", "chosen"): twice() | {"chosen": "another"},
    ("left_aside", "system"): {"messages": [said("system", "s"), ASKED, ANSWER], "system": "other"},
    ("left_aside", "messages.thoughts"): twice(thoughts="hm"),
    ("dropped", "their `documents`"): twice() | {"documents": [{"text": "the passage"}]},
    ("dropped", "the option `effort`"): twice() | {"chat_template_kwargs": '{"effort": "low"}'},
    ("dropped", "the option `chat_template`"): twice() | {"chat_template_kwargs": {"chat_template": "other"}},
    ("dropped", "a tool call"): twice(weight=0, tool_calls=[{"name": "water"}]),
    ("dropped", "words of a `tool` message"): {"messages": [ASKED, said("tool", "2"), ANSWER]},
    REASONING: twice(reasoning_content="b"),  # The answer says the same, once.
    ("held_out_name", "their `split`"): twice() | {"split": "test"},
}


def test_what_cant_be_honoured_is_named_with_its_first_record_on_any_number_of_workers(prepare):
    records = [record | {"id": " ".join(note)} for note, record in NAMED.items()]
    report = prepare(records * 2, template_of("dropped-message"), workers=2)
    warnings = [note for note in report["notes"] if note["warning"]]
    found = {(note["kind"], note["subject"]): (note["count"], note["first"]) for note in warnings}
    assert found == {note: (2, " ".join(note)) for note in NAMED}
    assert all(note["text"].startswith("WARNING: 2 conversation(s) ") for note in warnings)
    assert report["conversations"] == 2 * len(NAMED)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_plain_fields_change_nothing_and_raise_no_alarm(prepare, tmp_path, form):
    plain = {"id": 1, "source": "web", "prompt": "q", "finish_reason": "stop", "images": [], "split": "train"}
    records = [{"messages": [ASKED | {"lang": "en"}, ANSWER]} | plain]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    report = prepare(records if form == "jsonl" else tmp_path / "a.parquet")
    assert (report["texts"], report["notes"]) == ([ONE], [])
    assert report["unread_fields"] == dict.fromkeys(("finish_reason", "messages.lang", "prompt", "source", "split"), 1)


def test_pictures_in_parquet_are_counted_where_a_row_has_any(prepare, tmp_path):
    records = [{"messages": [ASKED, ANSWER], "images": some} for some in ([{"bytes": b"\xff\xd8"}], [], None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert prepare(tmp_path / "a.parquet")["noted"] == {("left_aside", "images"): 1}


def test_what_a_template_does_use_is_trained_with_no_note(prepare):
    source = "{{ documents[0].text if documents }}" + PLAIN.replace(
        "{{ m.content }}", "{{ m.name }}:{{ m.content | replace('\n\n', '\n') }}"
    )
    report = prepare([{"messages": [said("user", "q\n\nr", name="Ann"), ANSWER], "documents": [{"text": "d"}]}], source)
    assert report["texts"] == ["d<|turn|>user\nAnn:q\nr<|done|><|turn|>assistant\n⟦:a<|done|>⟧"]
    assert (report["notes"], report["unread_fields"]) == ([], {})


def test_a_gap_is_no_text(prepare, tmp_path):
    gaps = [{"prompt": "q", "completion": math.nan}, {"messages": [ASKED, said("assistant", math.nan)]}]
    kept = [{"instruction": "q", "input": math.nan, "output": "a", "system": math.nan}, twice(content=math.nan)]
    report = prepare(gaps + kept)
    assert (report["texts"][0], trained(report), report["empty_conversations"]) == (ONE, ["a", "a"], 2)
    assert report["noted"] == {("empty_answer", ""): 1, ("no_answer", ""): 2}
    (tmp_path / "a.csv").write_text("prompt,completion\nq,NaN\nq,a\n")
    assert prepare(tmp_path / "a.csv")["texts"] == [ONE]


SAVED = {
    "capitals": "PROMPT,Completion,WEIGHT\nq,a,1\nq,b,0\n",
    "a line for Excel": "sep=|\nprompt|completion\nq|a\n",
    "spaces after the separators": 'prompt, completion, source\nq, a, "web, mostly"\n',
    "an answer that repeats the prompt": f'prompt,completion\nq,"{[ASKED, ANSWER]}"\n',
    "an answer beside the messages": f'messages,response\n"{[ASKED]}",a\n',
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_as_it_is_saved_reads_as_a_clean_one(prepare, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert prepare(tmp_path / "a.csv")["texts"] == [ONE]


def test_an_answer_in_json_stays_text(prepare):
    answers = [json.dumps(one) for one in ([1, 2], {"role": "admin"}, [said("user", "hi"), said("assistant", "ho")])]
    assert trained(prepare([{"prompt": "q", "completion": answer} for answer in answers])) == answers


def calling(arguments, **properties):
    tools = [{"name": "f", "parameters": {"properties": properties}}] if properties else None
    call = said("assistant", "", tool_calls=[{"name": "f", "arguments": arguments}])
    return {"messages": [ASKED, call], "tools": tools}


def test_a_schema_that_is_nested_too_deeply_is_refused(prepare, tmp_path):
    depth = sys.getrecursionlimit() * 7 // 10  # Compiling raises the limit, so it depends on the tests before this one.
    tool = '{"name": "f", "parameters": ' + '{"items": ' * depth + "1" + "}" * (depth + 1)
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "q", "completion": "a", "tools": [{tool}]}}')
    with pytest.raises(UserError, match=r"line 1 is nested too deeply"):
        prepare(tmp_path / "a.jsonl")


def test_a_null_that_is_meant_stays(prepare):
    nullable, text = {"type": ["string", "null"]}, {"type": "string"}
    records = [
        calling({"a": None, "b": None, "c": None}, a=nullable, b=text, c=None),
        calling('{"b": null}', b=text, c=None),  # Arrow pads no text.
        calling({"a": None}),
    ]
    report = prepare(records, WITH_TOOLS)
    assert trained(report) == ['CALL f{"a": null}', 'CALL f{"b": null}', 'CALL f{"a": null}']
    assert report["noted"] == {("padding", ""): 2, ("null_argument", ""): 2}


def test_a_template_that_prints_the_arguments_gets_the_files_text_and_not_pythons(prepare):
    source = WITH_TOOLS.replace(" + (c.function.arguments | tojson)", " ~ c.function.arguments")
    assert trained(prepare([calling('{"a":true}'), calling({"a": True})], source)) == [
        'CALL f{"a":true}',
        'CALL f{"a": true}',
    ]


NUMBERED = TEMPLATES["chatml"].replace("{{ m.role }}\n", "{{ m.role }} {{ loop.index }}\n")
NUMBERED = NUMBERED.replace("assistant\n{% endif", "assistant {{ messages | length + 1 }}\n{% endif")


@pytest.mark.parametrize("source", [*TEMPLATES.values(), NUMBERED], ids=[*TEMPLATES, "numbered"])
def test_a_long_conversation_has_the_marks_that_its_whole_history_gives(source, monkeypatch):
    rng, chat, messages = random.Random(source), Chat(chat_tokenizer(source)), [said("system", "s")]
    for number in range(20):
        messages.append(said("user", f"ka {number}"))
        for _ in range(rng.randint(0, 2) * ("tool_calls" in source)):
            messages += [said("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": {}}}])]
            messages += [said("tool", "2")]
        messages.append(said("assistant", f"to {number}", weight=int(rng.random() < 0.8)))
    ours = chat.encode({"messages": messages})[2]
    monkeypatch.setattr(turns, "_FEW", len(messages))
    assert ours.tolist() == chat.encode({"messages": messages})[2].tolist()


def test_the_messages_that_are_rendered_grow_in_line_with_the_turns(monkeypatch):
    tokenizer, rendered = tokenizer_with(PLAIN), []
    chat, apply = Chat(tokenizer), tokenizer.apply_chat_template

    def counting(messages, *others, **options):
        rendered.append(len(messages))
        return apply(messages, *others, **options)

    def cost(count, **limit):
        rendered.clear()
        chat.encoded({"messages": [ASKED, ANSWER] * count}, **limit)
        return sum(rendered)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    assert cost(200) < 4.1 * cost(50)
    assert (cost(200, most=512), cost(400, most=512)) == (2 * 400, 0)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_template_that_loops_is_stopped(prepare, monkeypatch, workers):
    monkeypatch.setattr(template, "MOST_SECONDS", 0.3)
    loop = "{% for a in range(99999) %}{% for b in 'x' * 99999 %}{% endfor %}{% endfor %}"
    with pytest.raises(UserError, match=r"'a\.jsonl:1': The chat template has run for 0\.3 seconds"):
        prepare([calling({}, a={})], "{% if tools %}" + loop + "{% endif %}" + WITH_TOOLS, workers=workers)
