"""The model, its optimizers and the lanes' random states: everything that a step changes on the device."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cm6.chess.rows import Array
from cm6.config.settings import TrainSettings
from cm6.nn.loops import short_trajectory, with_elapsed
from cm6.nn.scorer import Scorer
from cm6.torch_private import compile_untimed, stop_timing
from cm6.train.device import Hardware
from cm6.train.lane_sum import LaneSum
from cm6.train.optimizer import build_optimizers, update
from cm6.train.prefetch import Batch, host_tensor
from cm6.train.randomness import RandomState, drawing_from, seeded_state
from cm6.train.team import Team

# From torch 2.13, DDP fills a bucket with one launch instead of one for each gradient.
_BATCHED_COPY: dict[str, Any] = {"batched_grad_copy": True} if torch.__version__ >= "2.13" else {}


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
        self.optimizers = build_optimizers(model, settings, hardware.bf16)
        self.random_states = [seeded_state(settings.seed, lane, self.device) for lane in self.lanes]

        trained, options = self.scorer, dict(_BATCHED_COPY)
        if settings.compile:
            trained = compile_untimed(self.scorer, settings.cuda_graphs, shapes=self._loops or 1)
            options["bucket_cap_mb"] = 1024  # All gradients come at once, so smaller buckets would overlap nothing.
        group = dist.new_group(backend=hardware.gradient_backend, timeout=team.timeout)
        self._ddp = DistributedDataParallel(trained, process_group=group, gradient_as_bucket_view=True, **options)
        self._ddp.broadcast_buffers = False  # They are constant tables.
        stop_timing(self._ddp)
        self._parameters = list(model.parameters())
        self._lane_sum = LaneSum(self._parameters, group)
        self._ddp.register_comm_hook(self._lane_sum, LaneSum.reduce)

    def step(self, batch: Batch, lr_scale: float, midway: Callable[[], None] = lambda: None) -> Outcome:
        """Nothing here reads a value back, so the host never waits for the device.

        `midway` is called between the gradient and the update.
        """
        loss, correct = self._add_gradients(batch)
        midway()
        norm = update(self._parameters, self.optimizers, self.settings, lr_scale)
        return Outcome(batch.ids, batch.ties, loss, correct, norm)

    def _add_gradients(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, y, weight = (tensor.to(self.device, non_blocking=True) for tensor in (batch.x, batch.y, batch.weight))
        losses, corrects = [], []
        self._lane_sum.begin()
        for lane, random_state in enumerate(self.random_states):
            torch.compiler.cudagraph_mark_step_begin()
            last = lane == len(self.lanes) - 1
            with drawing_from(random_state, self.device), nullcontext() if last else self._ddp.no_sync():
                # Copies, because a lane's slice is aligned differently for each number of lanes in a process.
                loss_BY, correct_B, objective_BY = self._ddp(x[lane].clone(), y[lane].clone(), self._draw_short())
                with torch.autograd.set_multithreading_enabled(False):  # Handing over to a GPU's thread takes time.
                    (objective_BY * weight[lane, :, None]).sum().backward()
            if not last:
                self._lane_sum.keep_lane(copy=self.settings.cuda_graphs)
            losses.append(loss_BY.detach().mean(1))
            corrects.append(correct_B.clone())  # A CUDA graph would overwrite it.
        self._lane_sum.finish()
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
