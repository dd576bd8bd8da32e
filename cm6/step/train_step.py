"""A training step is two operations: `backward` makes the gradient, and `update` applies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from cm6.config.settings import PlannedSettings
from cm6.distributed.buffers import Buffers
from cm6.distributed.ddp import DataParallel
from cm6.distributed.fsdp_strategy import FullySharded
from cm6.distributed.strategy import Strategy
from cm6.distributed.world import World
from cm6.feed.prefetch import Batch, Fed
from cm6.hardware.device import Hardware
from cm6.hardware.randomness import seeded_state
from cm6.step.backward import Backward, BackwardResult, LaneRandomness
from cm6.step.forward import TaskRunner, TrainingForward, Traits
from cm6.step.model_state import ModelState
from cm6.step.update import Update
from cm6.torch_private import compile_untimed

Midway = Callable[[BackwardResult], None]


@dataclass(frozen=True)
class Outcome:
    """What one step fed to the task and what came of it. The tensors are still on the device."""

    fed: Fed
    values: Tensor  # `BatchLosses.values` for each row that this process's lanes were given
    gradient_norm: Tensor  # before clipping
    left_unused: bool  # Was there a parameter that no lane used?


def choose_strategy(
    forward: TrainingForward,
    parameters: Sequence[nn.Parameter],
    settings: PlannedSettings,
    hardware: Hardware,
    world: World,
    keep_in_step: Callable[[], None],
) -> Strategy:
    """The way in which the lanes' gradients of these parameters are added up."""
    summed = forward, parameters, forward.total_weight
    if sharding := forward.runner.sharding:
        return FullySharded(*summed, sharding, world.own_lanes(settings.lanes), keep_in_step)
    return DataParallel(*summed, settings, world, hardware.gradient_backend)


class TrainStep:
    def __init__(
        self,
        runner: TaskRunner,
        traits: Traits,
        settings: PlannedSettings,
        hardware: Hardware,
        world: World,
        keep_in_step: Callable[[], None],
    ) -> None:
        """`keep_in_step` runs the task once and keeps nothing, for a sharded lane that has no rows."""
        lanes, device = world.own_lanes(settings.lanes), hardware.device
        if runner.sharding:
            runner.sharding.narrow(world)
        compiler = partial(compile_untimed, cuda_graphs=settings.cuda_graphs) if settings.compile else None
        self.update = Update(runner, settings, hardware.bf16, compiler)
        optimizers = self.update.optimizers

        # Only a full lane is compiled, since each other size would be compiled anew.
        forward = TrainingForward(runner, traits, {settings.micro_batch: compiler(runner)} if compiler else {})
        strategy = choose_strategy(forward, optimizers.parameters, settings, hardware, world, keep_in_step)

        random_states = [seeded_state(settings.seed, lane, device) for lane in lanes]
        randomness = LaneRandomness(lanes, random_states, settings.seed, reseeds=traits.rows_interact)
        buffers = Buffers(runner.task)
        self.backward = Backward(forward, strategy, buffers, randomness, world, settings.cuda_graphs)
        self.state = ModelState(
            runner.task, buffers, optimizers, randomness, runner.sharding, self.update.runs_tasks_code
        )
        self._no_values = torch.empty(traits.columns, 0, dtype=torch.float32, device=device)

    def __call__(self, batch: Batch, midway: Midway | None = None) -> Outcome:
        """`midway` is called between the two operations, when the processes are level."""
        result = self.backward(batch)
        if midway:
            midway(result)
        norm = self.update(batch.step, result.unused)
        values = [lane.values for lane in result.lanes] or [self._no_values]
        return Outcome(batch.fed, torch.cat(values, 1) if values[1:] else values[0], norm, bool(result.unused))
