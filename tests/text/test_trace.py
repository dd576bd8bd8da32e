"""`cm6 trace --document` and `--text`."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

from cm6.data.opening import open_curriculum
from cm6.text import finding
from cm6.text.tokenizing import prepare_text
from tests.harness import Run
from tests.mix.parts import by_passes, mixed
from tests.text.corpora import (
    END,
    KINDS,
    PLANTED,
    jsonl,
    saved_tokenizer,
    some_documents,
    stored_documents,
    tokenizer_of,
)


def prepared(folder, documents, kind="bytes", **options):
    (folder / "a.jsonl").write_text(jsonl(documents))
    prepare_text([folder / "a.jsonl"], folder / "data", saved_tokenizer(folder, kind), 7, validation_share=0, **options)
    return open_curriculum(folder / "data")


def states_of_text(curriculum, text):
    found = finding.trace_text(SimpleNamespace(curriculum=curriculum), text)
    return found.states, found.report


def windows_with(curriculum, tokens):
    return [state for state in range(curriculum.states) if tokens & set(range(s := state * curriculum.stride, s + 8))]


@pytest.mark.parametrize(("kind", "stride"), list(zip(KINDS, (7, 3, 11, 7), strict=True)))
def test_any_substring_is_found_in_exactly_the_windows_that_have_some_of_it(tmp_path, monkeypatch, kind, stride):
    monkeypatch.setattr(finding, "_TOKENS", 50)
    documents, rng = some_documents(25), random.Random(0)
    curriculum = prepared(tmp_path, documents, kind, stride=stride)
    offsets = [tokenizer_of(kind).encode(one["text"]).offsets for one in documents]
    starts = np.cumsum([0, *(len(own) + 1 for own in offsets)]).tolist()
    for _ in range(40):
        text = rng.choice(documents)["text"]
        string = text[(start := rng.randrange(len(text))) : start + rng.choice([2, 5, 12, 90])].strip(" \n,.") or "ka"
        pattern = re.escape(string)
        if kind == "wordpiece":  # It keeps no more of the spaces than the breaks between words.
            pattern = r"\s+".join(map(re.escape, string.split()))
        found = [
            {first + index for index, (a, b) in enumerate(own) if a < place.end(1) and b > place.start(1)}
            for one, own, first in zip(documents, offsets, starts, strict=False)
            for place in re.finditer(f"(?=({pattern}))", one["text"])
        ]
        # The space that these two put before a text has the offsets of its first character.
        texts_space = {
            first
            for first, one in zip(starts, documents, strict=False)
            if tokenizer_of(kind).encode(one["text"]).tokens[0] == "▁"
        }
        states, report = states_of_text(curriculum, string)
        assert report["occurrences"] == {"training": len(found), "validation": 0}, string
        assert states.tolist() == windows_with(curriculum, set().union(*found) - texts_space), string
    for one, first, stop in zip(documents, starts, starts[1:], strict=False):
        assert finding.trace_document(
            SimpleNamespace(curriculum=curriculum), one["id"]
        ).states.tolist() == windows_with(curriculum, {*range(first, stop - 1)})


def test_no_match_spans_two_documents_or_takes_an_end_token_for_its_spelling(tmp_path):
    curriculum = prepared(tmp_path, [{"text": text} for text in ("kato mira", "sen lu", f"in {END} ka", "kato" * 9)])
    counts = [states_of_text(curriculum, text)[1]["occurrences"]["training"] for text in ("mirasen", END, "katokato")]
    assert counts == [0, 1, 8]


def test_the_steps_of_a_sentence_are_those_that_fed_it_and_a_branch_goes_without(cm6, text_run, tmp_path):
    report = cm6("trace", text_run.path, "--text", PLANTED, "--json")
    assert [(place["document"], place["line"]) for place in report["places"]] == [("planted", 31)]
    assert len(report["showings"]) > 1
    assert PLANTED in "".join(one["target"] for one in sorted(report["showings"], key=lambda one: one["state"]))
    for showing in report["showings"]:
        assert showing in cm6("trace", text_run.path, "--step", showing["step"], "--json")["showings"]
        assert showing in cm6("trace", text_run.path, "--document", "planted", "--json")["showings"]
        assert showing["loss"] > 0

    (tmp_path / "it.csv").write_text(cm6("trace", text_run.path, "--text", PLANTED, "--csv"))
    branch = cm6("branch", text_run.path, "--without", tmp_path / "it.csv", "--out", tmp_path / "new", "--json")
    assert branch["first_difference"] == min(showing["step"] for showing in report["showings"])
    assert branch["withheld_states"] == len(report["showings"])


@pytest.mark.parametrize("query", [("--text", PLANTED), ("--document", "planted")])
def test_a_list_has_the_windows_that_only_a_longer_mix_would_show(cm6, text_run, tmp_path, query):
    everywhere = {one["state"] for one in cm6("trace", text_run.path, *query, "--json")["showings"]}
    short = mixed(tmp_path / "short", by_passes({text_run.data: 0.3}))
    longer = mixed(tmp_path / "longer", by_passes({text_run.data: 0.3}), by_passes({text_run.data: 0.7}))
    run = Run(tmp_path / "run", short, text_run.settings).train()
    assert len(cm6("trace", run.path, *query, "--json")["showings"]) < len(everywhere)
    (tmp_path / "it.csv").write_text(cm6("trace", run.path, *query, "--csv"))
    cm6("branch", run.path, "--without", tmp_path / "it.csv", "--data", longer, "--out", tmp_path / "new")
    showings = cm6("trace", tmp_path / "new", *query, "--json")["showings"]
    assert {one["state"] for one in showings if one.get("withheld")} == everywhere


def test_what_no_step_fed_is_told_apart(cm6, text_run, reference):
    held_out = next(iter(stored_documents(text_run.data, "val_")))
    assert "0 time(s) in training and 1 in validation" in cm6("trace", text_run.path, "--document", held_out)
    assert "doesn't have it" in cm6("trace", text_run.path, "--text", "not a word of it")
    assert "The first 100 are listed" in cm6("trace", text_run.path, "--text", "a")
    assert "No document has the id 'doc'" in cm6("trace", text_run.path, "--document", "doc", status=2)
    assert "--text is empty" in cm6("trace", text_run.path, "--text", "", status=2)
    assert "not UTF-8" in cm6("trace", text_run.path, "--text", "\udce9", status=2)
    for flag in ("--text", "--document"):
        assert "cm6 prepare text" in cm6("trace", reference.path, flag, "a", status=2)


@pytest.mark.parametrize("stride", [3, 7, 8, 11])
def test_the_tokens_in_no_window_are_counted_and_a_trace_of_them_says_why(tmp_path, stride):
    (tmp_path / "a.jsonl").write_text(jsonl([{"text": " ".join("k" * 21) + " z"}]))
    tokenizer = saved_tokenizer(tmp_path, "bytes")
    report = prepare_text([tmp_path / "a.jsonl"], tmp_path / "data", tokenizer, 7, validation_share=0, stride=stride)
    curriculum = open_curriculum(tmp_path / "data")
    left = [token for token in range(report["tokens"]) if not windows_with(curriculum, {token})]
    assert report["tokens_in_no_window"] == len(left)
    found = finding.trace_text(SimpleNamespace(curriculum=curriculum), "z")
    assert ("last whole window" in found.nothing) == (report["tokens"] - 2 in left)


def test_a_mix_is_traced_through_its_parts_and_passes(cm6, corpus, tmp_path):
    prepare_text([corpus.parent / "a.jsonl"], other := tmp_path / "other", corpus / "tokenizer.json", 16, stride=40)
    (tmp_path / "mix.yaml").write_text(f"stages:\n- parts:\n    {other}: {{passes: 1}}\n    {corpus}: {{passes: 2}}\n")
    cm6("mix", tmp_path / "mix.yaml", "--out", tmp_path / "mix")
    staged = f"run.stage_dir={tmp_path / 'stage'}"
    run = Run(tmp_path / "run", tmp_path / "mix", ("model.kind=causal", "train.max_steps=1", staged)).train()
    report = cm6("trace", run.path, "--text", PLANTED, "--json")
    own = [showing for showing in report["showings"] if showing["part"] == corpus.name]
    first = open_curriculum(other).states
    assert sorted(one["state"] - first for one in own) == sorted(
        2 * states_of_text(open_curriculum(corpus), PLANTED)[0].tolist()
    )
    assert report["occurrences"]["training"] == 2


def test_characters_are_searched_too(cm6, text_data, tmp_path):
    run = Run(tmp_path / "run", text_data, ("model.kind=causal", "train.max_steps=1")).train()
    assert cm6("trace", run.path, "--text", "my shoe", "--json")["occurrences"] == {"training": 27, "validation": 3}
    assert "doesn't have it" in cm6("trace", run.path, "--text", "my SHOE")
