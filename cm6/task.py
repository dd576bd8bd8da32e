"""A task: the one module through which the engine knows a model. docs/python.md is its manual."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from cm6.config.settings import UpdateSettings
from cm6.data.manifest import RowFormat
from cm6.errors import UserError


@dataclass(frozen=True)
class Losses:
    """What `forward` returns when one tensor is not enough. Every tensor has the batch's rows first."""

    loss: Tensor  # for each row, or each row and target. A row's loss is the mean over its targets
    weights: Tensor | None = None  # of the targets in that mean, shaped like `loss`: 0 for padding or a prompt
    objective: Tensor | None = None  # what to minimize instead of `loss`, which is still the one reported
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # reported beside the loss


class Task(nn.Module):
    """A module that turns a batch into losses. It is built as `TheTask(data, **model.options)`."""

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

    def optimizers(self, settings: UpdateSettings) -> Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None:
        """Optimizers of the task's own, in place of `train.optimizer`. Each group's rate is taken for its peak."""
        return None
