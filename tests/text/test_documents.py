"""`cm6 prepare text`."""

import csv
import gzip
import io
import json
import random
import shutil

import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from cm6.data.opening import open_curriculum
from cm6.text import encoding, records
from tests.harness import Tamper, contents
from tests.test_project import without
from tests.text.corpora import (
    END,
    KINDS,
    jsonl,
    saved_tokenizer,
    some_documents,
    some_text,
    stored_documents,
    tokenizer_of,
)

DOCUMENTS = some_documents()
LINES = jsonl(DOCUMENTS).encode()


@pytest.fixture
def prepare(cm6, tmp_path):
    """Write the files, and prepare them into `out`."""

    def run(files, *flags, kind="bytes", status=0):
        shutil.rmtree(run.out, ignore_errors=True)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        sources = dict.fromkeys(tmp_path / name.partition("/")[0] for name in files)
        usual = "--tokenizer", saved_tokenizer(tmp_path / kind, kind), "--block-size=4", "--validation-share=0"
        answer = cm6("prepare", "text", *sources, *usual, "--out", run.out, "--json", *flags, status=status)
        assert run.out.exists() == (status == 0)
        return answer

    run.out = tmp_path / "out"
    return run


def encoded(documents, kind="bytes"):
    end = int(kind in ("pieces", "wordpiece"))
    return {one["id"]: [*tokenizer_of(kind).encode(one["text"]).ids, end] for one in documents}


def parquet(columns, **options):
    pyarrow.parquet.write_table(
        pyarrow.table(columns), sink := pyarrow.BufferOutputStream(), row_group_size=25, **options
    )
    return sink.getvalue().to_pybytes()


def feather(**options):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(DOCUMENTS), sink := pyarrow.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def with_wrong_offset(offset):
    """A stream of Arrow in which the second text starts there."""
    batch = pyarrow.record_batch({"text": ["kato mira", "sen", "lu"]})
    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), batch.schema) as stream:
        stream.write(batch)
    sound, wrong = (np.array([0, start, 12, 14], "<i4").tobytes() for start in (9, offset))
    return sink.getvalue().to_pybytes().replace(sound, wrong)


