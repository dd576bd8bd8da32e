"""`cm6 prepare chat` and `cm6 prepare text --separate`."""

import csv
import functools
import io
import json
import random
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from cm6.data.opening import open_curriculum
from cm6.errors import UserError
from cm6.text.chat import Chat
from cm6.text.chat.conversations import comparable, conversation_in
from tests.harness import Run, Tamper, contents
from tests.text.chats import CLOSERS, TEMPLATES, chat_tokenizer, said, some_conversations
from tests.text.corpora import PLANTED, jsonl, some_documents, some_text

CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
WITH_A_CALL = [
    said("user", "ka"),
    said("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    said("tool", "2"),
    said("assistant", "to"),
]


@functools.cache
def tokenizer_for(kind):
    return chat_tokenizer(TEMPLATES[kind])


def trained_texts(tokenizer, messages, tools=None):
    _, tokens, trained = Chat(tokenizer).encode({"messages": messages, "tools": tools})
    assert tokens.tolist() == tokenizer.apply_chat_template(messages, tools, return_dict=False)
    runs = np.split(np.arange(len(tokens)), 1 + np.flatnonzero(np.diff(trained)))
    return [tokenizer.decode(tokens[run].tolist()) for run in runs if trained[run[0]]]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_assistants_words_and_the_end_of_its_turn_are_trained(kind):
    rng = random.Random(kind)
    for _ in range(30):
        echo = some_text(rng, 2)  # Both sides may say the same.
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 4)
        messages = [said(role, rng.choice([echo, some_text(rng, 3), f"{echo} \n"])) for role in roles]
        answers = [one["content"] for one in messages if one["role"] == "assistant"]
        answers = list(map(str.strip, answers)) if kind in ("llama", "gemma") else answers
        answers[-1] = "<think></think>" * (kind == "qwen3") + answers[-1]
        assert trained_texts(tokenizer_for(kind), messages) == [answer + CLOSERS[kind] for answer in answers]


@pytest.mark.parametrize("kind", sorted(set(TEMPLATES) - {"gemma"}))
def test_a_tool_call_is_trained_and_its_result_is_not(kind):
    call, answer = trained_texts(tokenizer_for(kind), WITH_A_CALL, TOOLS)
    assert call == f"<call>{json.dumps(CALL)}</call>" + ("<|eom_id|>" if kind == "llama" else CLOSERS[kind])
    assert answer.removeprefix("<think></think>") == "to" + CLOSERS[kind]


def test_thoughts_a_greeting_a_turn_of_weight_0_and_a_quoted_end():
    thinking = [said("user", "ka"), said("assistant", "<think>hm</think>to")] * 2
    assert trained_texts(tokenizer_for("qwen3"), thinking) == ["to<|im_end|>", "<think>hm</think>to<|im_end|>"]
    messages = [said("assistant", "hi"), said("user", "a"), said("assistant", "b", weight=0), said("user", "c")]
    messages += [said("assistant", "d<|im_end|>e"), said("user", "f")]
    assert trained_texts(tokenizer_for("chatml"), messages) == ["hi<|im_end|>", "d<|im_end|>e<|im_end|>"]


UNCLEAR = {
    "has no chat template": (None, WITH_A_CALL),
    "refuses the conversation: No tools": (TEMPLATES["gemma"], WITH_A_CALL),
    "with no token": (TEMPLATES["chatml"].replace("<|im_end|>", ""), WITH_A_CALL),
    "drops a tool call of message 2": (TEMPLATES["chatml"].replace("m.tool_calls or", ""), WITH_A_CALL),
    "doesn't show where message 2": (
        TEMPLATES["chatml"].replace("{{ m.role }}", "{{ m.content | length }}"),
        [said("user", "a"), said("assistant", "b")],
    ),
}


@pytest.mark.parametrize("message", UNCLEAR)
def test_a_span_is_never_guessed(message):
    with pytest.raises(UserError, match=message):
        trained_texts(chat_tokenizer(UNCLEAR[message][0]), UNCLEAR[message][1])


