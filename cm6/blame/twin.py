"""The step's twin: the same task in fp32 and on plain kernels, so that its gradient can be differentiated again."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from cm6.blame.targets import Target
from cm6.blame.timeline import Moment
from cm6.blame.updates import Adjoints, Updates, inner
from cm6.data.gather import first_fed, gather
from cm6.errors import UserError
from cm6.feed.batches import moved
from cm6.feed.prefetch import Batch
from cm6.hardware.flags import kept_flags
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.model.building import load_tensors
from cm6.run.trainer import Trainer
from cm6.step.forward import TaskRunner, TrainingForward
from cm6.task import overrides
from cm6.torch_private import compile_untimed
from cm6.types import Array


class _StandIns(TorchFunctionMode):
    """BatchNorm whose statistics have a derivative, and dropout that draws as compiled code does."""

    def __init__(self, statistics: dict[Tensor, Tensor], draw: Callable[[Tensor, float], Tensor] | None) -> None:
        super().__init__()
        self.statistics, self._draw = dict(statistics), draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and args[1] in self.statistics:
            func = self._batch_norm
        elif func is functional.dropout and self._draw and kwargs["training"] and kwargs["p"]:
            return args[0] * self._draw(args[0].new_ones(args[0].numel()), kwargs["p"]).view(args[0].shape)
        return func(*args, **kwargs or {})

    def _batch_norm(self, x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, **more: Any) -> Tensor:
        now, others = self.statistics, [0, *range(2, x.ndim)]
        if more["training"]:
            for buffer, value in ((mean, x.mean(others)), (variance, x.var(others))):
                now[buffer] = now[buffer].lerp(value, more["momentum"])
            return functional.batch_norm(x, None, None, weight, bias, **more)
        normal = (x.movedim(1, -1) - now[mean]) * (now[variance] + more["eps"]).rsqrt()
        return (normal * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1)


@dataclass
class _Pass:
    leaves: list[Tensor]  # the parameters, and then the statistics as they were
    stand_ins: _StandIns


class Twin:
    """Its adjoints are by parameter, and then by statistic of a normalization layer."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._model, context = trainer, trainer.state.model, trainer.context
        self._device = context.hardware.device
        if overrides(self._model.task, "after_step"):
            raise UserError("blame can't differentiate the task's after_step. Train a task without after_step.")
        self._updates = Updates(self._model.optimizers, context.settings)
        self._draw = compile_untimed(lambda ones, p: functional.dropout(ones, p)) if context.settings.compile else None

    @contextmanager
    def _in_fp32(self) -> Iterator[TaskRunner]:
        task = self._model.task
        frozen = [(weight, weight.data) for weight in task.parameters() if not weight.requires_grad]
        yield TaskRunner(task, self._device, bf16=False)
        for weight, data in frozen:
            weight.data = data
        task.set_precision(self._trainer.context.hardware.bf16)

    @contextmanager
    def _pass(self, random_state: dict[str, Any]) -> Iterator[_Pass]:
        """It leaves no mark."""
        model = self._model
        buffers = [tensor for kind in model.buffers.statistics for tensor in kind.tensors()]
        stand_ins = _StandIns({one: one.detach().clone().requires_grad_() for one in buffers}, self._draw)
        with model.buffers.kept(), drawing_from(dict(random_state), self._device), ExitStack() as stack:
            if buffers or self._draw:
                stack.enter_context(stand_ins)
            yield _Pass([*model.optimizers.parameters, *stand_ins.statistics.values()], stand_ins)

    def rehearse(self) -> None:
        """Refuse what has no second derivative, before any long work."""
        context = self._trainer.context
        entries = first_fed(context.curriculum, min(2, context.settings.micro_batch))
        with self._in_fp32() as runner, _plain_kernels(), self._pass(self._model.randomness.states[0]) as one:
            batch = context.loader.batch(gather(context.curriculum, entries).rows)
            try:
                first = _gradients(
                    [TrainingForward(runner)(batch, len(entries)).objective.sum()],
                    one.leaves,
                    [None],
                    create_graph=True,
                )
                _gradients(first, one.leaves, first)
            except (RuntimeError, NotImplementedError) as error:
                raise UserError(f"blame can't differentiate the task's gradient: {error!s:.300}") from error

    def measure(self, target: Target, with_adjoints: bool = False) -> tuple[Array, list[Adjoints]]:
        """The targets' losses at the present weights. Rows that have no weight give NaN."""
        seed, device = self._trainer.context.settings.seed, self._device
        sums, weights, found, done = [], [], list[Tensor](), 0
        with self._in_fp32() as runner, runner.evaluating(), torch.set_grad_enabled(with_adjoints), _plain_kernels():
            for score in target.batches():
                with self._pass(seeded_state(seed, (Purpose.VALIDATION, done), device)) as one:
                    sum_B, weight_B = score(runner)
                    if with_adjoints:
                        found = found or [leaf.new_zeros(target.count, *leaf.shape) for leaf in one.leaves]
                        for row, loss in enumerate(sum_B if target.count > 1 else [sum_B.sum()], done % target.count):
                            parts = _gradients([loss], one.leaves, [None], retain_graph=target.count > 1)
                            _add([total[row] for total in found], parts)
                sums.append(sum_B.detach().double().cpu())
                weights.append(weight_B.double().cpu())
                done += len(sum_B)
        total, weight = (torch.cat(some).view(target.count, -1).sum(1) for some in (sums, weights))
        means = [(one.movedim(0, -1) / weight.to(one)).movedim(-1, 0) for one in found]
        return (total / weight).numpy(), [{"weight": one} for one in means]

    def undo(self, moment: Moment, batch: Batch, adjoints: list[Adjoints]) -> Array:
        """Take the adjoints to before the step. Return the derivatives by p, for each target, lane and place."""
        model, total, count = self._model, moment["total_weight"], len(adjoints[0]["weight"])
        load_tensors(model.task, moment["model"])
        model.buffers.restore(moment["model"] | (moment["buffers"] or {}))
        gradients = {number: one.to(self._device) for number, one in moment["gradients"].items()}
        directions = self._updates.undo(moment["optimizer"], gradients, adjoints)
        by_p, along = np.zeros((count, *batch.fed.ids.shape)), inner(directions, gradients)
        if not batch.lanes_with_rows:
            return by_p
        if total:  # as the step divides by a row's mean Σ weight
            for direction in directions.values():
                direction *= batch.fed_rows / total
        statistics = adjoints[len(model.optimizers.parameters) :]
        of_lanes = [one["weight"] / len(batch.lanes_with_rows) for one in statistics]
        for one in statistics:
            one["weight"].zero_()
        with self._in_fp32() as runner, _plain_kernels():
            for lane in batch.lanes_with_rows:
                with self._pass(moment["rank_rng"][lane]) as one_pass:
                    found, weights = self._lane(runner, one_pass, batch, lane, directions, of_lanes, adjoints)
                if total and directions:  # p also counts in Σp and in Σ p·weight.
                    found += along[:, None] * (1 / batch.fed_rows - weights / total)
                by_p[:, lane, batch.fed.given[lane]] = found.cpu().numpy()
        return by_p

    def _lane(
        self,
        runner: TaskRunner,
        one: _Pass,
        batch: Batch,
        lane: int,
        directions: dict[int, Tensor],
        of_statistics: list[Tensor],
        adjoints: list[Adjoints],
    ) -> tuple[Tensor, Any]:
        """Add what its gradient and statistics owe to the state. Return what they owe to p, and the Σ weights."""
        device, rows = runner.device, batch.rows[lane]
        scored = TrainingForward(runner, self._trainer.context.traits)(moved(batch.inputs[lane], device), rows)
        p = (torch.ones(rows) if batch.marks is None else batch.marks[lane].clone()).to(device).requires_grad_()
        shares, trained = scored.shares(batch.step_rows, p), [one.leaves[number] for number in directions]
        gradients = _gradients([scored.objective], trained, [shares], create_graph=True)
        outputs = [*gradients, *one.stand_ins.statistics.values()]
        found = torch.zeros(len(adjoints[0]["weight"]), rows, dtype=torch.float64, device=device)
        for target, by_p in enumerate(found):
            given = [adjoint[target] for adjoint in (*directions.values(), *of_statistics)]
            totals = [*(adjoint["weight"][target] for adjoint in adjoints), by_p]
            _add(totals, _gradients(outputs, [*one.leaves, p], given, retain_graph=target + 1 < len(found)))
        return found, scored.row_weights


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Fused attention and cuDNN's RNNs have no second derivative."""
    with sdpa_kernel(SDPBackend.MATH), kept_flags(["torch.backends.cudnn.enabled"]):
        torch.backends.cudnn.enabled = False  # cudnn.flags would reset the precisions, or fail on reading them.
        yield


def _gradients(outputs: Sequence[Any], leaves: list[Tensor], given: Sequence[Any], **graph: bool) -> Sequence[Any]:
    """None for a leaf that no output depends on. An output may be None too."""
    live = [pair for pair in zip(outputs, given, strict=True) if pair[0] is not None and pair[0].requires_grad]
    if not (live and leaves):
        return [None] * len(leaves)
    tensors, weights = zip(*live, strict=True)
    return torch.autograd.grad(tensors, leaves, weights, allow_unused=True, **graph)


@torch.no_grad()
def _add(totals: Sequence[Tensor], parts: Sequence[Tensor | None]) -> None:
    for total, part in zip(totals, parts, strict=True):
        if part is not None:
            total += part


def size_of(adjoints: list[Adjoints]) -> float:
    """The norm of those of the weights."""
    norm = float(torch.nn.utils.get_total_norm([one["weight"] for one in adjoints]))
    return math.inf if math.isnan(norm) else norm
