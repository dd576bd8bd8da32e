"""On other hardware no byte repeats, so a few steps after each checkpoint are compared with the record by value."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from cm6.distributed.dtensors import own_rows
from cm6.hardware.randomness import seeded_state
from cm6.run.replay import Replay
from cm6.store.checkpoint import Checkpoint
from cm6.store.losses import read_losses
from cm6.task import overrides, stored_state
from cm6.types import Array

STEPS = 3  # after each checkpoint. Honest runs drift apart after that.
FAR = 3  # times the tolerance, beyond which rounding is no explanation


@dataclass(frozen=True)
class Tolerance:
    """Each is a share of the recorded value. docs/proof.md has the measurements behind them."""

    loss: float  # of a sample. Its value counts as no less than its step's mean.
    gradient_norm: float
    first_weights: float = 0.01  # in the norm of each tensor


FP32, BF16 = Tolerance(1e-3, 1e-2), Tolerance(0.02, 0.1)


@dataclass(frozen=True, order=True)
class Gap:
    """Between a value that was recomputed and the recorded one."""

    size: float = 0  # in tolerances
    what: str = ""

    @classmethod
    def of(cls, now: float, then: float, allowed: float, what: str) -> Self:
        if now == then or (np.isnan(now) and np.isnan(then)):
            return cls()
        size = abs(now - then) / allowed if allowed else np.inf
        return cls(float(np.nan_to_num(size, nan=np.inf)), f"{what} is {then:.6g} in the run and {now:.6g} here")


def tolerance_for(again: Replay, devices: list[str]) -> Tolerance:
    """A GPU may compute fp32 convolutions in TF32, and `auto` may have meant bf16 on either machine."""
    context = again.trainer.context
    is_coarse = any(device.startswith("cuda") for device in devices) or context.hardware.bf16
    is_coarse |= context.settings.precision == "auto" and any("bf16" in device for device in devices)
    is_coarse |= any(weight.element_size() < 4 for weight in again.trainer.task.parameters())
    return BF16 if is_coarse else FP32


def gap_in_first_weights(again: Replay, kept: Checkpoint, tolerance: Tolerance) -> Gap:
    """The task must be as the seed makes it."""
    gaps = [Gap()]
    for name, tensor in stored_state(again.trainer.task).items():
        now, then = map(_as_numbers, (own_rows(tensor), kept["model"][name]))
        distance, size = (torch.linalg.vector_norm(one).item() for one in (now - then, then))
        if distance:
            gaps.append(Gap(distance / (tolerance.first_weights * size) if size else np.inf, f"{name} differs"))
    return max(gaps)


def _as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """A mask may hold infinities."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to("cpu", torch.float32).nan_to_num(0, 0, 0)


def gap_in_steps(again: Replay, start: Checkpoint, last: int, newest: Checkpoint, tolerance: Tolerance) -> Gap:
    """Take the steps from that checkpoint up to `last`. `newest` has the record of their means."""
    trainer, recorded, gaps = again.trainer, newest["metrics"]["steps"], [Gap()]
    trainer.restore(start)
    for step, outcome in again.take(range(start["step"] + 1, last + 1)):
        trainer.count_as_taken(outcome)
        exposures = trainer.record()
        assert exposures
        for name, share in (("loss", tolerance.loss), ("gradient_norm", tolerance.gradient_norm)):
            now, then = trainer.state.history[name][-1], recorded[name][step - 1].item()
            floor = _scale(np.array(recorded[name][:step].tolist()[-100:]))
            gaps.append(Gap.of(now, then, share * max(abs(then), floor), f"step {step:,}'s {name.replace('_', ' ')}"))
        on_file = read_losses(again.folder, exposures.start + np.arange(len(exposures.ids)))
        for name, now_by_row, by_row in zip(
            ("loss", "weight"), exposures.rows.recorded(), on_file.recorded(), strict=False
        ):
            allowed = tolerance.loss * np.maximum(np.abs(by_row), _scale(by_row))
            for row in np.flatnonzero(~np.isnan(by_row) & (now_by_row != by_row)):
                what = f"in step {step:,}, the {name} of sample {exposures.ids[row]}"
                gaps.append(Gap.of(now_by_row[row], by_row[row], allowed[row], what))
    return max(gaps)


def _scale(values: Array) -> float:
    """A value that happens to be near 0 is no more exact than its neighbours."""
    known = np.abs(values[~np.isnan(values)])
    return float(known.mean()) if len(known) else 0


def gap_in_validation(again: Replay, kept: Checkpoint, tolerance: Tolerance) -> Gap | None:
    """No step follows the newest checkpoint, so only this can tell of its weights. None if it has no validation."""
    step, trainer = kept["step"], again.trainer
    recorded = kept["metrics"]["validations"].get(step, {}).get("all")
    if not recorded or overrides(trainer.task, "after_validation"):  # That came between the two.
        return None
    trainer.restore(kept)
    now, then = trainer.validate()["all"]["loss"], recorded["loss"]
    return Gap.of(now, then, tolerance.loss * abs(then), f"the validation loss after step {step:,}")


def draws_random_numbers(again: Replay, start: Checkpoint) -> bool:
    """Does the step after that checkpoint depend on the lanes' generators?"""
    trainer, norms = again.trainer, []
    for seed in range(2):
        trainer.restore(start)
        lanes = trainer.state.model.lane_states
        for lane, state in zip(lanes.lanes, lanes.states, strict=True):
            state.update(seeded_state(seed, lane, trainer.context.hardware.device))
        ((_, outcome),) = again.take(range(start["step"] + 1, start["step"] + 2))
        norms.append(outcome.gradient_norm.item())
    return norms[0] != norms[1]


def draw_alike(devices: list[str]) -> bool:
    """From one seed, all x86 CPUs draw the same numbers. Other CPUs don't, and nor does each model of GPU."""
    kinds = {"x86" if "AVX" in device and device.startswith("cpu") else device for device in devices}
    return len(kinds) == 1
