import pytest

from cm6.data.gate import open_verified
from cm6.text.tokenizing import prepare_text
from tests.harness import Run
from tests.text.corpora import PLANTED, jsonl, saved_tokenizer, some_documents


@pytest.fixture
def prepare(cm6, tmp_path):
    def prepare(source, *flags, status=0, out="out"):
        answer = cm6("prepare", "tokens", source, "--out", tmp_path / out, "--block-size", 8, *flags, status=status)
        assert (list(tmp_path.glob(".*")), (tmp_path / out).exists()) == ([], status == 0)
        return answer if status else open_verified(tmp_path / out)

    return prepare


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder, documents = tmp_path_factory.mktemp("corpus"), some_documents()
    documents.insert(30, {"id": "planted", "text": f"kato mira, {PLANTED}. sen lu to"})
    (folder / "a.jsonl").write_text(jsonl(documents))
    prepare_text([folder / "a.jsonl"], folder / "corpus", saved_tokenizer(folder), 16, validation_share=0.1)
    return folder / "corpus"


@pytest.fixture(scope="session")
def text_run(corpus):
    """No test changes it."""
    settings = (
        "model.kind=causal",
        "train.micro_batch=4",
        "train.lr=0.03",
        "train.warmup_steps=0",
        "run.checkpoint_every=2",
    )
    return Run(corpus.parent / "run", corpus, settings).train()
