"""The model, its optimizers and the lanes' random states: everything that a step changes on the device."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cm6.config.settings import TrainSettings
from cm6.feed.prefetch import Batch, host_tensor
from cm6.model.loops import short_trajectory, with_elapsed
from cm6.model.scorer import Scorer
from cm6.rows import Array
from cm6.step.device import Hardware
from cm6.step.lane_sum import LaneSum
from cm6.step.optimizer import build_optimizers
from cm6.step.randomness import RandomState, drawing_from, seeded_state
from cm6.step.team import Team


@dataclass(frozen=True)
class Outcome:
    """What one step fed to the model and what came of it, by lane and row. The tensors are still on the device."""

    ids: Array
    ties: Array
    loss: Tensor  # the mean over a row's targets
    correct: Tensor
    gradient_norm: Tensor  # before clipping


class Learner:
    def __init__(self, scorer: Scorer, settings: TrainSettings, hardware: Hardware, team: Team) -> None:
        self.settings, self.device = settings, hardware.device
        self.lanes = team.own_lanes(settings.lanes)
        self.scorer = scorer.to(self.device)
        self.model = model = scorer.model
        self._loops = model.trunk.modulation.loops if model.trunk.modulation else None
        self.optimizers = build_optimizers(model, settings)
        self.random_states = [seeded_state(settings.seed, lane, self.device) for lane in self.lanes]

        trained: Any = self.scorer
        if settings.compile:
            torch._dynamo.config.optimize_ddp = False  # One graph, instead of one for each of DDP's buckets.
            torch._dynamo.config.recompile_limit = max(8, self._loops or 0)  # Each length of trajectory is a graph.
            trained = torch.compile(self.scorer, fullgraph=True, dynamic=False)
        group = dist.new_group(backend=hardware.gradient_backend, timeout=team.timeout)
        # Gradients stay outside the buckets. DDP rearranges those after a launch's first step, and the order of a
        # CUDA reduction depends on the alignment of its input, so their norm would depend on when the run resumed.
        self._ddp = DistributedDataParallel(trained, process_group=group, gradient_as_bucket_view=False)
        self._ddp.broadcast_buffers = False  # They are constant tables.
        self._ddp._set_ddp_runtime_logging_sample_rate(2**31 - 1)  # Its timings wait for the GPU every 100 steps.
        self._parameters = list(model.parameters())
        self._lane_sum = LaneSum(self._parameters, group)
        self._ddp.register_comm_hook(self._lane_sum, LaneSum.reduce)

    def step(self, batch: Batch, lr_scale: float) -> Outcome:
        """Nothing here reads a value back, so the host never waits for the device."""
        loss, correct = self._add_gradients(batch)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self.settings.clip_norm or math.inf)
        for name, optimizer in self.optimizers.items():
            for group in optimizer.param_groups:
                group["lr"] = lr_scale * (self.settings.muon_lr if name == "muon" else self.settings.lr)
            optimizer.step()
        return Outcome(batch.ids, batch.ties, loss, correct, norm)

    def _add_gradients(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, y, weight = (tensor.to(self.device, non_blocking=True) for tensor in (batch.x, batch.y, batch.weight))
        losses, corrects = [], []
        self._lane_sum.begin()
        for lane, random_state in enumerate(self.random_states):
            last = lane == len(self.lanes) - 1
            with drawing_from(random_state, self.device), nullcontext() if last else self._ddp.no_sync():
                # Copies, because a lane's slice is aligned differently for each number of lanes in a process.
                loss_BY, correct_B, objective_BY = self._ddp(x[lane].clone(), y[lane].clone(), self._draw_short())
                (objective_BY * weight[lane, :, None]).sum().backward()
            if not last:
                self._lane_sum.keep_lane()
            losses.append(loss_BY.detach().mean(1))
            corrects.append(correct_B)
        return torch.stack(losses), torch.stack(corrects)

    def _draw_short(self) -> Tensor | None:
        if self._loops is None:
            return None
        trajectory = np.array(with_elapsed(short_trajectory(self._loops)))
        return host_tensor(trajectory, torch.int64, self.device).to(self.device, non_blocking=True)

    def restore(self, model: dict[str, Tensor], optimizers: dict[str, Any], rank_rng: list[RandomState]) -> None:
        self.model.load_state_dict(model)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizers[name])
        for state, lane in zip(self.random_states, self.lanes, strict=True):
            # A run that moves from the CPU to a GPU has no CUDA state to bring, and keeps the seeded one.
            state.update({name: saved for name, saved in rank_rng[lane].items() if saved is not None})
