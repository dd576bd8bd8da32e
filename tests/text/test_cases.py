"""Ordinary corpora and tokenizers, each made up after a trait of a public one. `clean.*` has a case's documents."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import transformers

from cm6.run.launch import launch
from cm6.train.command import request_of
from tests.text.corpora import stored_documents

CASES = Path(__file__).with_name("cases")
SOURCES = {
    "csv-corpus": "corpus.csv",
    "end-token-in-text": "stories.txt",
    "json-array": "corpus.json",
    "json-object-per-file": "pages",
    "lone-surrogate": "corpus.jsonl",
    "parquet-binary": "corpus.parquet",
    "save-to-disk": "saved",
    "xz": "corpus.txt.xz",
    "zst-long-window": "corpus.jsonl.zst",
}


@pytest.fixture
def prepare(cm6, tmp_path, monkeypatch):
    def run(case, source, tokenizer="tokenizer.json", out="out"):
        monkeypatch.chdir(shutil.copytree(CASES / case, tmp_path / "case", dirs_exist_ok=True))
        return cm6("prepare", "text", source, "--tokenizer", tokenizer, "--block-size=16", "--out", out, "--json")

    return run


def documents(folder="out", side=""):
    return list(stored_documents(Path(folder), side).values())


def texts():
    return [json.loads(line)["text"] for line in Path("corpus.jsonl").read_text().splitlines()]


def train(*settings):
    usual = "--config=hf", "--set=model.options.name=model", "--data=out", "--run-dir=run", "--set=train.max_steps=2"
    launch(request_of([*usual, *(f"--set={setting}" for setting in settings)]))


def exported(cm6):
    cm6("export", "run", "--format=hf", "--out=export")
    return transformers.AutoTokenizer.from_pretrained("export")


@pytest.mark.parametrize("case", SOURCES)
def test_it_has_the_tokens_of_the_clean_file(prepare, case):
    prepare(case, SOURCES[case])
    prepare(case, next(Path().glob("clean.*")), out="clean")
    assert documents() == documents("clean")


def test_a_folder_keeps_its_splits(prepare):
    report = prepare("split-folder", "repo")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json")
    for side, split in (("", "train"), ("val_", "validation")):
        theirs = pyarrow.parquet.read_table(next(Path("repo/data").glob(f"{split}-*")))["text"].to_pylist()
        assert [tokenizer.decode(tokens[:-1]) for tokens in documents(side=side)] == theirs
    assert "data/test-00000-of-00001.parquet" in report["passed_over"]


@pytest.mark.parametrize("case", ["start-token", "vocab-and-merges"])
def test_the_tokens_are_those_of_auto_tokenizer(prepare, case):
    report = prepare(case, "corpus.jsonl", "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
    assert documents() == [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts()]
    assert case != "start-token" or (report["tokens"], report["start_token"]) == (875, "<bos>")


@pytest.mark.parametrize("settings", [(), ("model.options.pretrained=false", "model.options.config={vocab_size: 128}")])
def test_normalized_special_tokens_stay_what_they_are(cm6, prepare, settings):
    report = prepare("normalized-specials", "corpus.jsonl", "model")
    assert (report["vocabulary"], report["end_token"]) == (98, "</s>")
    train(*settings)
    assert (len(tokenizer := exported(cm6)), tokenizer.eos_token_id) == (98, 2)


def test_a_token_with_no_embedding_does_no_harm_unless_the_text_has_it(prepare):
    assert prepare("unused-extra-token", "corpus.jsonl", "model")["vocabulary"] == 258
    train()
    assert Path("run/training_results.json").exists()


def test_a_chat_model_that_learns_plain_text_still_chats(cm6, prepare):
    prepare("export-chat-model", "corpus.jsonl", "model")
    train()
    ours, theirs = exported(cm6), transformers.AutoTokenizer.from_pretrained("model")
    assert (ours.chat_template, ours.pad_token, ours.encode("<|turn|>")) == (theirs.chat_template, "<eos>", [257])
    assert transformers.GenerationConfig.from_pretrained("export").eos_token_id == [256, 257]
