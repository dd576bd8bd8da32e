import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from cm6.data.gather import gather
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.text import cutting, windows
from cm6.text.sample import sample
from cm6.text.tokens import prepare_tokens
from tests.harness import Run, Tamper, contents

VECTORS = json.loads((Path(__file__).parent.parent / "vectors/windows.json").read_text())
TEXT = "Ein Fräulein stand am Meere\nund seufzte lang und bang. ♞\n" * 10


def text_of(rows, tokens):
    return "".join(rows.alphabet[token] for token in tokens)


@pytest.fixture
def stream(tmp_path):
    """Each token is its own index."""

    def stream(tokens=50):
        (tmp_path / "stream").mkdir()
        for name, count in (("train.bin", tokens), ("val.bin", 20)):
            np.arange(count, dtype="<u2").tofile(tmp_path / "stream" / name)
        return tmp_path / "stream"

    return stream


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: str(case["tokens"]))
@pytest.mark.parametrize("order", ["sequential", "permuted"])
def test_windows_start_where_the_reference_says(prepare, stream, case, order):
    flags = "--stride", case["stride"], "--seed", case["seed"], "--order", order
    if not case[order]:
        assert "has 8 tokens, and one window needs 9" in prepare(stream(case["tokens"]), *flags, status=2)
        return
    curriculum = prepare(stream(case["tokens"]), *flags)
    found = gather(curriculum, np.arange(len(curriculum.schedule)))
    assert found.rows["x"].tolist() == [list(range(start, start + 8)) for start in case[order]]
    assert (found.rows["y"] == found.rows["x"] + 1).all()
    assert (found.ids * case["stride"]).tolist() == case[order]
    assert curriculum.val_y.ravel().tolist() == list(range(1, 17))


def test_windows_are_never_expanded_on_disk(prepare, stream):
    curriculum = prepare(stream(60000), "--stride", 1)
    sizes = {name: len(content) for name, content in contents(curriculum.folder).items() if name != "manifest.json"}
    assert sizes == {"tokens.npy": 128 + 2 * 60000, "val_tokens.npy": 128 + 2 * 20, "schedule.bin": 11 * 59992}
    assert not curriculum.x.flags.owndata


def test_a_text_is_split_by_characters_with_its_last_tenth_held_out(prepare, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "notepad.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    curriculum = prepare(tmp_path / "a.txt")
    rows, cut = curriculum.manifest.rows, len(TEXT) * 9 // 10
    assert rows.alphabet == "".join(sorted(set(TEXT)))
    assert text_of(rows, curriculum.x.ravel()) == TEXT[: (cut - 1) // 8 * 8]
    assert text_of(rows, curriculum.val_x.ravel()) == TEXT[cut:][:56]
    assert prepare(tmp_path / "notepad.txt", out="other").manifest.hashes() == curriculum.manifest.hashes()


def test_nanogpts_table_of_characters_is_read_but_no_pickled_code(prepare, stream):
    meta = stream() / "meta.pkl"
    meta.write_bytes(pickle.dumps({"itos": {}, "hook": print}))
    assert "it asks for builtins.print" in prepare(meta.parent, status=2)
    meta.write_bytes(pickle.dumps({"vocab_size": 60, "itos": {token: chr(65 + token) for token in range(60)}}))
    rows = prepare(meta.parent).manifest.rows
    assert (rows.vocabulary, text_of(rows, [0, 1, 2])) == (60, "ABC")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.bin", bytes(101), "train.bin has an odd number of bytes"),
        ("train.bin", b"", "train.bin has 0 tokens"),
        ("val.bin", bytes(16), "val.bin has 8 tokens, and one window needs 9"),
        ("val.bin", None, "has no val.bin"),
    ],
)
def test_a_bad_stream_is_refused(prepare, stream, name, content, message):
    path = stream() / name
    path.unlink() if content is None else path.write_bytes(content)
    assert message in prepare(path.parent, status=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252", "replace"), "see byte 6. Save it as UTF-8"),
        ("plain".encode("utf-16-le") * 99, "as UTF-16 does"),
        (b"short text " * 2, "The last tenth of"),
    ],
    ids=["Windows-1252", "UTF-16", "short"],
)
def test_a_bad_text_is_refused(prepare, tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    assert message in prepare(tmp_path / "a.txt", status=2)


def test_the_audit_finds_a_window_twice_and_a_token_out_of_range(prepare, stream, cm6):
    curriculum = Tamper(prepare(stream()).folder)
    curriculum.schedule[0] = curriculum.schedule[1]
    curriculum.reseal()
    assert "is not in the schedule exactly once" in cm6("audit", curriculum.folder, status=1)
    curriculum.tokens[7] = 50
    curriculum.reseal()
    assert "token 7 of tokens.npy is out of range" in cm6("audit", curriculum.folder, status=1)


def test_a_text_may_have_more_than_65536_different_characters(prepare, tmp_path):
    text = "".join(map(chr, range(0x20000, 0x20000 + 80_000)))
    (tmp_path / "a.txt").write_text(text)
    curriculum = prepare(tmp_path / "a.txt")
    assert text_of(curriculum.manifest.rows, curriculum.val_y[-1]) == text[-15:-7]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("block_size", value) for value in (0, 2**24 + 1, 8.5)),
        *(("stride", value) for value in (0, 2**32 + 1)),
        *(("seed", value) for value in (-1, 2**32)),
        *(("vocabulary", value) for value in (0, 2**21 + 1, float("inf"))),
        ("dtype", "float32"),
        ("order", "reversed"),
    ],
)
def test_preparing_refuses_a_value_past_its_limit(stream, tmp_path, name, value):
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} must be"):
        prepare_tokens(stream(), tmp_path / "out", **{"block_size": 8, name: value})