def test_each_document_keeps_its_id_and_tokens_and_ends_with_the_end_token(prepare):
    report = prepare({"a.jsonl": LINES})
    assert list(stored_documents(prepare.out).items()) == list(encoded(DOCUMENTS).items())
    stream = [token for tokens in encoded(DOCUMENTS).values() for token in tokens]
    assert (report["documents"], report["tokens"], report["end_token"]) == (60, len(stream), END)
    curriculum = open_curriculum(prepare.out)
    assert curriculum.y.ravel().tolist() == stream[1 : 1 + 4 * report["states"]]
    first = len(encoded(DOCUMENTS)["doc 0"])
    origin = curriculum.describe(first // 4 + 1, 0)["origin"]
    assert origin == {"file": "a.jsonl", "line": 2, "document": "doc 1", "token": 4 - first % 4}
    assert len(set(curriculum.groups(np.arange(2)))) == 1 < len(set(curriculum.groups(np.array([0, first // 4 + 1]))))


HALF = LINES.index(b"\n", len(LINES) // 2) + 1
BOM = "\ufeff".encode()


def table(delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["id", "text"], *map(dict.values, DOCUMENTS)])
    return text.getvalue().encode()


SAVED = {
    "a byte order mark and CRLF": {"a.jsonl": BOM + LINES.replace(b"\n", b"\r\n")},
    "blank lines, and no last newline": {"a.jsonl": b"\n \n" + LINES.replace(b"\n", b"\n\n").rstrip()},
    "joined files": {"a.JSONL": BOM + LINES[:HALF] + BOM + LINES[HALF:]},
    "null and empty texts": {"a.jsonl": b'{"text": null}\n' + LINES + b'{"text": "", "id": 3}\n'},
    "escapes": {"a.json": "\n".join(map(json.dumps, DOCUMENTS))},
    "gzip members": {"a.json.gz": gzip.compress(LINES[:99]) + gzip.compress(LINES[99:])},
    "zstd frames": {"a.jsonl.zst": zstandard.compress(LINES[:99]) + zstandard.compress(LINES[99:])},
    "parquet": {"a.parquet": parquet({key: [None, *(one[key] for one in DOCUMENTS)] for key in ("text", "id")})},
    "feather": {"a.feather": feather(chunksize=25)},
    "feather, named for Arrow": {"a.arrow": feather(compression="zstd")},
    "a gap from pandas": {"a.jsonl": b'{"text": NaN}\n' + LINES},
    "names in capitals, under a line for Excel": {"a.csv": b"sep=;\r\n" + table(";").replace(b"id;text", b"ID;TEXT")},
    "one array": {"a.json": json.dumps(DOCUMENTS)},
    "an indented array": {"a.json.gz": gzip.compress(BOM + json.dumps(DOCUMENTS, indent=1).encode())},
    "a spreadsheet's table": {"a.csv": BOM + table(",") + b",\r\n"},
    "tabs": {"a.tsv": table("\t")},
    "semicolons, and a line of spaces": {"a.csv": table(";") + b"  \r\n"},
    "end tokens round the texts": {"a.jsonl": jsonl(one | {"text": END + one["text"] + END} for one in DOCUMENTS)},
    "a table beside the texts": {"in/a.jsonl": LINES, "in/metadata.csv": "a,b"},
    "a folder": {"in/b/a.jsonl": LINES[HALF:], "in/a.jsonl": LINES[:HALF], "in/README.md": "no", "in/._a.jsonl": "\0"},
}


@pytest.mark.parametrize("files", SAVED.values(), ids=SAVED)
def test_files_as_they_are_saved_read_as_a_clean_one(prepare, files):
    prepare(files)
    assert list(stored_documents(prepare.out).items()) == list(encoded(DOCUMENTS).items())


def test_a_text_file_is_one_document_and_ids_fall_back_on_places(prepare):
    text = DOCUMENTS[0]["text"] + "\n\nkato\n"
    files = {"in/a.txt": BOM + text.replace("\n", "\r\n").encode(), "in/b/c.md.gz": gzip.compress(text.encode())}
    files |= {"in/d.txt": "", "in/e.png": "", "in/f.jsonl": '\n{"text": "ka"}\n{"text": "to", "id": 7.0}'}
    report = prepare(files)
    texts = {"a.txt": text, "b/c.md.gz": text, "f.jsonl:2": "ka", "7": "to"}
    assert stored_documents(prepare.out) == encoded({"id": name, "text": text} for name, text in texts.items())
    assert (report["empty_documents"], report["passed_over"]) == (1, ["e.png"])


def test_files_of_one_name_are_told_apart(prepare):
    prepare({f"{folder}/a.jsonl": '{"text": "kato mira", "id": NaN}' for folder in "xy"})
    assert list(stored_documents(prepare.out)) == ["x/a.jsonl:1", "y/a.jsonl:1"]


BAD = {
    "a.json, line 8 is not JSON": ("a.json", "\n".join(json.dumps(DOCUMENTS, indent=2).split("\n")[:8])),
    "or for conversations use `cm6 prepare chat`": ("a.jsonl", '{"messages": []}'),
    "is not a file that ends": ("a.parquet.gz", ""),
    "a.jsonl, line 61 is not JSON": ("a.jsonl", LINES + b'{"text": "cut o'),
    "a.json, line 1 is not a JSON object": ("a.json", '["ka"]'),
    "line 2 has no field 'text'. Its fields are: body, url.": ("a.jsonl", '\n{"body": "ka", "url": 1}'),
    "a.parquet, row 1 has no field 'text'. Its fields are: body.": ("a.parquet", parquet({"body": ["ka"]})),
    "a.parquet, row 1 has a list in text": ("a.parquet", parquet({"text": [["ka"]]})),
    "a.parquet can't be read as Parquet": ("a.parquet", parquet({"text": ["ka"]})[:-9]),
    "a.arrow can't be read as Arrow": ("a.arrow", with_wrong_offset(2**30)),
    "b.arrow can't be read as Arrow": ("b.arrow", with_wrong_offset(-8)),
    "a.feather can't be read as Feather": ("a.feather", feather()[:-9]),
    "has 40,000 columns, and the most is 16,384": ("a.csv", ",".join(map(str, range(40_000)))),
    "If a title stands above the columns' names, remove it": ("a.csv", "Report,\n,\nid,text\n1,ka"),
    "has two fields named 'text'": ("a.csv", "Text,TEXT\nka,to"),
    "a.jsonl, line 2 is not UTF-8": ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}'),
    "as Parquet: 'utf-8' codec": ("a.parquet", parquet({"text": [b"\xe9"]})),
    "a.jsonl, line 1 is not UTF-8": ("a.jsonl", jsonl(DOCUMENTS).encode("utf-16")),
    "a.txt, line 3 is not UTF-8": ("a.txt", b"ka\nto\n\xe9"),
    "as UTF-16 does": ("a.txt", "kato".encode("utf-16")),
    "a.jsonl.gz is cut off or damaged": ("a.jsonl.gz", gzip.compress(LINES)[:-30]),
    "a.jsonl.zst is cut off or damaged": ("a.jsonl.zst", zstandard.compress(LINES)[:-30]),
    "a.xls is not a file that ends in .jsonl": ("a.xls", "text\nka"),
    "row 2 has 3 cells under 2 names": ("a.csv", "id,text\n1,ka\n2,to, mi"),
    "row 1 has a quote out of place": ("a.csv", 'id,text\n1,"ka'),
    "checksum": (
        "a.parquet",
        parquet(
            {"text": ["kato mira"] * 2, "id": ["a", "b"]},
            write_page_checksum=True,
            compression="none",
            write_statistics=False,
        ).replace(b"kato", b"kata"),
    ),
    "has 0 tokens, and one window needs 5": ("a.jsonl", ""),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(prepare, message):
    assert message in prepare(dict([BAD[message]]), status=2)


def test_bad_flags_and_an_endless_line_are_refused(prepare, monkeypatch, tmp_path):
    for flag, message in {
        "--id-field=url": "has no field 'url'. Its fields are: id, text. Choose with --id-field",
        "--end-token=nothing": "has no token 'nothing'",
        "--validation-share=1": "less than 1",
        "--workers=0": "--workers must be",
        f"--tokenizer={tmp_path / 'a.jsonl'}": "is not a tokenizer.json",
        f"--tokenizer={tmp_path}": "has no tokenizer.json",
        "--tokenizer=no/such/file.json": "is not a local file or folder",
    }.items():
        assert message in prepare({"a.jsonl": LINES}, flag, status=2)
    monkeypatch.setattr(records, "MAX_LINE", 20)
    assert "line 1 has over 20 characters" in prepare({"a.jsonl": LINES}, status=2)


def test_a_tokenizer_may_be_a_folder_or_a_name_on_the_hub_and_says_how_a_text_ends(prepare, tmp_path, monkeypatch):
    (model := tmp_path / "cache/models--acme--tiny/snapshots").mkdir(parents=True)
    folder = saved_tokenizer(model / ("a" * 40), "wordpiece").parent
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "z", "__type": "AddedToken"}}')
    (folder / "config.json").write_text("{}")
    (model.parent / "refs").mkdir()
    (model.parent / "refs/main").write_text(folder.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for name in (folder, "acme/tiny"):
        assert prepare({"a.jsonl": LINES}, "--tokenizer", name)["end_token"] == "z"
        assert str(tmp_path) not in (prepare.out / "tokenizer_config.json").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_a_special_tokens_spelling_stays_text(prepare, kind):
    text = f"ka {END} to</s>mi [SEP] ra"
    prepare({"a.md": text}, kind=kind)
    *tokens, end = stored_documents(prepare.out)["a.md"]
    assert end not in tokens
    assert kind in ("pieces", "wordpiece") or tokenizer_of(kind).decode(tokens).strip() == text
    assert kind != "pieces" or "to</s>mi" in tokenizer_of(kind).decode(tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_document_in_pieces_has_the_tokens_of_the_whole_on_any_number_of_workers(prepare, kind, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE", 200)
    monkeypatch.setattr(records, "_PART", 333)
    text = some_text(random.Random(1), 2000)
    files = {"a.jsonl": LINES, "b.txt": text}
    prepare(files, "--workers=1", kind=kind)
    assert stored_documents(prepare.out) == encoded([*DOCUMENTS, {"id": "b.txt", "text": text}], kind)
    alone = contents(prepare.out)
    prepare(files, "--workers=3", kind=kind)
    assert contents(prepare.out) == alone


def test_validation_takes_whole_documents_with_all_their_repeats(prepare):
    documents = some_documents(300)
    repeats = [one | {"id": one["id"] + " again"} for one in documents]
    report = prepare({"a.jsonl": jsonl(documents), "b.jsonl": jsonl(repeats[::-1])}, "--validation-share=0.25")
    training, held_out = (stored_documents(prepare.out, side) for side in ("", "val_"))
    assert training | held_out == encoded([*documents, *repeats])
    assert not set(map(tuple, training.values())) & set(map(tuple, held_out.values()))
    assert 110 < report["validation_documents"] == len(held_out) < 190
    assert report["validation_states"] == len(open_curriculum(prepare.out).val_x) > 0


DAMAGE = {
    "doesn't end at its first end token": lambda files: files.tokens.put(2, 0),
    "doesn't cover the tokens": lambda files: files.tokens.put(-1, 9),
    "has no name": lambda files: files.documents["name_end"].put(3, 0),
    "names no file": lambda files: files.val_documents["file"].put(0, 1),
    "is in validation too": lambda files: files.documents["text_hash"].put(5, files.val_documents["text_hash"][0]),
    "is not the tokenizer": lambda files: (files.folder / "tokenizer.json").write_text("{}"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_audit_finds_documents_that_dont_fit(prepare, cm6, message):
    prepare({"a.jsonl": LINES}, "--validation-share=0.2")
    DAMAGE[message](files := Tamper(prepare.out))
    files.reseal()
    assert message in cm6("audit", prepare.out, status=1)


def test_a_missing_extra_gets_a_line_that_names_it_and_preparing_needs_no_torch(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    command = "prepare", "text", tmp_path / "a.jsonl", "--tokenizer", saved_tokenizer(tmp_path), "--block-size=4"
    for library in ("tokenizers", "pyarrow"):
        (line,) = without([library], "cm6.cli", *command, "--out", tmp_path / "out").stderr.splitlines()
        assert f"needs {library}, from the extra cm6[text]" in line
    assert without(["torch"], "cm6.cli", *command, "--out", tmp_path / "out").returncode == 0
    by_name = without([], "cm6.cli", *command, "--tokenizer=acme/absent", "--out", tmp_path / "other")
    assert (by_name.returncode, "or the hub can't be reached" in by_name.stderr) == (2, True)


@pytest.mark.parametrize("seed", range(5))
def test_end_tokens_divide_a_text_file_wherever_its_parts_are_cut(prepare, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(records, "_PART", rng.randint(5, 900))
    text = "".join(one["text"] + rng.choice([END, f"\n{END}\n", f"\n\n{END}\n{END}"]) for one in DOCUMENTS)
    prepare({"a.txt": text})
    assert list(stored_documents(prepare.out).values()) == list(encoded(DOCUMENTS).values())
    lines = np.load(prepare.out / "documents.npy")["line"]
    assert all(one["text"].split("\n")[0] in text.split("\n")[at - 1] for one, at in zip(DOCUMENTS, lines, strict=True))


def test_a_time_is_an_id(prepare):
    prepare({"a.parquet": parquet({"text": ["kato mira sen"], "id": pyarrow.array([10**18 + 1], "timestamp[ns]")})})
    assert list(stored_documents(prepare.out)) == ["2001-09-09 01:46:40.000000001"]


def test_a_curriculum_in_its_source_folder_is_not_read(prepare, tmp_path):
    prepare({"in/a.jsonl": LINES})
    shutil.copytree(prepare.out, tmp_path / "in/earlier")
    report = prepare({"in/a.jsonl": LINES})
    assert (report["files"], report["passed_over"]) == (["a.jsonl"], ["earlier"])


def test_a_repeat_of_a_folders_validation_is_not_trained_on_and_titles_are_no_splits(prepare):
    report = prepare({"in/train.jsonl": LINES, "in/valid/0.jsonl": jsonl(DOCUMENTS[:9])})
    assert report["validation_documents"] == 9
    assert [(note["kind"], note["count"]) for note in report["notes"]] == [("in_validation", 9)]
    assert stored_documents(prepare.out) == encoded(DOCUMENTS[9:])
    stories = {f"stories/{title}.txt": title * 3 for title in ("the-last-train", "a-test", "kato", "mira", "sen")}
    report = prepare(stories)
    assert (report["documents"], [note["subject"] for note in report["notes"]]) == (5, ["the name of a-test.txt"])


def test_a_folder_named_for_training_keeps_the_splits_of_its_files(prepare):
    splits = {"train": DOCUMENTS[:40], "validation": DOCUMENTS[40:50], "test": DOCUMENTS[50:]}
    report = prepare({f"data/training_data/{name}.jsonl": jsonl(some) for name, some in splits.items()})
    stored = [stored_documents(prepare.out, side) for side in ("", "val_")]
    assert stored == [encoded(splits["train"]), encoded(splits["validation"])]
    assert (report["passed_over"], report["notes"]) == (["training_data/test.jsonl"], [])
