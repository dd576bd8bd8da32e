"""A chat template that writes the date gets that of the curriculum."""

import datetime
import json

import pytest

from cm6.data.manifest import read_manifest
from cm6.errors import UserError
from cm6.text import scoring
from cm6.text.chat import Chat
from cm6.text.tokenizing import prepare_chat
from tests.harness import Run
from tests.text.chats import TEMPLATES, chat_tokenizer, some_conversations
from tests.text.corpora import jsonl

RECORDS = some_conversations(9)
DAYS = [(datetime.date.today() - datetime.timedelta(back)).isoformat() for back in (40, 3)]


def dated(form="%B %d, %Y"):
    return f"{{% macro day() %}}{{{{ strftime_now('{form}') }}}}{{% endmacro %}}{{{{ day() }}}}" + TEMPLATES["chatml"]


@pytest.fixture
def prepare(tmp_path):
    def run(name, records, date, template=None):
        chat_tokenizer(template or dated()).save_pretrained(tmp_path / "tokenizer")
        (tmp_path / "a.jsonl").write_text(jsonl(records))
        options = {"validation_share": 0, "workers": 1, "date": date}
        return prepare_chat([tmp_path / "a.jsonl"], tmp_path / name, tmp_path / "tokenizer", 128, **options)

    return run


@pytest.fixture
def scored(cm6, tmp_path):
    """Train on a curriculum, and score all the records."""

    def run(name):
        (tmp_path / "all.jsonl").write_text(jsonl(RECORDS))
        Run(tmp_path / "run", tmp_path / name, ("model.kind=causal",)).train()
        return cm6("eval", tmp_path / "run", "--documents", tmp_path / "all.jsonl", "--json")

    return run


def test_the_date_is_todays_or_the_one_given_and_is_kept_only_if_the_template_asks(prepare, tmp_path):
    tokenizer, messages = chat_tokenizer("\n  {% if 1 %}\n" + dated() + "{% endif %}"), RECORDS[0]["messages"]
    assert Chat(tokenizer).render(messages) == tokenizer.apply_chat_template(messages, tokenize=False)
    report = prepare("a", RECORDS, "2025-01-31")
    assert report["example"].startswith("January 31, 2025<|im_start|>")
    assert read_manifest(tmp_path / "a").rows.tokenizer.template_date == report["template_date"] == "2025-01-31"
    prepare("b", RECORDS, None, TEMPLATES["chatml"])
    assert "template_date" not in (tmp_path / "b/manifest.json").read_text()
    with pytest.raises(UserError, match="--date takes a day such as"):
        prepare("c", RECORDS, "31/01/2025")


def test_each_part_of_a_mix_is_searched_with_its_own_date_and_scores_have_the_latest(
    prepare, scored, cm6, tmp_path, monkeypatch
):
    prepare("a", RECORDS[:4], DAYS[0]), prepare("b", RECORDS[4:8], DAYS[1])
    parts = {str(tmp_path / name): {"passes": 1} for name in "ab"}
    (tmp_path / "mix.yaml").write_text(json.dumps({"stages": [{"parts": parts}]}))
    assert ", ".join(DAYS) in cm6("mix", tmp_path / "mix.yaml", "--out", tmp_path / "mix")
    texts, read = [], scoring.read_texts
    monkeypatch.setattr(scoring, "read_texts", lambda *given: texts.extend(found := read(*given)) or found)
    documents = scored("mix")["documents"]
    assert [(one["seen"], one["occurrences"]["training"]) for one in documents] == [(True, 1)] * 8 + [(False, 0)]
    assert texts[0].sought.text.startswith(f"{datetime.date.fromisoformat(DAYS[1]):%B %d, %Y}")


@pytest.mark.parametrize(("form", "expected"), [("%B %d, %Y", [True] * 8 + [False]), ("%d %b %Y %H:%M", [None] * 9)])
def test_a_curriculum_that_doesnt_say_its_date_is_never_said_to_lack_what_it_has(
    prepare, scored, tmp_path, form, expected
):
    prepare("a", RECORDS[:8], DAYS[0], dated(form))
    manifest = json.loads((path := tmp_path / "a/manifest.json").read_text())
    del manifest["rows"]["tokenizer"]["template_date"]
    path.write_text(json.dumps(manifest))
    assert [one["seen"] for one in scored("a")["documents"]] == expected


def test_sampling_has_the_date_of_the_flag(cm6, tmp_path):
    (tokenizer := chat_tokenizer(dated())).save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.jsonl").write_text(jsonl(RECORDS))
    flags = "--tokenizer", tmp_path / "tokenizer", "--block-size=128", "--date=2025-01-31", "--out", tmp_path / "a"
    assert "was given 2025-01-31" in cm6("prepare", "chat", tmp_path / "a.jsonl", *flags)
    run = Run(tmp_path / "run", tmp_path / "a", ("model.kind=causal",)).train()
    tokens = cm6("sample", run.path, "--chat", "--prompt=ka", "--tokens=0", "--json")["tokens"]
    assert tokenizer.decode(tokens).startswith("January 31, 2025<|im_start|>user")