def test_too_many_windows_for_the_limit_or_for_memory_name_the_stride(prepare, stream, monkeypatch):
    monkeypatch.setattr(cutting, "_MOST_WINDOWS", 41)
    monkeypatch.setattr(windows, "window_order", lambda *arguments: np.empty(2**60, np.uint8))
    folder = stream()
    assert "42 windows, and the most is 41. Raise --stride" in prepare(folder, "--stride", 1, status=2)
    assert "Memory ran out. Raise --stride" in prepare(folder, status=2)


@pytest.fixture(scope="module")
def poet(text_data):
    settings = [
        "model.kind=causal",
        "model.width=32",
        "model.dropout=0",
        "train.lr=0.02",
        "train.lanes=1",
        "train.max_steps=",
    ]
    return Run(text_data.parent / "poet", text_data, (*settings, "model.loops=2", "run.checkpoint_every=")).train()


def test_a_run_on_text_counts_a_target_for_each_token_and_learns_the_text(poet, cm6):
    exposures = poet.report["exposures"]
    assert exposures["prediction_targets"] == 8 * exposures["decision_exposures"] == 8 * 502
    assert 0.85 < poet.report["metrics"]["validation"]["all"]["accuracy"] < 1
    text = cm6("sample", poet.path, "--prompt", "one two", "--tokens", 40, "--temperature", 0)
    assert text == "one two, buckle my shoe;\nthree four, knock at t\n"


def test_sampling_follows_its_seed_top_k_and_loop_budget(poet, cm6):
    def text(*flags):
        return cm6("sample", poet.path, "--tokens", 100, "--temperature", 3, *flags)

    assert text() == text("--seed", 0) == text("--loops", 2) != text("--seed", 1)
    assert text("--loops", 1) != text()
    assert text("--top-k", 1) == text("--temperature", 0) != text()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("tokens", value) for value in (-1, 10**6 + 1)),
        *(("temperature", value) for value in (-1, 1001, float("nan"))),
        *(("top_k", value) for value in (0, -1, 2**21 + 1)),
        *(("seed", value) for value in (-1, 2**63)),
    ],
)
def test_sampling_refuses_a_value_past_its_limit(poet, name, value):
    options = {"prompt": None, "tokens": 1, "temperature": 1, "top_k": None, "seed": 0, name: value}
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} must be"):
        sample(Trained(poet.path), **options)


SMALL = "model.kind=causal", "model.layers=1", "train.lanes=1", "train.max_steps=2", "train.warmup_steps=1"


def test_a_vocabulary_past_65536_trains_traces_and_samples(prepare, cm6, tmp_path):
    (tmp_path / "shards").mkdir()
    for name, tokens in {"train_1": range(20), "train_2": range(20, 65), "val_0": range(9)}.items():
        np.save(tmp_path / "shards" / name, 70_000 + np.array(tokens))
    curriculum = prepare(tmp_path / "shards")
    assert (curriculum.x.dtype, curriculum.manifest.rows.vocabulary) == (np.uint32, 70_065)
    run = Run(tmp_path / "run", curriculum.folder, (*SMALL, "run.checkpoint_every=")).train()
    for state, origin in {2: {"file": "train_1.npy", "token": 16}, 3: {"file": "train_2.npy", "token": 4}}.items():
        (showing,) = cm6("trace", run.path, "--state", state, "--json")["showings"]
        assert (showing["origin"], showing["target"].split()[0]) == (origin, str(70_001 + 8 * state))
    tokens = cm6("sample", run.path, "--prompt", "70064", "--tokens", 60, "--temperature", 100, "--json")["tokens"]
    assert tokens[0] == 70_064 >= max(tokens[1:]) > 65_535
    assert "token ids below 70,065" in cm6("sample", run.path, "--prompt", "9" * 5000, status=2)


def test_a_padded_vocabulary_samples_only_tokens_that_have_a_character(prepare, cm6, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    assert "Raise --vocabulary" in prepare(tmp_path / "a.txt", "--vocabulary", 5, status=2)
    curriculum = prepare(tmp_path / "a.txt", "--vocabulary", 256)
    assert curriculum.manifest.rows.vocabulary == 256
    run = Run(tmp_path / "run", curriculum.folder, SMALL).train()
    assert set(cm6("sample", run.path, "--tokens", 30, "--temperature", 100)) <= set(TEXT)


def test_a_run_on_text_can_be_traced_and_inspected(poet, cm6, tmp_path):
    (showing,) = cm6("trace", poet.path, "--state", 3, "--json")["showings"]
    assert (showing["target"], showing["origin"]) == ("uckle my", {"file": "rhyme.txt", "token": 9})
    assert not {"fen", "ties", "source", "phase", "kind"} & set(showing)
    assert "rhyme.txt, token" in cm6("inspect", poet.path, "--html", tmp_path / "report.html")


def test_commands_for_the_other_kind_of_model_say_so(poet, reference, cm6):
    assert "a model of tokens" in cm6("sample", reference.path, status=2)
    assert "which the training text lacks" in cm6("sample", poet.path, "--prompt", "Z", status=2)
    assert "This model is for tokens" in cm6("eval", poet.path, "--theory", status=2)
    assert "from `cm6 prepare chess`" in cm6("trace", poet.path, "--fen", "8/8 w - -", status=2)
    assert "for token windows" in cm6("export", poet.path, "--onnx", status=2)
