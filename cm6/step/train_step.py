"""The step, and the state that it changes: parameters, buffers, optimizers, schedulers and the lanes' randomness."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cm6.checks.preflight import Traits
from cm6.config.settings import PlannedSettings
from cm6.distributed.ddp import LaneSum
from cm6.distributed.dtensors import own_rows
from cm6.distributed.guard import refusing_collectives
from cm6.distributed.world import World
from cm6.errors import RunFailure
from cm6.feed.batches import moved
from cm6.feed.prefetch import Batch, Fed
from cm6.hardware.device import Hardware
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.model.building import load_tensors
from cm6.step.buffers import Buffers, StepBuffers, can_be_written
from cm6.step.forward import TaskRunner
from cm6.step.losses import BatchLosses
from cm6.step.optimizers import Update
from cm6.store.checkpoint import Checkpoint
from cm6.store.nested import snapshot, with_leaves
from cm6.task import overrides, stored_state, ties
from cm6.torch_private import compile_untimed, hide_from_ddp, scale_each, stop_timing
from cm6.users_code import in_users_code

# From torch 2.13, DDP fills a bucket with one launch instead of one for each gradient.
_BATCHED_COPY: dict[str, Any] = {"batched_grad_copy": True} if torch.__version__ >= "2.13" else {}
_LEAST_APART = 1 << 22  # frozen weights


@dataclass(frozen=True)
class Outcome:
    """What one step fed to the task and what came of it. The tensors are still on the device."""

    fed: Fed
    values: Tensor  # `Scored.values` for each row that this process's lanes were given
    gradient_norm: Tensor  # before clipping
    left_unused: bool  # Was there a parameter that no lane used?


class _Lane(nn.Module):
    """What DDP wraps. It must hear of a lane that has no rows too."""

    def __init__(self, runner: TaskRunner, compiled: Callable[..., Any], micro_batch: int, tally: Tensor) -> None:
        super().__init__()
        # A lane gives it its Σ weight for a gradient, which is then added by the tree with no message of its own.
        self.tally = nn.Parameter(tally, tally.requires_grad)
        self.runner, self._by_rows = runner, {micro_batch: compiled}  # Each other size would be compiled anew.

    def forward(self, batch: Any, rows: int) -> Any:
        return self._by_rows.get(rows, self.runner)(self.runner.task.augment(batch)) if rows else None


class Learner:
    def __init__(self, runner: TaskRunner, traits: Traits, settings: PlannedSettings, hardware: Hardware, world: World):
        self._places, self._rules = world.places(settings.lanes), runner.rules
        self.task, self.device, self.lanes = runner.task, hardware.device, world.own_lanes(settings.lanes)
        self.random_states = [seeded_state(settings.seed, lane, self.device) for lane in self.lanes]
        self.buffers, self.unused = Buffers(self.task), list[nn.Parameter]()  # The second are those of the last step.
        # With no padding, a withheld row changes how much its lane draws. That must not move all later dropout.
        self.reseeds = traits.rows_interact
        self._no_values = torch.empty(traits.columns, 0, dtype=torch.float32, device=self.device)
        self._traits, self._world, self._seed, self._cuda_graphs = traits, world, settings.seed, settings.cuda_graphs

        compiler = partial(compile_untimed, cuda_graphs=settings.cuda_graphs) if settings.compile else None
        self.update = Update(self.task, settings, hardware.bf16, compiler)
        self.has_own_update = self.update.own or overrides(self.task, "after_step")
        tally = torch.zeros((), dtype=torch.float32, device=self.device, requires_grad=traits.weighted)
        self._lane = _Lane(runner, compiler(runner) if compiler else runner, settings.micro_batch, tally)
        self._connect(settings, hardware)

    def _connect(self, settings: PlannedSettings, hardware: Hardware) -> None:
        world = self._world
        self._group = (
            dist.new_group(backend=hardware.gradient_backend, timeout=world.timeout) if world.size > 1 else None
        )
        summed = [*self.update.parameters, *([self._lane.tally] if self._traits.weighted else [])]
        self._lane_sum = LaneSum(summed, settings.lanes, self._group, copy_lanes=settings.cuda_graphs)
        self._last_lane = self._under_ddp(settings.compile) if self._group else self._lane.forward

    def _under_ddp(self, compiled: bool) -> Callable[..., Any]:
        options = dict(_BATCHED_COPY)
        if compiled:
            options["bucket_cap_mb"] = 1024  # All gradients come at once, so smaller buckets would overlap nothing.
        hide_from_ddp(self._lane, [name for name, one in self._lane.named_buffers() if not can_be_written(one)])
        ddp = DistributedDataParallel(self._lane, process_group=self._group, gradient_as_bucket_view=True, **options)
        ddp.broadcast_buffers = False
        stop_timing(ddp)
        ddp.register_comm_hook(self._lane_sum, LaneSum.reduce)
        return ddp

    def step(self, batch: Batch, lr_scale: float, midway: Callable[[], None] = lambda: None) -> Outcome:
        """Nothing here reads a value back, so the host never waits for the device.

        `midway` is called once the gradient is exchanged.
        """
        marks = None if batch.marks is None else batch.marks.to(self.device, non_blocking=True)
        buffers = StepBuffers(self.buffers, batch.lanes_with_rows, self.lanes, self._places, self._group)
        # Handing a backward pass over to a GPU's thread takes time.
        with refusing_collectives(but=self._group), torch.autograd.set_multithreading_enabled(False):
            values, used = self._run_lanes(batch, marks, buffers)
        if (total := self.total_weight) is not None:
            self._divide_by_weights(total, batch.fed_rows)
        unused = self.unused = self._agree(buffers, used)
        midway()
        norm = self._update(batch.step, lr_scale, unused)
        return Outcome(batch.fed, torch.cat(values, 1) if values[1:] else values[0], norm, bool(unused))

    @property
    def total_weight(self) -> Tensor | None:
        """The step's Σ weight, if the task has weights."""
        return self._lane.tally.grad

    def _run_lanes(self, batch: Batch, marks: Tensor | None, buffers: StepBuffers) -> tuple[list[Tensor], list[bool]]:
        """Return each lane's values, and which parameters this process's lanes have used."""
        values, used = [], [False] * len(self.update.parameters)
        for index, (lane, rows) in enumerate(zip(self.lanes, batch.rows, strict=True)):
            self._begin_lane(lane, rows)
            given = moved(batch.inputs[index], self.device)
            with drawing_from(self.random_states[index], self.device):
                if scored := self._forward(lane, given, rows):
                    self._backward(scored, None if marks is None else marks[index], batch.step_rows)
            if self.reseeds:
                self.random_states[index] = seeded_state(self._seed, (Purpose.STEP, batch.step, lane), self.device)
            values.append(scored.values() if scored else self._no_values)
            used_here = self._end_lane(lane)
            if lane in batch.lanes_with_rows or not batch.lanes_with_rows:  # What padding alone has used is unused.
                used = [before or now for before, now in zip(used, used_here, strict=False)]
            buffers.end_lane(lane)
        return values, used

    def _begin_lane(self, lane: int, rows: int) -> None:
        if lane == self.lanes[0]:
            self._lane_sum.begin()

    def _end_lane(self, lane: int) -> list[bool]:
        return self._lane_sum.end_lane(lane)

    def _forward(self, lane: int, given: Any, rows: int) -> BatchLosses | None:
        if self._cuda_graphs:  # Only then, because it imports all of Inductor.
            torch.compiler.cudagraph_mark_step_begin()
        with in_users_code():
            answer = (self._last_lane if lane == self.lanes[-1] else self._lane.forward)(given, rows)
        if not rows:
            return None
        scored, traits = BatchLosses(answer, rows, self._traits.weighted), self._traits
        if scored.measures != traits.measures:
            raise RunFailure(f"The task gave {scored.measures} after {traits.measures}. Give the same at every step.")
        if scored.row_weights is not None and not traits.weighted:
            raise RunFailure("The task gave weights, after none for its first rows. Give them always, if only ones.")
        return scored

    def _backward(self, scored: BatchLosses, marks: Tensor | None, step_rows: int) -> None:
        if (weights := scored.row_weights) is not None:
            torch.autograd.backward(self._lane.tally, (weights if marks is None else weights * marks).sum())
        scored.backward(step_rows, marks)

    def _divide_by_weights(self, total: Tensor, fed_rows: int) -> None:
        """By the mean weight of a fed row. The lanes have already divided by the step's rows."""
        gradients = [own_rows(weight.grad) for weight in self.update.parameters if weight.grad is not None]
        scale_each(gradients, torch.where(total > 0, fed_rows / total.double(), 0).float())

    def _agree(self, buffers: StepBuffers, used: list[bool]) -> list[nn.Parameter]:
        """Give every process the step's buffers, and return the parameters that no lane has used."""
        flags = self._world.begin_maximum([*used, *buffers.rebound])
        if all(used) and not buffers.rebound:  # No other process could add anything, so there is no need to wait.
            return []
        finish_buffers, agreed = buffers.begin_sharing(), flags()
        finish_buffers(agreed[len(used) :])
        return [weight for weight, flag in zip(self.update.parameters, agreed, strict=False) if not flag]

    def _update(self, step: int, lr_scale: float, unused: list[nn.Parameter], norm: Tensor | None = None) -> Tensor:
        if not self.has_own_update:
            return self.update(lr_scale, unused, norm)
        state = seeded_state(self._seed, (Purpose.UPDATE, step), self.device)
        with drawing_from(state, self.device), in_users_code():
            group, rules = (None, self._rules()) if self.update.own else (self._group, nullcontext())
            with refusing_collectives(but=group), rules:
                norm = self.update(lr_scale, unused, norm)
            with refusing_collectives(), torch.no_grad(), self._rules():
                self.task.after_step(step)
        self.update.require_rates(lr_scale)
        return norm

    def state(self) -> dict[str, Any]:
        """All that is the same on every process, under a checkpoint's keys."""
        return {"model": stored_state(self.task), "buffers": self.buffers.beyond_state_dict(), **self.update.state()}

    def comparable_state(self) -> dict[str, Any]:
        """That, in a form that is the same on any number of processes. Every process calls it."""
        return self.state()

    def snapshot(self) -> dict[str, Any]:
        """A copy of the state in which tied weights are one, with a list of what is to lie `apart`."""
        firsts = {name: first for name, first in ties(self.task).items() if name not in self.task.reloaded}
        tied = {f"model.{name}": f"model.{first}" for name, first in firsts.items()}
        state = with_leaves(self.state(), lambda name, leaf: None if name in tied else self._copied(leaf))
        state["model"] |= {name: state["model"][first] for name, first in firsts.items()}
        apart = {name: (kind, tied.get(name, name)) for name, kind in self._files().items()}
        return state | ({"apart": apart} if apart else {})

    def _copied(self, leaf: Any) -> Any:
        return snapshot(leaf)

    def _files(self) -> dict[str, str]:
        """Large weights that can't change are stored once for all checkpoints."""
        weights = dict(self.task.named_parameters(remove_duplicate=False))
        frozen = [name for name in stored_state(self.task) if name in weights and not weights[name].requires_grad]
        if self.has_own_update or sum(weights[name].numel() for name in frozen) < _LEAST_APART:
            return {}
        return {f"model.{name}": "frozen" for name in frozen}

    def restore(self, checkpoint: Checkpoint) -> None:
        load_tensors(self.task, checkpoint["model"])
        self.buffers.restore(checkpoint["model"] | (checkpoint["buffers"] or {}))
        self.update.restore(checkpoint["optimizer"], checkpoint["schedulers"])
        for state, lane in zip(self.random_states, self.lanes, strict=True):
            # A run that moves from the CPU to a GPU has no CUDA state to bring, and keeps the seeded one.
            state.update({name: saved for name, saved in checkpoint["rank_rng"][lane].items() if saved is not None})
