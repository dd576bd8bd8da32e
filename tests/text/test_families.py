"""On sequences, `hf` has the loss and the gradient of transformers, in models of many families."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from cm6.data.manifest import RowFormat
from cm6.step.losses import BatchLosses
from cm6.text import packing, sequences
from cm6.text.hf import HuggingFace
from cm6.upgrades import hf_faults, window_corrections

ROWS = RowFormat(layout=sequences.LAYOUT, vocabulary=50, block_size=16, extras=sequences.EXTRAS)
USUAL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
LLAMA = USUAL | {"intermediate_size": 16, "num_key_value_heads": 1}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
LAYERS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}

# Each with whether its sequences can lie end to end.
FAMILIES = {
    "llama": (LLAMA, True),
    "gpt2": (USUAL, True),
    "opt": (
        {"hidden_size": 16, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
        True,
    ),
    "gpt_neox": (USUAL | {"intermediate_size": 16}, True),
    "qwen3": (LLAMA | {"head_dim": 8}, True),
    "mistral": (LLAMA | LAYERS, True),
    "phi3": (LLAMA, True),
    "gemma3_text": (LLAMA | LAYERS | {"final_logit_softcapping": 1.0}, True),
    "gemma2": (LLAMA | LAYERS | {"final_logit_softcapping": 1.0}, False),
    "granite": (LLAMA | {"logits_scaling": 3.0}, True),
    "mixtral": (LLAMA | ROUTED | {"num_local_experts": 4}, True),
    "bloom": (USUAL, False),
    "lfm2": (LLAMA | {"layer_types": ["conv", "full_attention"]}, False),
    "mamba2": (
        {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_heads": 4,
            "head_dim": 8,
            "n_groups": 1,
            "state_size": 4,
            "chunk_size": 4,
        },
        False,
    ),
    "bamba": (LLAMA | MAMBA | {"attn_layer_indices": [1]}, False),
    "falcon_h1": (LLAMA | MAMBA | {"mamba_d_ssm": 32}, False),
}


def published(kind, folder):
    torch.manual_seed(0)
    special = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind][0], **special)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def some_batch():
    generator, length = torch.Generator().manual_seed(1), torch.tensor([11, 3, 16, 7])
    real = torch.arange(16) < length[:, None]
    x = torch.randint(1, 50, (4, 16), generator=generator) * real
    labels = x.where(real & (torch.rand(4, 16, generator=generator) < 0.7), -100)
    labels[:, 0] = -100
    return {"x": x, "y": labels.roll(-1, 1), "length": length}, {
        "input_ids": x,
        "attention_mask": real.long(),
        "labels": labels,
    }


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_loss_and_the_gradient_are_the_librarys_and_no_sequence_feels_another(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(packing._CHUNK, "cpu", 5)
    task = HuggingFace(ROWS, name=published(kind, tmp_path)).eval()
    theirs, (batch, padded) = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), some_batch()
    assert type(task.model) is type(theirs)
    assert (task._packing.end_to_end, task._packing.head_apart) == (FAMILIES[kind][1], True)

    expected, losses = theirs(**padded, use_cache=False).loss, task(batch)
    expected.backward()
    scored = BatchLosses(losses, 4)
    scored.backward(losses.weights.sum().item())
    torch.testing.assert_close((scored.objective * losses.weights).sum() / losses.weights.sum(), expected)
    gradients = ({name: weight.grad for name, weight in one.named_parameters()} for one in (task.model, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-5)
    for row in range(4):
        alone = task({name: tensor[row, None] for name, tensor in batch.items()}).loss[0]
        torch.testing.assert_close(alone, losses.loss[row], rtol=1e-4, atol=1e-4)


def test_logits_are_computed_only_for_trained_tokens_and_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setitem(packing._CHUNK, "cpu", 5)
    task, sizes, batch = HuggingFace(ROWS, name=published("llama", tmp_path)), [], some_batch()[0]
    task.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[1]))
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: held.append(one.shape) or one, lambda one: one):
        task(batch)
    assert (max(sizes), sum(sizes)) == (5, (batch["y"] >= 0).sum())
    assert sum(shape.numel() for shape in held if shape[-1:] == (50,) and shape[0] <= 5) <= 2 * 5 * 50


@pytest.mark.parametrize("window", [1, 3, 7, 16, 20])
def test_a_sliding_window_masks_only_what_lies_past_it_and_never_a_whole_lane(tmp_path, monkeypatch, window):
    task, calls = HuggingFace(ROWS, name=published("mistral", tmp_path), config={"sliding_window": window}).eval(), []
    (batch, padded), attend = some_batch(), torch.nn.functional.scaled_dot_product_attention
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, sliding_window=window)(**padded).loss

    def noting(query, *more, attn_mask, **options):
        calls.append((query.shape[1:3].numel(), attn_mask))
        return attend(query, *more, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    losses = task(batch)
    torch.testing.assert_close(losses.loss.sum() / losses.weights.sum(), expected)
    lengths = ((batch["y"] >= 0) * torch.arange(1, 17)).amax(1)
    masked = [(tokens, mask) for tokens, mask in calls if mask is not None]
    assert sum(tokens for tokens, _ in masked) == 2 * (lengths - window).clamp(0).sum()  # in two heads
    assert all(mask.untyped_storage().nbytes() <= (2 * window) ** 2 for _, mask in masked)


def test_experts_run_in_bf16_and_the_routers_loss_counts_on_windows_too(tmp_path):
    windows = RowFormat(layout="tokens", vocabulary=50, block_size=16)
    task, x = HuggingFace(windows, name=published("mixtral", tmp_path)), some_batch()[0]["x"][2:3]
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu", torch.bfloat16):
        losses = task({"x": x, "y": x})
    products = [
        event
        for event in profile.events()
        if event.name == "aten::_grouped_mm" and not any(one.name == event.name for one in event.cpu_children)
    ]
    assert {event.input_dtypes[1] for event in products} == {"c10::BFloat16"}
    added = (losses.objective - losses.loss).mean()
    torch.testing.assert_close(added, 0.5 * task.model(x).aux_loss, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("kind", "faults"), [("llama", (False, False)), ("mixtral", (True, False)), ("mistral", (False, True))]
)
def test_a_released_run_is_told_of_the_corrections_that_it_meets(kind, faults, tmp_path):
    task = HuggingFace(ROWS, name=published(kind, tmp_path))
    assert hf_faults({"model": {"kind": "hf", "options": {}}}, task, bf16=True) == faults


@pytest.mark.parametrize(
    ("kind", "version", "block", "is_met"),
    [("mistral", "0.3.0", 2, True), ("mistral", "0.3.0", 1, False), ("mistral", "0.4.0", 2, False)]
    + [(kind, "0.3.0", 16, False) for kind in ("llama", "gemma2")],
)
def test_only_a_released_run_whose_lanes_could_fill_a_window_is_told_of_it(tmp_path, kind, version, block, is_met):
    task, identity = HuggingFace(ROWS, name=published(kind, tmp_path)), {"curriculum": {"block_size": block}}
    assert window_corrections(version, identity, 2, task) == ["sliding window"] * is_met


@pytest.mark.slow
def test_a_package_of_kernels_is_not_used(tmp_path):
    for name in ("mamba_ssm", "causal_conv1d", "fla"):
        (tmp_path / f"{name}.py").write_text(f"print('{name} is imported')")
    script = f"""
import sys, types
from cm6.text.hf import HuggingFace
config = {json.dumps(FAMILIES["mamba2"][0] | {"model_type": "mamba2", "vocab_size": 50})}
HuggingFace(None, config=config)
print("built")
sys.modules["mamba_ssm"] = types.ModuleType("mamba_ssm")
HuggingFace(None, config=config)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, "would use mamba_ssm, which is not deterministic" in done.stderr) == ("built\n", True)