PLAIN = [said("system", "s"), said("user", "q\n\nr"), said("assistant", "a")]
FORMS = [
    {"messages": json.dumps(PLAIN)},
    {"messages": [one | {"content": [{"type": "text", "text": one["content"]}], "tool_calls": None} for one in PLAIN]},
    {"conversations": [{"from": "human", "value": "q\n\nr"}, {"from": "gpt", "value": "a"}], "system": "s"},
    {"prompt": "q\n\nr", "completion": "a", "system": "s"},
    {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
    {"instruction": "q", "input": "r", "output": "a", "system": "s", "text": "all of it"},
]


@pytest.mark.parametrize("record", FORMS)
def test_each_form_is_the_same_conversation(record):
    assert [said(one["role"], one["content"]) for one in conversation_in(record)[0]["messages"]] == PLAIN


def test_tool_calls_in_json_are_the_same_and_a_prompts_answers_are_not_trained():
    as_json = {"type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    openai = [WITH_A_CALL[0], said("assistant", None, tool_calls=[as_json]), *WITH_A_CALL[2:]]
    speakers, texts = ("human", "function_call", "observation", "gpt"), ("ka", json.dumps(CALL), 2, "to")
    sharegpt = [{"from": speaker, "value": text} for speaker, text in zip(speakers, texts, strict=True)]
    for record in ({"messages": openai}, {"conversations": sharegpt}):
        conversation = json.dumps(conversation_in(record | {"tools": json.dumps(TOOLS)})[0])
        assert comparable(conversation) == json.dumps({"messages": WITH_A_CALL, "tools": TOOLS})
    pair = conversation_in({"prompt": WITH_A_CALL[:3], "completion": "to"})[0]
    assert trained_texts(tokenizer_for("chatml"), pair["messages"]) == ["to<|im_end|>"]


@pytest.fixture
def prepare(cm6, tmp_path):
    tokenizer_for("chatml").save_pretrained(tmp_path / "tokenizer")

    def run(records, *flags, kind="chat", out="out", status=0):
        shutil.rmtree(tmp_path / out, ignore_errors=True)
        if isinstance(file := records, list):
            (file := tmp_path / "a.jsonl").write_text(jsonl(records))
        usual = (
            "--tokenizer",
            tmp_path / "tokenizer",
            "--block-size=64",
            "--validation-share=0",
            "--out",
            tmp_path / out,
        )
        return cm6("prepare", kind, file, *usual, *flags, status=status)

    run.out = tmp_path / "out"
    return run


def sequences_in(folder):
    """Each state's inputs, and its targets by their places."""
    curriculum = open_curriculum(folder)
    rows = curriculum.rows(np.arange(curriculum.states), np.zeros(curriculum.states))
    pairs = zip(rows["x"], rows["y"], rows["length"], strict=True)
    return [(x[:n].tolist(), {at: y[at] for at in np.flatnonzero(y >= 0)}) for x, y, n in pairs]


def test_a_conversation_is_a_state_and_what_is_left_out_is_counted(prepare):
    records, tokenizer = some_conversations(), tokenizer_for("chatml")
    others = [{"prompt": "ka " * 128, "completion": "to"}, {"prompt": "ka", "completion": ""}, {"messages": PLAIN[:2]}]
    report = prepare(others + records, "--block-size=128", "--json")
    assert (report["states"], report["too_long_conversations"], report["empty_conversations"]) == (40, 1, 2)
    for record, (x, targets) in zip(records, states := sequences_in(prepare.out), strict=True):
        assert x == tokenizer.apply_chat_template(record["messages"], return_dict=False)
        assert all(x[at + 1] == target for at, target in targets.items())
        answers = (one["content"] + "<|im_end|>" for one in record["messages"][1::2])
        assert tokenizer.decode(list(targets.values())) == "".join(answers)
    assert report["trained_tokens"] == sum(len(targets) for _, targets in states)
    alone = contents(prepare.out)
    assert "assistant\n⟦kato<|im_end|>⟧\n" in prepare(others + records, "--block-size=128", "--workers=2")
    assert contents(prepare.out) == alone


def test_the_report_is_printed_under_an_ascii_locale(prepare, monkeypatch):
    monkeypatch.setattr("sys.stdout", ascii_only := io.TextIOWrapper(io.BytesIO(), "ascii"))
    prepare([{"messages": PLAIN}])
    assert rb"\u27e6a<|im_end|>" in ascii_only.buffer.getvalue()


def test_the_printed_report_has_the_notes_and_the_unread_fields(prepare):
    printed = prepare([{"messages": PLAIN, "tools": TOOLS, "images": ["a.png"], "source": "web"}], "--block-size=128")
    assert "WARNING: 1 conversation(s) have `images`, which isn't read" in printed
    assert "Fields that weren't read: source." in printed


def test_parquet_and_named_columns_read_alike(prepare, tmp_path):
    records = [{"messages": WITH_A_CALL[:1] + WITH_A_CALL[3:]}, {"messages": WITH_A_CALL}]
    prepare(records, "--block-size=99")
    expected = sequences_in(prepare.out)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    prepare(tmp_path / "a.parquet", "--block-size=99")
    assert sequences_in(prepare.out) == expected
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["q", "a"], ["ka", "to"]])
    prepare(tmp_path / "a.csv", "--prompt-field=q", "--completion-field=a")
    assert sequences_in(prepare.out) == expected[:1]


