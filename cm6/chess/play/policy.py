"""What a trained model thinks of whole moves, in fp32."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from cm6.chess import context
from cm6.chess.rows import CONTEXT_SLOTS, Array
from cm6.config.settings import ModelSettings
from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.nn.interface import Continuations, Model
from cm6.nn.scorer import build_model
from cm6.store.weights import Weights

Form = TypeVar("Form", bound=BaseModel)


def row_format(weights: Weights) -> RowFormat:
    return _understood(
        RowFormat, {key: item for key, item in weights.identity["curriculum"].items() if key != "sha256"}
    )


def _understood(form: type[Form], fields: dict[str, Any]) -> Form:
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"This cm6 doesn't understand the model's {field}. Use the version that trained it.") from error


def trained_model(weights: Weights, loops: int | None = None) -> Model:
    """`loops` is a smaller budget for a looped model."""
    settings = _understood(ModelSettings, weights.identity["model"])
    model = build_model(settings, row_format(weights), seed=0)
    model.load_state_dict(weights.tensors)
    if loops is not None:
        if settings.loops is None:
            raise UserError("--loops is for a model that was trained with model.loops, and this one was not.")
        if not 1 <= loops <= settings.loops:
            raise UserError(f"--loops must be from 1 to {settings.loops}, this model's model.loops.")
        model.trunk.budget = loops
    return model.eval().requires_grad_(False)


def joint_log_probs(continuations: Continuations, moves_BMY: Tensor) -> Tensor:
    """log p(from) + log p(to | from) + log p(promotion | both), for each of M moves in each context."""
    return continuations(moves_BMY[..., :2]).log_softmax(3).gather(3, moves_BMY[..., None])[..., 0].sum(2)


class Policy:
    def __init__(self, weights: Weights, device: str = "cpu", loops: int | None = None) -> None:
        if (layout := weights.identity["curriculum"]["layout"]) != context.LAYOUT:
            raise UserError(
                f"This model is for the layout {layout!r}. Only one from `cm6 prepare chess` reads positions."
            )
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("--device is cuda, but torch sees no GPU. Ask for one, or use --device cpu.")
        self._device = torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
        self._model = trained_model(weights, loops).to(self._device)

    def read(self, x: Array) -> "Reading":
        context_BT = torch.from_numpy(x[:, :CONTEXT_SLOTS].astype(np.int64)).to(self._device)
        return Reading(self._model.read(context_BT), len(x), self._device)


@dataclass(frozen=True)
class Reading:
    """A batch of contexts that the model has read."""

    continuations: Continuations
    size: int
    device: torch.device

    def log_probs(self, moves: Array) -> Array:
        moves_BMY = torch.from_numpy(moves.astype(np.int64)).to(self.device)
        return joint_log_probs(self.continuations, moves_BMY).cpu().numpy()

    def unmasked_choices(self) -> Array:
        """The likeliest of all 4,096 pairs of squares, legal or not, with its likeliest promotion."""
        every_origin_BM2 = torch.arange(64, device=self.device)[:, None].expand(self.size, 64, 2)
        log_probs_BMYC = self.continuations(every_origin_BM2).log_softmax(3)[..., :64]
        pair_B = (log_probs_BMYC[:, 0, 0, :, None] + log_probs_BMYC[:, :, 1]).flatten(1).argmax(1)
        squares_B2 = torch.stack([pair_B // 64, pair_B % 64], 1)
        promotion_B = 64 + self.continuations(squares_B2[:, None])[:, 0, 2, 64:].argmax(1)
        return torch.column_stack([squares_B2, promotion_B]).cpu().numpy()
