"""Tokens are read as they were written, in any supported form, or they are refused."""

import gzip
import io
import pickle
from functools import partial

import numpy as np
import pytest

from cm6.data.gate import open_verified
from cm6.data.gather import gather
from cm6.text.token_files import DTYPES, misfit
from cm6.text.tokens import prepare_tokens

LLMC = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
NAMES = ("fineweb_{}_{:06d}", "{}{}", "fineweb10B-{}-{}-of-12", "{}.{}")
PROSE = b"It was the best of times, it was the worst of times, it was the age of wisdom. " * 8


def flat(tokens, dtype="uint16"):
    return np.asarray(tokens).astype(dtype).tobytes()


def npy(tokens, dtype="uint16", version=None):
    np.lib.format.write_array(file := io.BytesIO(), np.asarray(tokens).astype(dtype), version)
    return file.getvalue()


def llmc(tokens, dtype="uint16", start=None):
    return flat([*(start or LLMC[dtype]), len(tokens), *[0] * 253], "int32") + flat(tokens, dtype)


def drawn(vocabulary, count=2000):
    return np.append(np.random.default_rng(count).integers(0, vocabulary, count - 1), vocabulary - 1)


def characters(count):
    return pickle.dumps({"vocab_size": count, "itos": {token: chr(65 + token) for token in range(count)}})