BAD = {
    "line 1 has no field 'messages'. Its fields are: q. Choose with --prompt-field": ([{"q": "a"}],),
    "line 1 has the role 'narrator'": ([{"messages": [said("narrator", "a")]}],),
    "line 1 has a message with no content": ([{"messages": [{"role": "user", "text": "a"}]}],),
    "line 1 has 'a' for a message": ([{"messages": ["a"]}],),
    "is not all text": ([{"messages": [said("user", [{"type": "image"}])]}],),
    "go together": ([], "--prompt-field=q"),
    "Nothing is left to train on: 1 too long conversations": ([{"messages": PLAIN}], "--block-size=4"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_conversations_are_named(prepare, message):
    assert message in prepare(*BAD[message], status=2)


@pytest.mark.parametrize("block", [3, 7, 64])
def test_a_long_document_is_cut_so_that_each_token_is_trained_once_after_the_start_token(prepare, block):
    documents = some_documents(12)
    prepare(documents, "--separate", f"--block-size={block}", kind="text")
    streams = [[*tokenizer_for("chatml").encode(one["text"]), 0] for one in documents]
    states = sequences_in(prepare.out)
    assert [y for _, targets in states for y in targets.values()] == [y for stream in streams for y in stream[1:]]
    assert [x[at] for x, targets in states for at in targets] == [x for stream in streams for x in stream[:-1]]
    assert {(x[0], len(x) <= block) for x, _ in states} == {(320, True)}


DAMAGE = {
    "opens with a wrong mark": lambda files: files.trained.put(0, True),
    "a different number of trained tokens": lambda files: files.trained.put(1, True),
    "doesn't cover each document": lambda files: files.sequences["end"].put(0, files.sequences["end"][0] - 1),
    "is empty": lambda files: files.sequences["end"].put(0, 0),
    "longer than the block": lambda files: files.manifest["rows"].update(block_size=9),
    "is out of range": lambda files: files.tokens.put(3, 330),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_audit_finds_sequences_that_dont_fit(prepare, cm6, message):
    prepare(some_conversations())
    DAMAGE[message](files := Tamper(prepare.out))
    files.reseal()
    assert message in cm6("audit", prepare.out, status=1)


def test_chat_and_documents_mix_and_the_ledger_counts_trained_tokens(prepare, cm6, tmp_path):
    documents = [*some_documents(9), {"id": "long", "text": f"{some_text(random.Random(0), 40)} {PLANTED}"}]
    reports = prepare(some_conversations(), "--json", out="a"), prepare(documents, "--separate", "--json", kind="text")
    (tmp_path / "mix.yaml").write_text(
        f"stages: [parts: {{{tmp_path}/a: {{passes: 1}}, {prepare.out}: {{passes: 1}}}}]"
    )
    cm6("mix", tmp_path / "mix.yaml", "--out", tmp_path / "mix")
    run = Run(tmp_path / "run", tmp_path / "mix", ("model.kind=causal",)).train("run.stop_after_step=2").train()
    counted = run.report["exposures"]["prediction_targets"]
    assert counted == sum(report["trained_tokens"] for report in reports) == np.fromfile(run.weights, "<f4").sum()
    whole, some = (
        cm6("trace", run.path, *query, "--json")["showings"] for query in (["--document=long"], ["--text=zebra"])
    )
    assert len(whole) > len(some) == 1
    assert "zebra" in some[0]["target"]
