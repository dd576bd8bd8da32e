"""What a trained model thinks of whole moves, in fp32: a built-in one, or any task that has `score_moves`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cm6.chess import context
from cm6.chess.context import CONTEXT_SLOTS
from cm6.chess.play.player import Situation
from cm6.chess.readers.lines import target_of
from cm6.errors import UserError, needing_extra
from cm6.model.trained import Trained
from cm6.nn.model import Continuations, Model
from cm6.types import Array
from cm6.users_code import in_users_code

with needing_extra("chess"):
    import chess

_FORM = (
    "a score for each position and move, or a pair of those scores and three logits (win, draw, loss) for each position"
)


class Mover(nn.Module):
    """A task, as the log-probabilities of given moves, and those of a win, a draw and a loss if it has a value head."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.model: Any = trained.built().requires_grad_(False)
        self.is_own, self.name = hasattr(self.model, "score_moves"), type(self.model).__name__
        if not (self.is_own or isinstance(self.model, Model)):
            raise UserError(f"{self.name} can't choose a move. Give it score_moves(self, context, moves): {_FORM}.")

    def judge(self, context_BT: Tensor, moves_BMY: Tensor) -> tuple[Tensor, Tensor | None, Continuations | None]:
        """A task's own scores are not normalized, and it can't be asked about moves that are illegal."""
        if not self.is_own:
            continuations, chances_B3 = self.model.judge(context_BT)
            by_target_BMY = continuations(moves_BMY[..., :2]).log_softmax(3).gather(3, moves_BMY[..., None])[..., 0]
            return by_target_BMY.sum(2), chances_B3, continuations
        with in_users_code():
            answer = self.model.score_moves(context_BT, moves_BMY)
        parts = answer if isinstance(answer, tuple | list) else [answer]
        shapes = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        if shapes != [moves_BMY.shape[:2], (moves_BMY.shape[0], 3)][: max(1, len(parts))]:
            raise UserError(f"{self.name}.score_moves gave {shapes} for moves of {[*moves_BMY.shape]}. Give {_FORM}.")
        return parts[0].float(), parts[1].float().log_softmax(1) if parts[1:] else None, None


@dataclass(frozen=True)
class Reading:
    """What a model makes of a batch of contexts, and of some moves in each."""

    scores: Array  # log-probabilities, to within a constant for each position if there are no `continuations`
    log_wdl: Array | None  # the mover's chances of a win, a draw and a loss, if the model has a value head
    continuations: Continuations | None
    device: torch.device

    def unmasked_choices(self) -> Array:
        """The likeliest of all 4,096 pairs of squares, legal or not, with its likeliest promotion."""
        assert self.continuations
        every_origin_BM2 = torch.arange(64, device=self.device)[:, None].expand(len(self.scores), 64, 2)
        log_probs_BMYC = self.continuations(every_origin_BM2).log_softmax(3)[..., :64]
        pair_B = (log_probs_BMYC[:, 0, 0, :, None] + log_probs_BMYC[:, :, 1]).flatten(1).argmax(1)
        squares_B2 = torch.stack([pair_B // 64, pair_B % 64], 1)
        promotion_B = 64 + self.continuations(squares_B2[:, None])[:, 0, 2, 64:].argmax(1)
        return torch.column_stack([squares_B2, promotion_B]).cpu().numpy()


class Policy:
    def __init__(self, trained: Trained) -> None:
        if (layout := trained.weights.rows.layout) not in context.LAYOUTS and trained.weights.config.model.built_in:
            raise UserError(
                f"This model is for {layout}. Only a model trained on a curriculum from `cm6 prepare chess` reads "
                f"chess positions."
            )
        self._mover, self._device = Mover(trained), trained.place
        self.is_own = self._mover.is_own

    def read(self, x: Array, moves: Array) -> Reading:
        """`moves` has as many legal ones for each row of `x`."""
        given = (torch.from_numpy(one.astype(np.int64)).to(self._device) for one in (x[:, :CONTEXT_SLOTS], moves))
        with torch.no_grad():
            *found, continuations = self._mover.judge(*given)
        scores, log_wdl = (None if one is None else one.cpu().numpy() for one in found)
        assert scores is not None
        if not all(np.isfinite(one).all() for one in (scores, log_wdl) if one is not None):
            raise UserError(f"{self._mover.name} gives a legal move or its position a score that is not finite.")
        return Reading(scores, log_wdl, continuations, self._device)

    def read_situations(self, situations: list[Situation]) -> tuple[list[dict[chess.Move, float]], Array | None]:
        """For each, every legal move's log-probability among those, and the value head's. Each must have a move."""
        legal = [sorted(situation.board.legal_moves, key=target_of) for situation in situations]
        most = max(map(len, legal))
        moves = np.array([[target_of(move) for move in own + own[:1] * (most - len(own))] for own in legal])
        reading = self.read(np.array([situation.row() for situation in situations]), moves)
        scores = (row[: len(own)] for row, own in zip(reading.scores, legal, strict=True))
        shares = ((row - np.logaddexp.reduce(row)).tolist() for row in scores)
        return [dict(zip(*pair, strict=True)) for pair in zip(legal, shares, strict=True)], reading.log_wdl
