"""Under bf16, `train.shard` gathers a weight in bf16 only where the step stays that of plain autocast, bit for bit."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cm6
from cm6.checks import memory
from cm6.data.opening import open_curriculum
from cm6.distributed import fsdp_bf16 as narrowing
from cm6.hardware.device import Hardware
from cm6.store.checkpoint import read_checkpoint
from tests.harness import DEVICES, Run

X = torch.randn(1, 3, 7, generator=torch.Generator().manual_seed(0)).repeat(18, 1, 1)  # The order can't matter.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(7), nn.Parameter(torch.rand(3, 7))
        self.once, self.twice, self.router, self.penalized, self.typed, self.frozen = (
            nn.Linear(7, 7) for _ in range(6)
        )
        self.convolution, self.matrix = nn.Conv1d(3, 3, 1), nn.Parameter(torch.randn(7, 7) / 3)
        self.frozen.requires_grad_(False)

    def forward(self, h):
        with torch.autocast(h.device.type, enabled=False):
            gate = self.router(h).sigmoid()
        new = self.twice(self.twice(self.once(self.norm(h) * self.scale)))
        new = self.typed(self.penalized(new).to(self.typed.weight.dtype).tanh())
        new = self.convolution(self.frozen(new)) @ self.matrix
        return h + gate * new + self.penalized.weight.square().mean()


class Blocks(cm6.Task):
    def __init__(self, data, again=False):
        super().__init__()
        self.blocks, self.again = nn.ModuleList([Block(), Block()]), again

    def forward(self, batch):
        h = batch["x"]
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False) if self.again else block(h)
        return h.square().flatten(1)[:, :16]

    def optimizers(self, settings):
        optimizer = torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.25)
        return optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1)


@pytest.fixture
def blocks(tmp_path):
    cm6.prepare_arrays({"x": X[:12].numpy()}, tmp_path / "data")
    settings = f"model.kind={__file__}:Blocks", "train.shard=true", "train.precision=bf16", "train.clip_norm="
    return lambda name, *more: Run(tmp_path / name, tmp_path / "data", (*settings, "train.micro_batch=2", *more))


def plain_loop(run, device):
    task = Blocks(None)
    task.load_state_dict(read_checkpoint(run.checkpoint(0))["model"])
    optimizer, _ = task.to(device).optimizers(None)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast(device, torch.bfloat16, cache_enabled=False):
                loss = task({"x": X[:2].to(device)}).mean() / 2
            loss.backward()
        optimizer.step()
    return dict(task.cpu().state_dict())


@pytest.mark.parametrize("device", DEVICES)
def test_the_weights_are_those_of_plain_autocast_on_one_process_and_on_two(blocks, device):
    one = blocks("one", f"run.device={device}").train()
    expected, exactly = plain_loop(one, device), {"rtol": 0, "atol": 0} if device == "cpu" else {}
    torch.testing.assert_close(one.newest()["model"], expected, **exactly)
    two = blocks("two", f"run.device={device}", "model.options.again=true").torchrun()
    assert two.final_state.read_bytes() == one.final_state.read_bytes()


def test_rounding_every_matrix_would_be_another_step(blocks, monkeypatch):
    monkeypatch.setattr(narrowing.Uses, "can_be_narrowed", property(lambda uses: "router" not in uses.name))
    monkeypatch.setattr(narrowing.Uses, "note", lambda *_: None)
    run = blocks("run").train()
    assert not torch.equal(run.newest()["model"]["blocks.0.scale"], plain_loop(run, "cpu")["blocks.0.scale"])


def test_a_weight_that_only_one_product_uses_travels_in_bf16(blocks, monkeypatch):
    types = {}

    def hook(module, _):
        if type(module).__name__ in ("Linear", "Conv1d", "LayerNorm"):
            with torch._C.DisableTorchFunctionSubclass():
                types[module] = module.weight.dtype

    with nn.modules.module.register_module_forward_pre_hook(hook):
        blocks("run").train()
    order = "router", "norm", "once", "twice", "penalized", "typed", "frozen", "convolution"
    narrowed = [name for name, dtype in zip(order, types.values(), strict=False) if dtype == torch.bfloat16]
    assert narrowed == ["once", "frozen", "convolution"]


def test_a_use_that_shows_only_later_stops_the_run_and_has_a_remedy(blocks, monkeypatch):
    plain, late = functional.linear, []

    def linear(x, weight, bias):
        return plain(x, weight, bias) + (0 * weight.sum() if late else 0)

    monkeypatch.setattr(functional, "linear", linear)
    monkeypatch.setattr(cm6.Task, "after_step", lambda task, step: late.append(step))
    with pytest.raises(cm6.UserError, match=r"gathers blocks\.0\.once\.weight in bf16.*sharded_blocks"):
        blocks("run").train()
    late.clear()
    monkeypatch.setattr(cm6.Task, "sharded_blocks", lambda task: [])
    assert blocks("run").train().state == ("finished", 3)


def test_the_memory_count_has_no_rounded_copy_of_the_blocks(run, monkeypatch):
    config = run.load(
        "model.kind=causal", "model.width=256", "model.layers=3", "train.micro_batch=1", "train.shard=true"
    )
    curriculum, cpu = open_curriculum(run.data), torch.device("cpu")
    batch = {name: torch.tensor(rows[:1]).long() for name, rows in curriculum.held_out()[0].items()}
    count = partial(memory._needs, config, Hardware(cpu, True, "gloo"), 1, curriculum.manifest.rows, batch)
    narrowed = count()
    monkeypatch.setattr(narrowing, "may_be_narrowed", lambda weight: False)
    wide, matrices = count(), 3 * 12 * 256**2
    assert wide.activations - narrowed.activations > 2 * matrices * 0.9
    assert (narrowed.weights, narrowed.gathered_blocks < 0.6 * wide.gathered_blocks) == (wide.weights, True)
