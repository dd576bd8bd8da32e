"""A training step is two operations: `backward` makes the gradient, and `update` applies it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from cm6.config.settings import PlannedSettings
from cm6.data.plan import Plan
from cm6.distributed.buffers import Buffers
from cm6.distributed.ddp import DataParallel
from cm6.distributed.fsdp_strategy import FullySharded
from cm6.distributed.guard import refusing_collectives
from cm6.distributed.strategy import Strategy
from cm6.distributed.used_only import UsedOnly
from cm6.distributed.world import World
from cm6.feed.prefetch import Batch, Fed
from cm6.hardware.device import Hardware
from cm6.hardware.randomness import Purpose, seeded_state
from cm6.step.backward import Backward, BackwardResult, LaneResult
from cm6.step.forward import FORWARD, TaskRunner, TrainingForward, Traits
from cm6.step.lanes import LaneStates
from cm6.step.model_state import ModelState
from cm6.step.own_step import AnyLoss, BackwardPass, Done, Step
from cm6.step.update import Update
from cm6.task import overrides
from cm6.torch_private import compile_untimed


@dataclass(frozen=True)
class Outcome:
    """What one step fed to the task and what came of it. The tensors are still on the device."""

    fed: Fed
    values: Tensor | None  # `BatchLosses.values` for each row that this process's lanes were given, if `forward` ran
    gradient_norm: Tensor  # before clipping. Of several updates, that of their gradients together
    left_unused: bool  # Was there a parameter that no lane used?
    other_losses: Mapping[str, list[LaneResult]] = field(default_factory=dict)  # by the function's name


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
        plan: Plan,
        hardware: Hardware,
        world: World,
        keep_in_step: Callable[[], None],
    ) -> None:
        """`keep_in_step` runs the task once and keeps nothing, for a sharded lane that has no rows."""
        lanes, device = world.own_lanes(settings.lanes), hardware.device
        self._runner, self._settings, self._world = runner, settings, world
        if runner.sharding:
            runner.sharding.narrow(world)
        compiler = partial(compile_untimed, cuda_graphs=settings.cuda_graphs) if settings.compile else None
        self.update = Update(runner, settings, plan, hardware.bf16, compiler)
        optimizers = self.update.optimizers

        # Only a full lane is compiled, since each other size would be compiled anew.
        compiled = dict.fromkeys(plan.lane_sizes.values(), compiler(runner)) if compiler else {}
        forward_type = AnyLoss if overrides(runner.task, "optimize") else TrainingForward
        self._forward = forward = forward_type(runner, traits, compiled)
        self._choose = partial(
            choose_strategy, forward, settings=settings, hardware=hardware, world=world, keep_in_step=keep_in_step
        )
        if isinstance(forward, AnyLoss):
            group = dist.new_group(backend=hardware.gradient_backend, timeout=world.timeout) if world.size > 1 else None
            self._first_strategy = self._for_any_parameters(group)
        else:
            self._first_strategy = self._choose(optimizers.parameters)
        self._trained = optimizers.parameters

        random_states = [seeded_state(settings.seed, lane, device) for lane in lanes]
        lane_states = LaneStates(lanes, random_states, settings.seed, reseeds=traits.rows_interact)
        buffers = Buffers(runner.task)
        self.backward = Backward(forward, self._first_strategy, buffers, lane_states, world, settings.cuda_graphs)
        self.state = ModelState.of(runner, buffers, optimizers, lane_states, self.update.runs_tasks_code)
        self._no_values = torch.empty(traits.columns, 0, dtype=torch.float32, device=device)
        self.done = Done()  # by the last of the task's own steps
        self.checked: Callable[[BackwardPass], BackwardPass] = lambda backward: backward  # A rehearsal adds checks.

    def _for_any_parameters(self, group: dist.ProcessGroup | None) -> Strategy:
        forward, settings = self._forward, self._settings
        parameters, totals = list(self._runner.task.parameters()), [forward.total_weight, forward.total_loss]
        places = settings.lanes, self._world, group
        return UsedOnly(forward, parameters, totals, *places, lambda: forward.loss_name, settings.cuda_graphs)

    def __call__(self, batch: Batch, midway: Callable[[], None] = lambda: None) -> Outcome:
        """`midway` is called once the gradients are exchanged, when the processes are level."""
        self.update.set_rates(batch.step)
        if isinstance(self._forward, AnyLoss):
            outcome = self._own_step(batch, midway)
        else:
            outcome = self._default_step(batch, midway)
        self.state.lane_states.end_step(batch.step, self._runner.device)
        return outcome

    def _default_step(self, batch: Batch, midway: Callable[[], None]) -> Outcome:
        """What `Task.optimize` does, without the cost of what only other steps need."""
        update = self.update
        if update.optimizers.parameters is not self._trained:
            self._follow_freezing()
        result = self.backward(batch)
        midway()
        # A built-in task runs on blank rows too. With no others, Muon would repeat its last update at full size.
        unused = result.unused if batch.fed_rows or self.state.coasts else self._trained
        if update.runs_tasks_code:
            with update.seeded(Purpose.UPDATE, batch.step):
                norm = update.apply(unused=unused)
                update.end_step(batch.step)
        else:
            norm = update.apply(unused=unused)
        if self._runner.sharding:
            self._runner.zero_grad()  # A checkpoint's copy or a validation can use the room.
        return Outcome(batch.fed, self._values(result), norm, bool(result.unused))

    def _follow_freezing(self) -> None:
        """The strategy depends only on which parameters are trained now, so a resume chooses the same one."""
        self._trained, first = self.update.optimizers.parameters, self._first_strategy
        self._runner.zero_grad()
        if self._runner.sharding:
            self._runner.sharding.forget_order()
            self.backward.strategy = self._choose(self._trained)
        elif list(map(id, self._trained)) == list(map(id, first.parameters)):
            self.backward.strategy = first
        else:
            self.backward.strategy = self._for_any_parameters(first.group)

    def _own_step(self, batch: Batch, midway: Callable[[], None]) -> Outcome:
        assert isinstance(self._forward, AnyLoss)
        runner, update = self._runner, self.update
        before, self.done = self.done, Done()
        step = Step(batch, self._forward, self.checked(self.backward), update, self.done, before)
        with update.seeded(Purpose.UPDATE, batch.step):
            with refusing_collectives(alone=True):
                runner.task.optimize(step)
            midway()
            results, norms = dict(self.done.firsts), self.done.norms
            if not norms:  # as when LBFGS has stepped by itself
                norms = [get_total_norm([one.grad for one in runner.parameters() if one.grad is not None])]
            update.end_step(batch.step)
        runner.zero_grad()  # No checkpoint holds a gradient, so no later step may find one.
        norms = [norm.to(runner.device, torch.float32, non_blocking=True) for norm in norms]
        values = self._values(results.pop(FORWARD)) if FORWARD in results else None
        others = {name: result.lanes for name, result in results.items()}
        return Outcome(batch.fed, values, torch.stack(norms).norm() if norms[1:] else norms[0], False, others)

    def _values(self, result: BackwardResult) -> Tensor:
        values = [lane.values for lane in result.lanes] or [self._no_values]
        return torch.cat(values, 1) if values[1:] else values[0]
