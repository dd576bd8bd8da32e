"""A task: the one module through which the engine knows a model, and its losses. docs/python.md is its manual."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cm6.config.settings import PlannedSettings
from cm6.errors import UserError
from cm6.users_code import count_as_users

if TYPE_CHECKING:
    from cm6.step.optim.schedulers import EveryPass
    from cm6.step.own_step import Step

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
Scheduler: TypeAlias = "LRScheduler | EveryPass"
Schedulers: TypeAlias = "Scheduler | Sequence[Scheduler] | Mapping[str, Scheduler]"

# They run on every process alike, and may change the task's state.
HOOKS = "optimize", "after_step", "after_validation"

# Where the task's logits have had their classes, for a batch whose length happens to be the number of those.
CLASS_DIMS: set[tuple[int, int, int]] = set()

# What a task is being built for. One that is sharded needn't copy its weights, and a sketch has no values in them.
Building = Literal["whole", "sharded", "sketch"]
BUILDING = ContextVar[Building]("building", default="whole")


@dataclass(frozen=True)
class Losses:
    """What `forward` returns when one tensor is not enough. Every tensor has the batch's rows first."""

    loss: Tensor  # for each row, or each row and target. Or one number, their mean
    weights: Tensor | float | None = (
        None  # shaped like `loss`. A step's loss is Σ weight·loss ÷ Σ weight, over its lanes
    )
    objective: Tensor | None = None  # what to minimize instead of `loss`, which is still the one reported
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # reported beside the loss. NaN where there is none
    outputs: Mapping[str, Tensor] = field(default_factory=dict)  # of a validation, for `Task.score`


