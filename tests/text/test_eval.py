"""`cm6 eval` and `cm6 sample` on text, and the export of cm6's own GPT to transformers."""

import math
import random
import shutil

import pytest
import torch
import transformers

from cm6 import Run as Opened
from cm6.text import scoring
from tests.harness import DEVICES, Run, flip_bit, logits
from tests.text.corpora import (
    PLANTED,
    jsonl,
    saved_tokenizer,
    some_documents,
    some_text,
    stored_documents,
    tokenizer_of,
)


@pytest.fixture
def scored(cm6, tmp_path):
    def score(model, texts, *flags, **options):
        (tmp_path / "eval.jsonl").write_text(jsonl({"id": name, "text": text} for name, text in texts.items()))
        return cm6("eval", model, "--documents", tmp_path / "eval.jsonl", *flags, **options)

    return score


@pytest.mark.parametrize("device", DEVICES)
def test_each_token_is_scored_once_behind_half_a_block_or_all_that_it_has(scored, text_run, device):
    texts = {str(words): some_text(random.Random(words), words) for words in (0, 2, 5, 9, 30)}
    report = scored(text_run.path, texts, "--by-token", "--json", f"--device={device}")
    model = Opened(text_run.path).model()
    for document, text in zip(report["documents"], texts.values(), strict=True):
        tokens = torch.tensor([0, *tokenizer_of("bytes").encode(text).ids])
        expected, last = [], len(tokens) - 1
        for target in range(1, len(tokens)):
            start = 0 if target <= 16 else min(last, -(-target // 8) * 8) - 16
            expected.append(-logits(model, tokens[None, start:target])[0, -1].log_softmax(0)[tokens[target]].item())
        assert document["token_losses"] == pytest.approx(expected, abs=1e-4)
        assert document["perplexity"] == pytest.approx(math.exp(sum(expected) / last), rel=1e-4)
        assert document["bits_per_byte"] == pytest.approx(sum(expected) / math.log(2) / len(text.encode()), rel=1e-4)
    losses = [loss for document in report["documents"] for loss in document["token_losses"]]
    assert report["loss"] == pytest.approx(sum(losses) / len(losses))


def test_every_checkpoint_says_whether_training_had_each_document_by_then(cm6, scored, text_run, tmp_path):
    held_out = next(one for one in some_documents() if one["id"] in stored_documents(text_run.data, "val_"))
    texts = {"<b>in</b>": PLANTED, "held out": held_out["text"], "new": PLANTED + "!", "empty": ""}
    report = scored(text_run.path, texts, "--every-checkpoint", "--json", "--html", tmp_path / "page.html")
    planted, *others = report["documents"]
    first = min(showing["step"] for showing in cm6("trace", text_run.path, "--text", PLANTED, "--json")["showings"])
    steps = text_run.checkpoint_steps()
    assert [(score["step"], score["seen"]) for score in planted["scores"]] == [(step, step >= first) for step in steps]
    assert [(one["seen"], one["occurrences"]["validation"]) for one in others] == [(False, 1), (False, 0)]
    assert report["empty_documents"] == 1
    assert scored(text_run.checkpoint(steps[1]), texts, "--json")["documents"][0]["scores"] == planted["scores"][1:2]
    assert f"yes, from step {first}" in scored(text_run.path, texts, "--by-token")
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<polyline"), "<b>" in page) == (3, False)


def test_a_withheld_text_is_unseen_and_a_parents_is_reported(cm6, scored, text_run, tmp_path):
    (tmp_path / "it.csv").write_text(cm6("trace", text_run.path, "--text", PLANTED, "--csv"))
    settings = f"train.without={tmp_path / 'it.csv'}", f"train.init_from={text_run.path}"
    child = Run(tmp_path / "child", text_run.data, (*text_run.settings, *settings)).train()
    (document,) = scored(child.path, {"it": f"{PLANTED}\n"}, "--json")["documents"]
    assert (document["first_step"], document["occurrences"]["training"], document["seen"]) == (None, 1, True)
    assert "yes, in earlier training" in scored(child.path, {"it": PLANTED})


def test_text_that_the_tokenizer_lacks_is_counted_and_never_said_to_be_found(cm6, scored, tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl([{"text": "kato \u03a9 mira sen lu kato mira"}]))
    flags = (
        "--tokenizer",
        saved_tokenizer(tmp_path, "wordpiece"),
        "--block-size=4",
        "--validation-share=0",
        "--passes=3",
    )
    report = cm6("prepare", "text", tmp_path / "a.jsonl", *flags, "--out", tmp_path / "data", "--json")
    assert (report["unknown_tokens"], report["schedule_entries"]) == (1, 3 * report["states"])
    run = Run(tmp_path / "run", tmp_path / "data", ("model.kind=causal",)).train()
    assert "no token for a part" in cm6("trace", run.path, "--text", "kato \u0416", status=2)
    texts = {"other": "kato \u0416", "absent": "lu \u0416", "there": "mira sen"}
    assert [one["seen"] for one in scored(run.path, texts, "--json")["documents"]] == [None, False, True]
    assert "2 document(s), such as 'other', have text" in scored(run.path, texts)


def test_eval_refuses_what_it_cant_score(cm6, scored, text_run, reference, monkeypatch):
    assert "a model of tokens" in scored(reference.path, {"a": "ka"}, status=2)
    assert "no document with any text" in scored(text_run.path, {"a": ""}, status=2)
    assert "--theory can't be used with" in scored(text_run.path, {"a": "ka"}, "--theory", status=2)
    assert "needs a run's folder" in scored(text_run.checkpoint(0), {"a": "ka"}, "--every-checkpoint", status=2)
    assert "--by-token can't be used with" in cm6("eval", text_run.path, "--by-token", status=2)
    monkeypatch.setattr(scoring, "_LONGEST", 3)
    assert "'a' is over the limits of" in scored(text_run.path, {"a": "kato"}, status=2)


def test_an_export_has_the_tokenizer_and_samples_and_scores_as_its_run(cm6, scored, text_run, tmp_path):
    cm6("export", text_run.path, "--out", export := tmp_path / "export")
    flags = "--prompt=kato é", "--tokens=30", "--json"
    sample = cm6("sample", export, *flags)
    assert sample == cm6("sample", text_run.path, *flags)
    assert sample["text"] == tokenizer_of("bytes").decode(sample["tokens"], skip_special_tokens=False)
    assert sample["text"].startswith("kato é")
    assert cm6("sample", export, "--tokens=0", "--json") == {"tokens": [0], "text": ""}
    ours, theirs = (scored(path, {"a": PLANTED}, "--json")["documents"][0] for path in (export, text_run.path))
    assert (ours["loss"], ours["seen"]) == (theirs["loss"], None)
    flip_bit(export / "tokenizer.json")
    assert "has changed" in cm6("sample", export, status=2)


@pytest.mark.parametrize("characters", [False, True])
def test_the_causal_model_is_a_gpt2_to_transformers(cm6, text_run, text_data, tmp_path, characters):
    run = Run(tmp_path / "run", text_data, text_run.settings).train() if characters else text_run
    cm6("export", run.path, "--format=hf", "--out", out := tmp_path / "hf")
    tokens = torch.randint(20, (3, 8), generator=torch.Generator().manual_seed(0))
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(theirs(tokens).logits, logits(Opened(run.path).model(), tokens))
    (answer,) = transformers.pipeline("text-generation", out, device="cpu")("the t", max_new_tokens=3, do_sample=False)
    ours = cm6("sample", run.path, "--prompt=the t", "--tokens=3", "--temperature=0", "--json")
    assert answer["generated_text"] == ours["text"]
    assert cm6("verify", run.path, "--export", out, "--json")["links"][-1]["result"] == "hashed"
    Run(tmp_path / "on", run.data, ("model.kind=hf", f"model.options.name={out}", "train.max_steps=1")).train()


def test_only_a_model_of_token_windows_goes_to_transformers(cm6, reference, text_run, tmp_path):
    assert "--format hf can export only model.kind=hf" in cm6("export", reference.path, "--format=hf", status=2)
    moved = shutil.copy(text_run.checkpoint(0), tmp_path / "alone.pt")
    assert "--data DIR" in cm6("export", moved, "--format=hf", status=2)
    cm6("export", moved, "--format=hf", "--data", text_run.data)
    assert "is an export for transformers" in cm6("sample", tmp_path / "alone.hf", status=2)
