"""An export is the model that was trained, to plain transformers and peft, or nothing is written."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from cm6 import Run as Opened
from cm6.api import exporting
from cm6.errors import UserError
from cm6.store import export as stored_export
from cm6.store import weights
from cm6.text import hf_export, lora
from cm6.text.hf import HuggingFace
from cm6.text.tokenizing import prepare_chat
from tests.harness import Run
from tests.text.chats import chat_tokenizer, some_conversations
from tests.text.corpora import jsonl
from tests.text.test_families import FAMILIES

X = torch.arange(30, 60)[None]
SETTINGS = "model.kind=hf", "train.lr=0.03", "train.warmup_steps=0", "train.max_steps=3", "train.lanes=1"
TIED = {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "ensure_weight_tying": True}


def publish(folder, kind="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    special = {"vocab_size": len(chat_tokenizer()), "bos_token_id": 320, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind][0] | special | changes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def prepared(folder, tokenizer, conversations):
    tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "a.jsonl").write_text(jsonl(conversations))
    prepare_chat([folder / "a.jsonl"], folder / "data", folder / "tokenizer", 64, validation_share=0, workers=1)
    return folder / "data"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("exports"), chat_tokenizer(), some_conversations())


@pytest.fixture
def tuning(chats, tmp_path):
    def tuning(base, name="run", data=chats, **options):
        given = (f"model.options.{key}={json.dumps(value)}" for key, value in options.items())
        return Run(tmp_path / name, data, (*SETTINGS, f"model.options.name={base}", *given))

    return tuning


@torch.no_grad()
def logits_of(run, x=X):
    return Opened(run.path).model().model(x).logits


def assert_both_exports_are_the_model(cm6, run, x=X):
    expected = logits_of(run, x)
    assert (expected - Opened(run.path).model(step=0).model(x).logits).abs().max() > 0.05
    ways = {"hf": ((), transformers.AutoModelForCausalLM), "adapter": (("--adapter",), peft.AutoPeftModelForCausalLM)}
    for name, (flags, auto) in ways.items():
        assert "gives the trained model's logits" in cm6("export", run.path, "--format=hf", *flags)
        loaded = auto.from_pretrained(str(run.path / name), dtype=torch.float32)
        torch.testing.assert_close(loaded(x).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("keywords", "dtype", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens", "q_proj"]}, torch.float32, False),
        ({"target_modules": ["lm_head", "q_proj"]}, torch.float32, False),
        ({"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}, torch.bfloat16, False),
        ({"modules_to_save": ["lm_head", "norm"]}, torch.bfloat16, False),
        ({"trainable_token_indices": [31, 40]}, torch.float32, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, torch.bfloat16, True),
        (TIED, torch.float32, True),
        (TIED, torch.bfloat16, False),
    ],
)
def test_lora_on_tied_embeddings_is_exported_as_it_was_trained(cm6, tuning, tmp_path, keywords, dtype, stays_tied):
    run = tuning(publish(tmp_path / "base", dtype=dtype, tie_word_embeddings=True), lora=keywords | {"r": 2}).train()
    assert_both_exports_are_the_model(cm6, run)
    config = json.loads((run.path / "hf/config.json").read_text())
    has_a_head = "lm_head.weight" in safetensors.torch.load_file(run.path / "hf/model.safetensors")
    assert (config["tie_word_embeddings"], has_a_head) == (stays_tied, not stays_tied)


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_an_export_under_the_names_in_memory_verifies(cm6, tuning, tmp_path, monkeypatch, kind):
    run = tuning(publish(tmp_path / "base", kind)).train()
    with monkeypatch.context() as patch:
        patch.setattr(hf_export, "_as_saved", lambda model: model.state_dict())
        cm6("export", run.path, "--format=hf")
    assert cm6("verify", run.path, "--export", run.path / "hf", "--json")["links"][-1]["result"] == "hashed"


def test_tied_adapters_that_were_trained_apart_are_loaded_apart(tmp_path):
    """As they are after training on a GPU, since each is moved there on its own."""
    options = {"name": str(publish(tmp_path, tie_word_embeddings=True)), "lora": TIED}
    task = HuggingFace(None, **options)
    stored = {name: torch.randn_like(tensor) for name, tensor in task.state_dict().items() if ".lora_" in name}
    (trained := HuggingFace(None, **options, **task.looked_up)).load_state_dict(stored, strict=False)
    torch.testing.assert_close({name: trained.state_dict()[name] for name in stored}, stored)


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt_neox", {}), ("mixtral", {}), ("mixtral", {"lora": {"r": 2}}), ("gpt2", {})]
)
def test_the_tensors_are_those_that_save_pretrained_writes(cm6, tuning, tmp_path, kind, options):
    run = tuning(publish(tmp_path / "base", kind), **options).train()
    cm6("export", run.path, "--format=hf")
    model = Opened(run.path).model().model
    (model.merge_and_unload() if options else model).save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        safetensors.torch.load_file(at / "model.safetensors") for at in (run.path / "hf", tmp_path / "theirs")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert cm6("verify", run.path, "--export", run.path / "hf", "--json")["links"][-1]["result"] == "hashed"


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.5}, {"sliding_window": 40}], ids=["at once", "in a long text"])
def test_an_adapter_that_would_lose_a_change_of_the_config_is_refused(cm6, tuning, tmp_path, monkeypatch, change):
    base = publish(tmp_path / "base", "mistral", sliding_window=64)
    run, (field,) = tuning(base, lora={"r": 2}, config=change).train(), change
    assert f"{field} is {change[field]} in the run" in cm6("export", run.path, "--format=hf", "--adapter", status=2)
    assert not list(run.path.glob("*adapter*"))
    cm6("export", run.path, "--format=hf")
    x = torch.arange(60)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained(run.path / "hf")
    torch.testing.assert_close(merged(x).logits, logits_of(run, x), rtol=1e-4, atol=1e-4)

    with monkeypatch.context() as unchecked:
        unchecked.setattr(hf_export, "config_changes", lambda *_: {})
        unchecked.setattr(exporting, "_ROUNDING", torch.inf)
        cm6("export", run.path, "--format=hf", "--adapter")
    report = cm6("verify", run.path, "--export", run.path / "adapter", "--json", status=1)
    assert (report["first_broken"], field in report["links"][-1]["detail"]) == ("export", True)


def test_a_change_of_the_config_that_acts_only_in_training_leaves_the_adapter_sound(cm6, tuning, tmp_path):
    changes = {"attention_dropout": 0.1, "router_aux_loss_coef": 0.1, "max_position_embeddings": 99}
    changes |= {"attn_implementation": "eager"}
    assert_both_exports_are_the_model(
        cm6, tuning(publish(tmp_path / "base", "mixtral"), lora={}, config=changes).train()
    )


def test_an_edited_config_of_the_base_never_becomes_the_runs(cm6, tuning, tmp_path, capsys):
    base = publish(tmp_path / "base")
    run = tuning(base, lora={"r": 2}).train()
    paused = tuning(base, "paused", lora={"r": 2}).train("run.stop_after_step=1")
    cm6("export", run.path)
    expected, scores = logits_of(run), cm6("eval", run.path, "--documents", run.data.with_name("a.jsonl"), "--json")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))

    assert torch.equal(logits_of(run), expected)
    assert "rms_norm_eps is 1e-06 in the run and 0.5 there" in capsys.readouterr().err
    assert torch.equal(Opened(run.path / "export").model().model(X).logits, expected)
    assert cm6("eval", run.path, "--documents", run.data.with_name("a.jsonl"), "--json") == scores
    cm6("export", run.path, "--format=hf")
    merged = transformers.AutoModelForCausalLM.from_pretrained(run.path / "hf")
    torch.testing.assert_close(merged(X).logits, expected, rtol=1e-4, atol=1e-4)

    assert "rms_norm_eps is 1e-06 in the run" in cm6("export", run.path, "--format=hf", "--adapter", status=2)
    assert "published.rms_norm_eps is 1e-06 in the run and 0.5 now" in cm6("replay", run.path, status=2)
    with pytest.raises(UserError, match=r"published\.rms_norm_eps is 1e-06 in the run and 0\.5 now"):
        paused.train()
    with pytest.raises(UserError, match=r"init_from: .* rms_norm_eps is 1e-06 in the parent and 0\.5 here"):
        tuning(base, "child", lora={"r": 2}).train(f"train.init_from={run.path}")


@pytest.fixture(scope="module")
def tuned(chats):
    base = publish(chats.with_name("base"), tie_word_embeddings=True)
    options = f"model.options.name={base}", "model.options.lora={r: 2, target_modules: [embed_tokens, q_proj]}"
    return Run(chats.with_name("run"), chats, (*SETTINGS, *options)).train()


def merge_as_peft_does(monkeypatch):
    monkeypatch.setattr(lora, "merged", lambda model: model.merge_and_unload())


def write_other_tensors(monkeypatch):
    write = stored_export.safetensors_pieces
    monkeypatch.setattr(
        stored_export,
        "safetensors_pieces",
        lambda tensors, more: write({key: -one for key, one in tensors.items()}, more),
    )


def lose_the_base(monkeypatch):
    read = weights.export_record
    monkeypatch.setattr(weights, "export_record", lambda path: read(path) | {"base": {}})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("is_causal", "flags", "fault", "message"),
    [
        (False, ["--format=hf"], merge_as_peft_does, "its logits are off by"),
        (False, ["--format=hf", "--adapter"], lambda patch: patch.setattr(lora, "as_plain_lora", halved), "are off by"),
        (True, ["--format=hf"], write_other_tensors, "its logits are off by"),
        (True, [], write_other_tensors, "its weights differ"),
        (False, [], lose_the_base, "lacks the frozen weights"),
    ],
)
def test_an_export_that_is_another_model_leaves_nothing(
    cm6, tuned, text_run, tmp_path, monkeypatch, is_causal, flags, fault, message
):
    command = "export", (text_run if is_causal else tuned).path, *flags, "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        fault(patch)
        assert message in cm6(*command, status=2)
    assert list(tmp_path.iterdir()) == []
    comparison = cm6(*command, "--json")["comparison"]
    assert (comparison["of"], comparison["largest_difference"] < 1e-4) == ("logits", True)


def halved(model):
    model.active_peft_config.lora_alpha /= 2
    return model


@pytest.mark.parametrize("flags", [[], ["--format=hf"], ["--format=hf", "--adapter"]])
def test_without_the_memory_to_load_it_again_the_export_is_written_and_says_so(
    cm6, tuned, tmp_path, monkeypatch, flags
):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    said = cm6("export", tuned.path, *flags, "--out", tmp_path / "out")
    assert "NOT compared with the trained model's. Loading it needs about" in said
    assert list((tmp_path / "out").glob("*.safetensors"))


def test_a_model_that_is_not_of_text_is_compared_by_its_losses_if_it_can_be_run(cm6, reference, tmp_path):
    report = cm6("export", reference.path, "--out", tmp_path / "a", "--json")
    assert report["comparison"] == {"of": "losses", "largest_difference": 0, "not_made_because": None}
    alone = shutil.copy(reference.checkpoint(0), tmp_path / "alone.pt")
    assert "NOT compared with the trained model's. Its weights were read back" in cm6("export", alone)


def test_only_a_model_with_experts_may_differ_in_some_rows():
    expected = torch.ones(4, 3)
    found = expected.index_fill(0, torch.tensor([1]), torch.nan)
    exporting.require_alike("logits", expected, found, spared_rows=1)
    with pytest.raises(UserError, match="off by up to inf"):
        exporting.require_alike("logits", expected, found)


@pytest.fixture(scope="module")
def with_new_tokens(tmp_path_factory):
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<plant>", "<bed>"])
    records = [{"prompt": f"<bed> {number}", "completion": f"<plant> {number}"} for number in range(30)]
    return prepared(tmp_path_factory.mktemp("added"), tokenizer, records)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("tied", "keywords"),
    [
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (True, {"trainable_token_indices": [331, 332]}),
    ],
)
def test_added_tokens_get_embeddings_that_lora_trains(cm6, tuning, with_new_tokens, tmp_path, tied, keywords):
    base = publish(tmp_path / "base", dtype=torch.bfloat16, tie_word_embeddings=tied)
    run = tuning(base, data=with_new_tokens, lora=keywords).train()
    assert_both_exports_are_the_model(cm6, run, torch.arange(325, 333)[None])


def test_added_tokens_begin_as_the_mean_of_the_others_and_must_be_trained(cm6, tuning, with_new_tokens, tmp_path):
    base = publish(tmp_path / "base")
    run = tuning(base, data=with_new_tokens).train()
    first, theirs = Opened(run.path).model(step=0).model, transformers.AutoModelForCausalLM.from_pretrained(base)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        known = theirs.get_parameter(name)
        torch.testing.assert_close(first.get_parameter(name), torch.cat([known, known.mean(0).expand(2, -1)]))
    cm6("export", run.path, "--format=hf")
    assert transformers.AutoTokenizer.from_pretrained(run.path / "hf").encode("<bed>")[-1] == 332
    with pytest.raises(UserError, match=r"never train them\. Set .*modules_to_save=\[embed_tokens, lm_head\]"):
        tuning(base, "lora", data=with_new_tokens, lora={"r": 2}).train()


@pytest.mark.parametrize(("kind", "start"), [("llama", "pissa"), ("gpt2", "pissa"), ("llama", "olora")])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_starts_from_the_weights_has_pefts_loss_and_gradient(tmp_path, kind, start):
    base, keywords = publish(tmp_path, kind), {"r": 2, "init_lora_weights": start, "target_modules": "all-linear"}
    ours = HuggingFace(None, name=str(base), lora=keywords).model.eval()
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    with ours.disable_adapter():  # which is the reference of a preference loss
        assert torch.equal(ours(X).logits, plain(X).logits)
    theirs, updates = peft.get_peft_model(plain, peft.LoraConfig(**keywords)).eval(), []
    for model in (ours, theirs):
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.01)
        model(X, labels=X).loss.backward()
        optimizer.step()
        updates.append(model(X).logits)
    torch.testing.assert_close(*updates, rtol=1e-3, atol=1e-3)
    assert (updates[0] - transformers.AutoModelForCausalLM.from_pretrained(base)(X).logits).abs().max() > 0.1


@pytest.mark.parametrize(
    "more", [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 1}}]
)
def test_pissa_resumes_exactly_and_its_adapter_fits_the_published_model(cm6, tuning, tmp_path, more):
    base, keywords = publish(tmp_path / "base", dtype=torch.bfloat16), {"r": 2, "init_lora_weights": "pissa_niter_1"}
    run = tuning(base, lora=keywords | more).train()
    assert tuning(base, "paused", lora=keywords | more).train("run.stop_after_step=1").train().result == run.result
    assert_both_exports_are_the_model(cm6, run)
