"""What a trained model thinks of whole moves, in fp32."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cm6.chess import context
from cm6.chess.rows import CONTEXT_SLOTS
from cm6.errors import UserError
from cm6.nn.model import Continuations
from cm6.nn.trained import chosen_device, trained_model
from cm6.store.weights import Weights
from cm6.types import Array


def joint_log_probs(continuations: Continuations, moves_BMY: Tensor) -> Tensor:
    """log p(from) + log p(to | from) + log p(promotion | both), for each of M moves in each context."""
    return continuations(moves_BMY[..., :2]).log_softmax(3).gather(3, moves_BMY[..., None])[..., 0].sum(2)


class Policy:
    def __init__(self, weights: Weights, device: str = "cpu", loops: int | None = None) -> None:
        if (layout := weights.identity["curriculum"]["layout"]) not in context.LAYOUTS:
            raise UserError(
                f"This model is for the layout {layout!r}. Only one from `cm6 prepare chess` reads positions."
                + " For text, there are `cm6 eval --documents FILE` and `cm6 sample`." * bool(weights.rows.block_size)
            )
        self._device = chosen_device(device)
        self._model = trained_model(weights, loops).to(self._device)
        self.has_value = bool(weights.model_settings.value_weight)

    def read(self, x: Array) -> "Reading":
        context_BT = torch.from_numpy(x[:, :CONTEXT_SLOTS].astype(np.int64)).to(self._device)
        continuations, chances_B3 = self._model.judge(context_BT)
        return Reading(continuations, len(x), self._device, None if chances_B3 is None else chances_B3.cpu().numpy())


@dataclass(frozen=True)
class Reading:
    """A batch of contexts that the model has read."""

    continuations: Continuations
    size: int
    device: torch.device
    log_wdl: Array | None = None  # the mover's chances of a win, a draw and a loss, if the model has a value head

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
