"""A task: the one module through which the engine knows a model. docs/python.md is its manual."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cm6.config.settings import PlannedSettings
from cm6.data.manifest import RowFormat
from cm6.errors import UserError

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
Schedulers = LRScheduler | Sequence[LRScheduler] | Mapping[str, LRScheduler]


@dataclass(frozen=True)
class Losses:
    """What `forward` returns when one tensor is not enough. Every tensor has the batch's rows first."""

    loss: Tensor  # for each row, or each row and target
    weights: Tensor | None = None  # shaped like `loss`. A step's loss is Σ weight·loss ÷ Σ weight, over all its lanes
    objective: Tensor | None = None  # what to minimize instead of `loss`, which is still the one reported
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # reported beside the loss


class Task(nn.Module):
    """A module that turns a batch into losses. It is built as `TheTask(data, **model.options)`."""

    rows_interact: bool | None = None  # Does a row act on the others of its batch? None leaves it to a trial.
    has_a_past: bool = False  # Has it loaded pretrained weights? Then their hash is part of the run's identity.
    looked_up: Mapping[str, str] = {}  # further options, with which the trained task is built without loading anything

    def __init__(self, data: RowFormat | None = None) -> None:
        super().__init__()

    def forward(self, batch: dict[str, Tensor]) -> Tensor | Losses:
        """A loss for each row, or for each row and target. The batch's tensors are on the device."""
        raise UserError(f"{type(self).__name__} has no forward(self, batch). Give it one that returns each row's loss.")

    def augment(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Change a batch before `forward`, in training only. Unlike `forward`, this is never compiled."""
        return batch

    def after_step(self, step: int) -> None:
        """Change frozen parameters and buffers after the update, as an EMA does. Steps count from 1."""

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

    def optimizers(self, settings: PlannedSettings) -> Optimizers | tuple[Optimizers, Schedulers] | None:
        """Optimizers in place of `train.optimizer`. Without schedulers, each group's rate is taken for its peak."""
        return None


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)
