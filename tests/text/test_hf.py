"""`model.kind: hf`, on tiny models that are made from a seed."""

import collections
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from benchmarks.job import wait_for
from cm6 import Run as Opened
from cm6.data.opening import open_curriculum
from cm6.errors import UserError
from cm6.files import sha256_file
from cm6.model.building import load_tensors
from cm6.store.checkpoint import read_checkpoint
from cm6.store.weights import load_weights
from cm6.text.hf import HuggingFace
from tests.harness import DEVICES, Run, flip_bit
from tests.test_project import without
from tests.text.corpora import PLANTED, jsonl, saved_tokenizer
from tests.train.test_step import assert_never_waits

GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
LLAMA = "{model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2, "
LLAMA += "attention_dropout: 0.1, tie_word_embeddings: true}"
HF = "model.kind=hf", "train.optimizer=batched_muon", "train.max_steps=8", "run.checkpoint_every=3"


def publish(folder, seed=0, **changes):
    """A GPT-2 has dropout, and ties its embeddings."""
    torch.manual_seed(seed)
    config = transformers.GPT2Config(**GPT2, vocab_size=330, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).to(torch.bfloat16).save_pretrained(folder)
    saved_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def tuned(corpus, published, tmp_path_factory):
    settings = *HF, f"model.options.name={published}", "model.options.gradient_checkpointing=true"
    return Run(tmp_path_factory.mktemp("tuned") / "run", corpus, settings).train()


