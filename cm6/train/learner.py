"""The task, its optimizers and the lanes' random states: everything that a step changes on the device."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cm6.config.settings import TrainSettings
from cm6.errors import RunFailure
from cm6.torch_private import compile_untimed, stop_timing
from cm6.train.device import Hardware
from cm6.train.lane_sum import LaneSum
from cm6.train.optimizer import Update
from cm6.train.prefetch import Batch
from cm6.train.randomness import Purpose, RandomState, drawing_from, seeded_state
from cm6.train.scorer import Scored, Scorer
from cm6.train.tasks import in_users_code, load_tensors
from cm6.train.team import Team
from cm6.types import Array

# From torch 2.13, DDP fills a bucket with one launch instead of one for each gradient.
_BATCHED_COPY: dict[str, Any] = {"batched_grad_copy": True} if torch.__version__ >= "2.13" else {}


@dataclass(frozen=True)
class Outcome:
    """What one step fed to the task and what came of it. The tensors are still on the device."""

    ids: Array  # by lane and row
    ties: Array
    digests: list[str]  # by lane
    values: Tensor  # by lane, measure and row
    gradient_norm: Tensor  # before clipping


class Learner:
    def __init__(
        self, scorer: Scorer, measures: tuple[str, ...], settings: TrainSettings, hardware: Hardware, team: Team
    ) -> None:
        self.task, self.device, self.lanes = scorer.task, hardware.device, team.own_lanes(settings.lanes)
        self.random_states = [seeded_state(settings.seed, lane, self.device) for lane in self.lanes]
        self._measures, self._seed, self._cuda_graphs = measures, settings.seed, settings.cuda_graphs

        compiler = partial(compile_untimed, cuda_graphs=settings.cuda_graphs) if settings.compile else None
        self.update = Update(self.task, settings, hardware.bf16, compiler)
        options = dict(_BATCHED_COPY)
        if compiler:
            options["bucket_cap_mb"] = 1024  # All gradients come at once, so smaller buckets would overlap nothing.
        group = dist.new_group(backend=hardware.gradient_backend, timeout=team.timeout)
        trained = compiler(scorer) if compiler else scorer
        self._ddp = DistributedDataParallel(trained, process_group=group, gradient_as_bucket_view=True, **options)
        self._ddp.broadcast_buffers = False  # A task that changes one is refused.
        stop_timing(self._ddp)
        self._lane_sum = LaneSum(self.update.parameters, group, copy_lanes=settings.cuda_graphs)
        self._ddp.register_comm_hook(self._lane_sum, LaneSum.reduce)

    def step(self, batch: Batch, lr_scale: float, midway: Callable[[], None] = lambda: None) -> Outcome:
        """Nothing here reads a value back, so the host never waits for the device.

        `midway` is called between the gradient and the update.
        """
        values = self._add_gradients(batch)
        midway()
        key = Purpose.UPDATE, batch.step
        with (
            drawing_from(seeded_state(self._seed, key, self.device), self.device) if self.update.own else nullcontext()
        ):
            norm = self.update(lr_scale)
        return Outcome(batch.ids, batch.ties, batch.digests, values, norm)

    def _add_gradients(self, batch: Batch) -> Tensor:
        tensors = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.tensors.items()}
        real, values = batch.real.to(self.device, non_blocking=True), []
        self._lane_sum.begin()
        for lane, random_state in enumerate(self.random_states):
            last = lane == len(self.lanes) - 1
            # Copies, because a lane's slice is aligned differently for each number of lanes in a process.
            rows = {name: tensor[lane].clone() for name, tensor in tensors.items()}
            with drawing_from(random_state, self.device), nullcontext() if last else self._ddp.no_sync():
                values.append(self._run_lane(rows, real[lane], batch.step_rows))
            if not last:
                self._lane_sum.keep_lane()
        self._lane_sum.finish()
        return torch.stack(values)

    def _run_lane(self, rows: dict[str, Tensor], real_B: Tensor, step_rows: int) -> Tensor:
        if self._cuda_graphs:  # Only then, because it imports all of Inductor.
            torch.compiler.cudagraph_mark_step_begin()
        with in_users_code():
            scored = Scored(self._ddp(self.task.augment(rows)), len(real_B))
        if scored.measures != self._measures:
            raise RunFailure(f"The task gave {scored.measures} after {self._measures}. Give the same at every step.")
        objective, weight = scored.objective(real_B, step_rows)
        with torch.autograd.set_multithreading_enabled(False):  # Handing over to a GPU's thread takes time.
            if objective.requires_grad:
                objective.backward(weight)
            self._lane_sum.fill_unused()
        return scored.values()

    def restore(self, model: dict[str, Tensor], optimizers: dict[str, Any], rank_rng: list[RandomState]) -> None:
        load_tensors(self.task, model)
        self.update.restore(optimizers)
        for state, lane in zip(self.random_states, self.lanes, strict=True):
            # A run that moves from the CPU to a GPU has no CUDA state to bring, and keeps the seeded one.
            state.update({name: saved for name, saved in rank_rng[lane].items() if saved is not None})