class Task(nn.Module):
    """A module that turns a batch into losses. It is built as `TheTask(data, **model.options)`."""

    rows_interact: bool | None = None  # Do the samples of a batch affect each other? If None, cm6 finds out.
    carried: tuple[str, ...] = ()  # attributes that each lane keeps from one batch to its next, as an LSTM's state
    has_a_past: bool = False  # Has it loaded pretrained weights? Then their hash is part of the run's identity.
    looked_up: Mapping[str, str] = {}  # further options, with which the trained task is built without loading anything
    reloaded: frozenset[str] = frozenset()  # frozen weights that it loads at each launch. Only their hash is stored.
    widens: bool = False  # Are its bf16 weights to become fp32, block by block, as they are sharded?

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        count_as_users(cls)

    def __init__(self, data: object = None) -> None:
        super().__init__()

    def forward(self, batch: Any) -> Tensor | Losses:
        """A loss for each row, or for each row and target, or their mean. The batch's tensors are on the device."""
        raise UserError(
            f"{type(self).__name__} has no forward(self, batch). Give it one that returns each sample's loss."
        )

    def set_precision(self, bf16: bool) -> None:
        """Learn, before the first batch, whether `forward` will run under autocast."""

    def augment(self, batch: Any) -> Any:
        """Change a batch before `forward`, in training only. Unlike `forward`, this is never compiled."""
        return batch

    def optimize(self, step: "Step") -> None:
        """Take one step. A GAN, for one, calls the two operations once for each of its players."""
        step.backward()
        step.update()

    def after_step(self, step: int) -> None:
        """Change frozen parameters and buffers after the update, as an EMA does. Steps count from 1."""

    def score(self, outputs: dict[str, Tensor]) -> Mapping[str, Any]:
        """Metrics of the whole validation set, by name, from the `outputs` of all its batches."""
        return {}

    def after_validation(self, step: int, scores: dict[str, float]) -> None:
        """Set rates, or freeze and unfreeze parameters, by scores such as `validation/loss`."""

    def report(self, step: int, scores: dict[str, float]) -> Mapping[str, Any] | None:
        """For trackers and samples. The leader calls it with TensorBoard's scalars, in eval mode.

        It may return numbers, text and images for TensorBoard, by tag.
        """
        return None

    def show(self, sample: Any) -> Any:
        """How blame's page shows a sample: as text, an image, or a list of those. By default, as it is stored."""
        return sample

    def matrices(self) -> list[nn.Parameter]:
        """The weights that Muon is for: by default, those of the linear layers between the first layer and the last."""
        layers = [module for module in self.modules() if any(w.ndim > 1 for w in module.parameters(recurse=False))]
        hidden = [layer for layer in layers[1:-1] if isinstance(layer, nn.Linear)]
        others = {weight for layer in layers if layer not in hidden for weight in layer.parameters(recurse=False)}
        owned = (weight for layer in hidden for weight in layer.parameters(recurse=False))
        return [weight for weight in owned if weight.ndim == 2 and weight not in others]

    def decayed(self) -> list[nn.Parameter]:
        """The weights that `train.weight_decay` is for, beside Muon's: by default, all but vectors and embeddings."""
        tables = {module.weight for module in self.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
        return [weight for weight in self.parameters() if weight.ndim > 1 and weight not in tables]

    def sharded_blocks(self) -> list[nn.Module]:
        """The parts that `train.shard` gathers one at a time: by default, the repeated ones of the outermost lists."""
        uses = Counter(weight for _, weight in self.named_parameters(remove_duplicate=False))
        return [block for block in _repeated(self) if all(uses[weight] == 1 for weight in block.parameters())]

    def optimizers(self, settings: PlannedSettings) -> "Optimizers | tuple[Optimizers, Schedulers] | None":
        """Optimizers in place of `train.optimizer`. Without schedulers, each group's rate is taken for its peak."""
        return None


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    parts = [part for part in module.children() if list(part.parameters())]
    kinds = Counter(map(type, parts) if isinstance(module, nn.ModuleList | nn.Sequential) else ())
    for part in parts:
        yield from [part] if kinds[type(part)] > 1 and not isinstance(part, nn.ModuleList) else _repeated(part)


def ties(task: Task) -> dict[str, str]:
    """The first name of each parameter that has several, by its later ones."""
    firsts = {weight: name for name, weight in task.named_parameters()}
    return {name: firsts[one] for name, one in task.named_parameters(remove_duplicate=False) if firsts[one] != name}


def stored_state(task: Task) -> dict[str, Tensor]:
    """Without what the task makes again at each launch: `reloaded` weights, and sparse buffers, which can't change."""
    return {name: one for name, one in task.state_dict().items() if name not in task.reloaded and is_dense(one)}


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_dim: int | None = None,
    metrics: Mapping[str, Tensor] = {},
) -> Losses:
    """The Losses whose mean is `torch.nn.functional.cross_entropy` of a whole step.

    The classes may come second, as in torch, or last, as in transformers. `labels` are classes or probabilities.

    >>> losses = cross_entropy(torch.zeros(2, 3, 4), torch.tensor([[1, 1, -100], [0, -100, -100]]))
    >>> losses.weights.tolist()
    [[1.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """
    dim = _class_dim(logits, labels) if class_dim is None else class_dim
    logits, soft = logits.movedim(dim, -1), labels.is_floating_point()
    # Flat, because the kernel for more than two dimensions has no deterministic form on CUDA.
    flat_labels = labels.movedim(dim, -1).flatten(0, -2) if soft else labels.flatten().long()
    terms = functional.cross_entropy(
        logits.flatten(0, -2),
        flat_labels,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(logits.shape[:-1])
    if soft:  # torch then divides by the number of targets, whatever the classes weigh.
        return Losses(terms, metrics=metrics)
    counted = flat_labels.view(terms.shape) != ignore_index
    if weight is None:
        return Losses(terms, counted.float(), metrics=metrics)
    if label_smoothing and not torch.compiler.is_compiling():
        _require_no_zero(weight)
    weights = weight[flat_labels.view(terms.shape) * counted] * counted
    return Losses(terms / torch.where(weights == 0, 1, weights), weights, metrics=metrics)


def _class_dim(logits: Tensor, labels: Tensor) -> int:
    shapes = f"logits of the shape {tuple(logits.shape)} and labels of {tuple(labels.shape)}"
    places = {1, logits.ndim - 1} if logits.ndim > 1 else set()
    if labels.is_floating_point():
        fitting = [dim for dim in places if labels.shape == logits.shape]
    else:
        fitting = [dim for dim in places if labels.shape == logits.shape[:dim] + logits.shape[dim + 1 :]]
    if not fitting:
        raise UserError(
            f"cm6.cross_entropy can't match {shapes} ({labels.dtype}). Give a whole number for each sample and "
            "target, or probabilities that are shaped like the logits."
        )
    kind = logits.ndim, logits.shape[fitting[0]]
    if len(fitting) == 1 and not torch.compiler.is_compiling():
        CLASS_DIMS.add((*kind, fitting[0]))
    if len(fitting) > 1 and len(fitting := [dim for dim in fitting if (*kind, dim) in CLASS_DIMS]) != 1:
        raise UserError(f"cm6.cross_entropy can't tell where the classes are in {shapes}. Give class_dim=1 or -1.")
    return fitting[0]


@lru_cache(8)  # Reading the weights waits for the device.
def _require_no_zero(weight: Tensor) -> None:
    if not weight.all():
        raise UserError(
            "With label_smoothing, torch gives a class of weight 0 a loss, so the result is not a weighted mean. "
            "Leave that class out with ignore_index, or give it a small weight."
        )