def test_a_fine_tune_starts_from_the_published_weights_and_has_the_librarys_loss(cm6, tuned, published, tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    first = read_checkpoint(tuned.checkpoint(0))["model"]
    assert all(torch.equal(first[f"model.{name}"], weight) for name, weight in theirs.state_dict().items())
    tokens = torch.arange(12)[None]
    ours = Opened(tuned.path).model(step=0)({"x": tokens[:, :-1], "y": tokens[:, 1:]})
    torch.testing.assert_close(ours.loss.mean(), theirs(tokens, labels=tokens).loss)
    sha256 = tuned.report["identity"]["loaded"]["weights_sha256"]
    assert cm6("trace", tuned.path, "--text", PLANTED, "--json")["pretrained_sha256"] == sha256
    (tmp_path / "a.jsonl").write_text(jsonl([{"text": PLANTED}]))
    for command in (["trace", "--step=1"], ["inspect"], ["verify", "--full"], ["eval", "--text", tmp_path / "a.jsonl"]):
        assert "whose training data cm6 can't see" in cm6(command[0], tuned.path, *command[1:])
    cm6("export", tuned.path, "--out", tmp_path / "export")
    assert "whose training data cm6 can't see" in cm6("eval", tmp_path / "export", "--documents", tmp_path / "a.jsonl")


def test_long_rope_changes_a_buffer_and_trains_exactly(corpus, tmp_path):
    rope = "{rope_type: longrope, short_factor: [1, 1], long_factor: [4, 4], rope_theta: 100.0}"
    config = "{model_type: phi3, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, "
    config += f"max_position_embeddings: 64, original_max_position_embeddings: 4, rope_parameters: {rope}}}"
    straight, paused = (Run(tmp_path / name, corpus, (*HF, f"model.options.config={config}")) for name in "ab")
    assert paused.train("run.stop_after_step=4").train().result == straight.train().result
    first, last = (read_checkpoint(straight.checkpoint(step))["buffers"] for step in (0, 8))
    torch.testing.assert_close(4 * last["model.model.rotary_emb.inv_freq"], first["model.model.rotary_emb.inv_freq"])


@pytest.mark.cuda
def test_a_step_never_waits_for_the_gpu(tuned, tmp_path):
    assert_never_waits(Run(tmp_path, tuned.data, tuned.settings).load("run.device=cuda"))


def test_killed_on_two_processes_it_ends_the_same_on_one(tuned, tmp_path):
    run = Run(tmp_path / "run", tuned.data, tuned.settings)
    with run.start(fault=["die_after_flushing", 5]) as job:
        assert job.wait() != 0
    wait_for(lambda: not run.is_live(), "the workers to die")
    assert run.checkpoint_steps()[-1] < 5
    assert run.train().result == tuned.result


@pytest.mark.parametrize("device", DEVICES)
def test_from_the_seed_ties_dropout_and_gradient_checkpointing_are_exact_through_a_resume(
    cm6, corpus, tmp_path, device
):
    settings = *HF, f"model.options.config={LLAMA}", f"run.device={device}"
    settings += ("train.precision=bf16",) * (device == "cuda")
    plain, again = (Run(tmp_path / name, corpus, settings) for name in ("plain", "again"))
    saving = "model.options.gradient_checkpointing=true"
    again.train("run.stop_after_step=2").train(saving, "run.stop_after_step=4").train(saving)
    assert again.result == plain.train().result
    model = Opened(plain.path).model().model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert cm6("trace", plain.path, "--step=1", "--json")["pretrained_sha256"] is None


def test_dropout_and_checkpointing_are_really_on(corpus, published):
    rows, batch = open_curriculum(corpus).manifest.rows, dict.fromkeys("xy", torch.arange(9)[None])
    task, calls = HuggingFace(rows, name=str(published), gradient_checkpointing=True), []
    assert not torch.equal(task(batch).loss, task(batch).loss)
    task.model.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    task(batch).loss.sum().backward()
    assert len(calls) == 2
    assert len(task.matrices()) == 4 * GPT2["n_layer"]


def test_the_weights_and_not_their_place_are_the_runs_identity(cm6, tuned, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "model")
    run = Run(tmp_path / "run", tuned.data, (*tuned.settings, f"model.options.name={folder}"))
    run.train("run.stop_after_step=4")
    publish(folder, seed=1)
    with pytest.raises(UserError, match=r"loaded\.weights_sha256 is"):
        run.train()
    shutil.rmtree(folder)
    cm6("sample", run.path, "--tokens=2")
    cm6("export", run.path, "--format=hf")
    assert run.train(f"model.options.name={published}").result == tuned.result


def test_a_parent_must_be_the_same_model_but_for_its_dropout(corpus, tmp_path):
    def train(name, *settings, **changes):
        config = json.dumps(GPT2 | {"model_type": "gpt2"} | changes)
        return Run(
            tmp_path / name, corpus, (*HF, "train.max_steps=1", f"model.options.config={config}", *settings)
        ).train()

    parent = f"train.init_from={train('parent', tie_word_embeddings=False).path}"
    train("child", parent, tie_word_embeddings=False, resid_pdrop=0)
    with pytest.raises(UserError, match="n_head is 2 in the parent"):
        train("other", parent, tie_word_embeddings=False, n_head=4)
    tied = HuggingFace(open_curriculum(corpus).manifest.rows, config=GPT2 | {"model_type": "gpt2"})
    with pytest.raises(UserError, match=r"which ties model\.lm_head\.weight to"):
        load_tensors(tied, load_weights(tmp_path / "parent").tensors)


def test_an_export_that_transformers_would_tokenize_otherwise_is_refused(cm6, corpus, tmp_path):
    config = LLAMA.replace("llama", "qwen2, num_key_value_heads: 1, pad_token_id: null")
    run = Run(tmp_path / "run", corpus, (*HF, "train.max_steps=1", f"model.options.config={config}")).train()
    assert "would encode text differently" in cm6("export", run.path, "--format=hf", status=2)
    assert not (run.path / "hf").exists()


def test_from_the_seed_no_token_is_taken_for_padding(corpus):
    config = {"model_type": "olmo2", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = HuggingFace(open_curriculum(corpus).manifest.rows, config=config | {"intermediate_size": 8}).model
    assert model.get_input_embeddings().padding_idx is None


def test_a_branch_of_it_is_the_same_run_from_the_start(cm6, tuned, tmp_path):
    assert cm6("branch", tuned.path, "--set=train.decay_fraction=0.2", "--out", tmp_path / "a", "--json")["from_step"]
    results = [
        Run(tmp_path / name, tuned.data, tuned.settings).train("train.decay_fraction=0.2").result for name in "ab"
    ]
    assert results[0] == results[1]


def test_transformers_opens_the_export_and_verify_covers_it(cm6, tuned, tmp_path):
    cm6("export", tuned.path, "--format=hf", "--out", out := tmp_path / "hf")
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    tokens = torch.arange(16)[None]
    assert torch.equal(theirs(tokens).logits, Opened(tuned.path).model().model(tokens).logits)
    (answer,) = transformers.pipeline("text-generation", out, device="cpu")("kato", max_new_tokens=9, do_sample=False)
    sample = cm6("sample", tuned.path, "--prompt=kato", "--tokens=25", "--temperature=0", "--json")
    assert sample["text"].startswith(answer["generated_text"])
    card = (out / "README.md").read_text()
    assert tuned.report["final_state_sha256"] in card
    assert tuned.report["identity"]["curriculum"]["sha256"]["schedule.bin"] in card
    assert str(tmp_path.parent) not in card + (out / "config.json").read_text() + (out / "cm6.json").read_text()

    def verdict(status):
        return cm6("verify", tuned.path, "--export", out, "--json", status=status)["links"][-1]["detail"]

    assert verdict(0) == "the weights of step 8"
    flip_bit(out / "tokenizer.json")
    assert "tokenizer.json has changed" in verdict(1)
    flip_bit(out / "tokenizer.json")
    flip_bit(out / "model.safetensors")
    record = json.loads((out / "cm6.json").read_text()) | {"safetensors_sha256": sha256_file(out / "model.safetensors")}
    (out / "cm6.json").write_text(json.dumps(record))
    assert "doesn't hold the run's weights" in verdict(1)


def test_sampling_with_kept_work_gives_the_logits_of_the_whole_row(tuned):
    task, tokens = Opened(tuned.path).model().requires_grad_(False), torch.arange(22)
    next_logits = task.reader()
    for stop in range(3, 22):
        row = tokens[None, max(0, stop - 16) : stop]
        torch.testing.assert_close(next_logits(row), task.model(row).logits[0, -1])


def other_tokenizer(folder):
    saved_tokenizer(folder, "fallback")


def lose_a_weight(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors["transformer.ln_f.bias"]
    safetensors.torch.save_file(tensors, folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


def lose(name):
    return lambda folder: (folder / name).unlink()


BERT = "{model_type: bert, hidden_size: 16, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 8}"
REFUSED = {
    "block size is 16, and the model takes 8": ({"n_positions": 8}, None, ()),
    "a vocabulary of 320, and the model's is 300": ({"vocab_size": 300}, None, ("pretrained=false",)),
    "is not the one that .* was trained with. Run": ({}, other_tokenizer, ()),
    "is not the one that": ({"eos_token_id": 5}, lose("tokenizer.json"), ()),
    "has no weights for transformer.ln_f.bias": ({}, lose_a_weight, ()),
    "can't build or run /": ({}, lose("model.safetensors"), ()),
    "has no config.json": ({}, lose("config.json"), ()),
    "gpt2 has no 'layers'": ({}, None, ("config={layers: 1}",)),
    "may not name code": ({}, None, ("config={attn_implementation: acme/kernel}",)),
    "model.options.nmae: unknown key": ({}, None, ("nmae=a",)),
    "needs model.options.name": ({}, None, ("name=",)),
    "sees later tokens": ({}, None, ("name=", f"config={BERT}")),
    "can't build or run qwen2": ({}, None, ("name=", f"config={LLAMA.replace('llama', 'qwen2')}")),
    "model.options.published: Invalid JSON": ({}, None, ("published=x",)),
    "t5 is not one": ({}, None, ("name=", "config={model_type: t5}")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_doesnt_fit_is_refused_before_anything_is_written(corpus, tmp_path, message):
    changes, damage, options = REFUSED[message]
    folder = publish(tmp_path / "model", **changes)
    if damage:
        damage(folder)
    run = Run(tmp_path / "run", corpus, (*HF, *(f"model.options.{one}" for one in (f"name={folder}", *options))))
    with pytest.raises(UserError, match=message):
        run.train()
    assert not run.path.exists()


def test_code_that_comes_with_a_model_never_runs(corpus, tmp_path):
    names = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    folder = publish(tmp_path / "model", **names, _attn_implementation_internal="acme/kernel")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    rows = open_curriculum(corpus).manifest.rows
    model = HuggingFace(rows, name=str(folder)).model
    assert (model.config._attn_implementation, model.use_kernels) == ("sdpa", False)
    publish(folder, **names, model_type="own")
    with pytest.raises(UserError, match="runs no code"):
        HuggingFace(rows, name=str(folder))
    assert not (tmp_path / "ran").exists()


def test_without_transformers_a_line_names_the_extra(tuned, tmp_path):
    done = without(["transformers"], "cm6.train", *Run(tmp_path / "run", tuned.data, tuned.settings).arguments())
    assert (done.returncode, "from the extra cm6[" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_blame_shares_a_windows_forecast_among_its_documents(cm6, corpus, published, tmp_path):
    settings = "model.kind=hf", f"model.options.name={published}", "train.optimizer=adamw"
    run = Run(tmp_path / "run", corpus, settings).train("train.lr=0.003")
    question = "blame", run.path, "--prompt", PLANTED[:11], "--text", PLANTED[11:], "--json"
    report = cm6(*question)
    assert (report["status"], report["helpful_sources"][0]["origin"]["document"]) == ("PASS", "planted")
    report = cm6(*question, "--top=999", "--check=0")
    curriculum, expected = open_curriculum(corpus), collections.Counter()
    for one in report["helpful"] + report["harmful"]:
        for token in range(16 * one["state"] + 1, 16 * one["state"] + 17):
            expected[curriculum.place_of(token)["document"]] += one["forecast"] / 16
    sources = report["helpful_sources"] + report["harmful_sources"]
    assert {one["origin"]["document"]: one["forecast"] for one in sources} == pytest.approx(dict(expected))