def write(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def folder(tmp_path):
    return partial(write, tmp_path / "shards")


@pytest.mark.parametrize(
    ("form", "vocabulary", "meta", "dtype"),
    [
        pytest.param(llmc, 1024, {}, None, id="llm.c's header"),
        pytest.param(npy, 1024, {}, None, id=".npy named .bin"),
        pytest.param(partial(flat, dtype="uint32"), 1024, {}, "uint32", id="wide"),
        pytest.param(partial(flat, dtype="uint8"), 32, {"meta.pkl": characters(32)}, "uint8", id="uint8"),
        pytest.param(partial(flat, dtype="uint8"), 32, {}, "uint8", id="uint8 without meta.pkl"),
    ],
)
def test_a_bin_is_not_taken_for_uint16_whatever_it_is(prepare, folder, tmp_path, form, vocabulary, meta, dtype):
    streams = {"train.bin": drawn(vocabulary), "val.bin": drawn(vocabulary, 400)}
    source = folder({name: form(tokens) for name, tokens in streams.items()} | meta)
    if dtype:
        assert "Give its type with --dtype" in prepare(source, "--block-size", 32, status=2)
    manifest = prepare(source, "--block-size", 32, *(("--dtype", dtype) if dtype else ())).manifest
    assert (manifest.preparation["tokens"], manifest.rows.vocabulary) == (2000, vocabulary)
    clean = write(tmp_path / "clean", {name: flat(tokens) for name, tokens in streams.items()} | meta)
    assert manifest == prepare(clean, "--block-size", 32, out="other").manifest


def any_shard(rng, tokens, vocabulary, dtype):
    """Its suffix and bytes. With `dtype`, it has that type, with or without a header."""
    fitting = [name for name in (*DTYPES, "int8", "int16", "uint64") if vocabulary <= np.iinfo(name).max + 1]
    width = dtype or str(rng.choice(fitting))
    forms = ["npy", *["llm.c"] * 2 * (width in LLMC), *["flat"] * 2 * (width == (dtype or "uint16"))]
    if (form := rng.choice(forms)) == "flat":
        return ".bin", flat(tokens, width)
    if form == "llm.c":
        return ".bin", llmc(tokens, width)
    ordered = np.dtype(width).newbyteorder(str(rng.choice(["<", ">"])))
    return rng.choice([".npy", ".bin", ""]), npy(tokens, ordered, (int(rng.integers(1, 4)), 0))


@pytest.mark.parametrize("seed", range(40))
def test_any_width_header_and_sharding_gives_the_same_windows(folder, tmp_path, seed):
    rng = np.random.default_rng(seed)
    vocabulary = (2, 65, 256, 257, 50_257, 65_536, 65_537, 262_144)[seed % 8]
    dtype = rng.choice([None, None, *(name for name in DTYPES if vocabulary <= np.iinfo(name).max + 1)])
    streams = {part: drawn(vocabulary, rng.integers(100, 3000)) for part in ("train", "val")}
    files, name = {}, NAMES[rng.integers(len(NAMES))]
    for part, tokens in streams.items():
        cuts = np.sort(rng.integers(0, len(tokens), rng.integers(12)))
        for number, piece in enumerate(np.split(tokens, cuts), 1):
            suffix, content = any_shard(rng, piece, vocabulary, dtype)
            files[name.format(part, number) + suffix] = content
    block, stride = rng.integers(1, 40, 2)
    report = prepare_tokens(folder(files), tmp_path / "out", block, stride, seed=seed, dtype=dtype)
    assert (report["vocabulary"], report["files"], report["passed_over"]) == (vocabulary, list(files), [])

    curriculum = open_verified(tmp_path / "out")
    starts = np.arange(0, len(streams["train"]) - block, stride)
    np.random.RandomState(seed).shuffle(starts)
    places, rows = starts[:, None] + np.arange(block), gather(curriculum, np.arange(len(starts)))
    np.testing.assert_equal((rows.rows["x"], rows.rows["y"]), (streams["train"][places], streams["train"][places + 1]))
    np.testing.assert_equal(np.load(tmp_path / "out/val_tokens.npy"), streams["val"])


@pytest.mark.parametrize("vocabulary", [2, 4, 65, 200, 256, 300, 1024, 50_257, 65_536, 128_256, 2**21])
@pytest.mark.parametrize("skewed", [False, True])
def test_the_width_is_doubted_if_and_only_if_it_is_wrong(vocabulary, skewed):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        tokens = (rng.zipf(1.2, 2000) - 1) % vocabulary if skewed else rng.integers(0, vocabulary, 2000)
        for dtype in DTYPES:
            if vocabulary <= np.iinfo(dtype).max + 1:
                assert misfit(tokens.astype(dtype)) is None
                if dtype != "uint16" and (dtype, vocabulary) != ("uint8", 256):
                    assert misfit(tokens.astype(dtype).view("uint16")), dtype


def test_padding_is_no_sign_of_another_width():
    for pad in (0, 257, 65_535):
        assert misfit(np.where(np.arange(2000) % 100 < 9, drawn(50_257), pad).astype("uint16")) is None


TOKENS = drawn(1000, 200)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (flat(TOKENS, "int64"), (), "as when the tokens are wider. Give its type with --dtype"),
        (flat(TOKENS, ">u4"), (), "as when the tokens are wider"),
        (flat([*TOKENS, -100], "int32"), (), "as when the tokens are wider"),
        (PROSE, (), "as when the tokens are narrower. Give its type with --dtype"),
        (gzip.compress(flat(TOKENS), mtime=0), (), "is compressed with gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", (), "is a Git LFS pointer"),
        (flat(TOKENS, "uint32")[:-2], ("--dtype", "uint32"), "cut off or not uint32"),
        (llmc(TOKENS)[:-2], (), "is cut off: it has 1,422 bytes, and its header's 200 tokens of uint16 make 1,424"),
        (llmc(TOKENS, "uint32")[:1424], (), "is cut off"),
        (llmc(TOKENS)[:100], (), "is cut off"),
        (llmc(TOKENS) * 2, (), "goes on past its end"),
        (llmc(TOKENS, start=(20240520, 2)), (), "the magic number 20240520 and version 2"),
        (llmc(TOKENS, start=(20240522, 1)), (), "the magic number 20240522 and version 1"),
        (llmc(TOKENS), ("--dtype", "uint32"), "says uint16, and --dtype says uint32"),
        (npy(TOKENS, "int32"), ("--dtype", "uint32"), "says int32, and --dtype says uint32"),
        (npy(TOKENS)[:-2], (), "is cut off"),
        (npy(TOKENS)[:40], (), "header that is cut off or damaged"),
        (npy(TOKENS) * 2, (), "goes on past its end"),
        (npy(TOKENS, "float32"), (), "says float32"),
        (npy(TOKENS, "object"), (), "says object"),
        (npy(TOKENS.reshape(20, 10)), (), "has the shape (20, 10)"),
        (npy([*TOKENS, -1], "int16"), (), "has the token -1 at 200. Tokens start at 0"),
        (flat([*TOKENS, -100], "int64"), ("--dtype", "int64"), "has the token -100 at 200"),
        (flat(TOKENS), ("--vocabulary", 999), "and --vocabulary is 999"),
        (flat(TOKENS), ("--dtype", "uint32"), "that cm6 takes is 2,097,152. Check --dtype"),
        (npy([*TOKENS, 2**62], "uint64"), (), "that cm6 takes is 2,097,152"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_would_be_misread_is_refused(prepare, folder, content, flags, message):
    source = folder({"train.bin": content, "val.bin": npy(TOKENS, flags[1] if "--dtype" in flags else "uint16")})
    refusal = prepare(source, *flags, status=2)
    assert "train.bin" in refusal
    assert message in refusal


def test_a_given_type_is_believed_with_a_warning(folder, tmp_path, capsys):
    source = folder(dict.fromkeys(("train.bin", "val.bin"), flat(TOKENS, "uint32")))
    assert prepare_tokens(source, tmp_path / "out", 8, dtype="uint16")["tokens"] == 400
    assert f"WARNING: {source / 'train.bin'} doesn't look like uint16" in capsys.readouterr().err


def test_meta_pkl_bounds_the_tokens_unless_a_vocabulary_is_given(prepare, folder):
    source = folder({"train.bin": flat(TOKENS), "val.bin": flat(TOKENS), "meta.pkl": pickle.dumps({"vocab_size": 999})})
    assert "the vocabulary in meta.pkl is 999. Give its type with --dtype" in prepare(source, status=2)
    assert prepare(source, "--vocabulary", 1024, out="given").manifest.rows.vocabulary == 1024
    (source / "meta.pkl").write_bytes(characters(999))
    assert "the vocabulary in meta.pkl is 999" in prepare(source, "--vocabulary", 1024, status=2)
    assert "999 characters. Raise --vocabulary" in prepare(source, "--vocabulary", 998, status=2)


def test_all_that_is_passed_over_is_named_and_changes_nothing(prepare, cm6, folder, tmp_path):
    source = folder({"train.bin": flat(TOKENS), "data_valid_0.npy": npy(TOKENS)})
    plain = prepare(source).manifest
    others = ["._data_valid_1.npy", "data_valid_1.npy.gz", "pretrain.bin", "test.bin", "train_1.bin", "val.txt"]
    for name in others:
        (source / name).write_bytes(flat(TOKENS))
    (source / "val_more").mkdir()
    text = cm6("prepare", "tokens", source, "--block-size", 8, "--out", tmp_path / "other")
    assert f"Read: train.bin, data_valid_0.npy.\nPassed over: {', '.join(others)}, val_more/.\n" in text
    assert open_verified(tmp_path / "other").manifest == plain


@pytest.mark.parametrize("names", [("train_mask.npy", "train_tokens.npy"), ("train_1.bin", "train_1.npy")])
def test_files_that_are_not_one_series_are_not_joined(prepare, folder, names):
    source = folder(dict.fromkeys((*names, "val.npy"), npy(TOKENS)))
    assert f"has both {names[0]} and {names[1]}" in prepare(source, status=2)


def test_the_words_that_all_shards_begin_with_name_no_split(prepare, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for split in ("train", "val", "test"):
        (folder / f"training_data_{split}_0.bin").write_bytes(flat(TOKENS))
    assert prepare(folder).manifest.origin_files[0] == "training_data_train_0.bin"
    (folder / "training_data_train_0.bin").unlink()
    assert "has no train.bin" in prepare(folder, status=2, out="other")


def test_one_shard_is_not_taken_for_a_text(prepare, folder):
    source = folder({"tokens": npy(TOKENS), "bytes.txt": PROSE})
    assert "Give the folder" in prepare(source / "tokens", status=2)
    assert "has no --dtype" in prepare(source / "bytes.txt", "--dtype", "uint8", status=2)
