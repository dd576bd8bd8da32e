"""A transformer over the 64 squares, for cm6's own chess rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.chess import context
from cm6.chess.context import CONTEXT_SLOTS, DRAW_MARGIN, NO_EVAL, NO_PROMOTION, NO_RESULT, SCALE, TARGET_CLASSES
from cm6.chess.model import features
from cm6.chess.model.lookahead import Lookahead
from cm6.chess.model.shape import BoardShape
from cm6.chess.model.sight import SIGHT_FEATURES, Sight, geometry_biases
from cm6.chess.model.tactics import HINTS, SQUARE_HINTS, Tactics
from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.nn.model import Continuations, Model, SideLoss
from cm6.nn.trunk import Trunk

_PROMOTIONS = TARGET_CLASSES - NO_PROMOTION
_IMPOSSIBLE = -1e4  # the logit of a class that a target can't be; finite, so that a weight of 0 cancels it
_OUT_OF_REACH = 20.0  # taken off the score of a move that its piece can't make


class BoardTask(Model):
    def __init__(self, data: RowFormat, **options: Any) -> None:
        super().__init__()
        settings = BoardShape.of(options)
        if data.layout not in context.LAYOUTS:
            remedy = "Name a task of your own in model.kind" if data.arrays else "Set model.kind=causal"
            raise UserError(
                f"model.kind: board reads only cm6's chess positions, and this curriculum's layout is {data.layout}. "
                f"{remedy}."
            )
        if settings.value_weight and not data.extras:
            raise UserError("model.value_weight needs the games' results. Prepare the games with --layout v2.")
        width = settings.width
        self.sight = Sight()
        self.sight_in = nn.Linear(SIGHT_FEATURES, width, bias=False)
        nn.init.normal_(self.sight_in.weight, std=0.15)
        self.square_in = nn.Linear(features.SQUARE_FEATURES, width, bias=False)
        nn.init.normal_(self.square_in.weight, std=0.3)
        self.game_in = nn.Linear(features.GAME_FEATURES, width, bias=False)
        nn.init.normal_(self.game_in.weight, std=0.02)
        self.squares = nn.Parameter(0.1 * torch.randn(64, width))
        self.trunk = Trunk(settings, settings.geometry_bias * geometry_biases(settings.layers, settings.heads))
        self.query = nn.Linear(width, width)
        self.destinations = nn.Parameter(0.02 * torch.randn(64, width))
        self.promotion = nn.Linear(2 * width, _PROMOTIONS)
        self.value, self._value_weight = ValueHead(width) if settings.value_weight else None, settings.value_weight
        self.tactics = Tactics() if settings.tactics else None
        if self.tactics:
            self.hints_in, self.hint_weights = nn.Linear(SQUARE_HINTS, width, bias=False), nn.Linear(width, HINTS)
            nn.init.normal_(self.hints_in.weight, std=0.15)
        self.lookahead = Lookahead(width, settings.lookahead) if settings.lookahead else None

    def embed(self, x_BT: Tensor) -> Tensor:
        """The trunk reads only the context."""
        context_BT = x_BT[:, :CONTEXT_SLOTS]
        game_BD = self.game_in(features.game_features(context_BT))
        pieces_BTP = features.piece_flags(context_BT)
        own_BTD = self.square_in(torch.cat([pieces_BTP, features.square_marks(context_BT)], 2))
        if self.tactics:
            own_BTD = own_BTD + self.hints_in(self.tactics(self.sight, pieces_BTP, self._reach(context_BT))[0])
        return self.squares + (own_BTD + self.sight_in(self.sight.neighbours(pieces_BTP)) + game_BD[:, None])

    def predict(self, h_BTD: Tensor, x_BT: Tensor) -> Tensor:
        """The teacher-forcing slots just say which squares to read off."""
        return self._continuations(h_BTD, x_BT[:, :CONTEXT_SLOTS])(x_BT[:, None, CONTEXT_SLOTS:])[:, 0]

    def judge(self, context_BT: Tensor) -> tuple[Continuations, Tensor | None]:
        h_BTD = self.trunk(self.embed(context_BT))
        chances_B3 = self.value(h_BTD, features.piece_flags(context_BT)).log_softmax(1) if self.value else None
        return self._continuations(h_BTD, context_BT), chances_B3

    def side_losses(self, h_BTD: Tensor, batch: dict[str, Tensor]) -> dict[str, SideLoss]:
        if self.value is None:
            return {}
        chances_B3 = self.value(h_BTD, features.piece_flags(batch["x"])).log_softmax(1)
        targets_B3 = value_targets(batch["result"], batch["eval"])
        loss_B = -(targets_B3 * chances_B3).sum(1)
        return {"value_loss": SideLoss(self._value_weight, loss_B, (targets_B3 != 0).any(1))}

    def matrices(self) -> list[nn.Parameter]:
        """The runs of a model without a lookahead have a state of Muon's for the trunk alone."""
        if not self.lookahead:
            return super().matrices()
        layers = (layer for name, layer in self.named_modules() if isinstance(layer, nn.Linear) and "value" not in name)
        return [layer.weight for layer in layers if layer.out_features > _PROMOTIONS]  # type: ignore[misc]

    def _reach(self, context_BT: Tensor) -> Tensor:
        return self.sight.reach(features.piece_flags(context_BT), features.en_passant_flags(context_BT))

    def _continuations(self, h_BTD: Tensor, context_BT: Tensor) -> Continuations:
        """Every pair of squares gets a score."""
        reach_BTT, pieces_BTP = self._reach(context_BT), features.piece_flags(context_BT)
        keys_BTD = h_BTD * h_BTD.shape[-1] ** -0.5 + self.destinations
        moves_BTT = self.query(h_BTD) @ keys_BTD.mT + _OUT_OF_REACH * (reach_BTT - 1)
        if self.tactics:  # Each piece weighs the hints about its own moves.
            weights_BTPK = pieces_BTP[..., 1:7, None] * self.hint_weights(h_BTD)[:, :, None]
            hints_BPKT = self.tactics(self.sight, pieces_BTP, reach_BTT)[1]
            moves_BTT = moves_BTT + weights_BTPK.flatten(2) @ hints_BPKT.flatten(1, 2)
        if self.lookahead:
            moves_BTT = self.lookahead(moves_BTT, h_BTD, pieces_BTP, features.game_features(context_BT))
        return partial(self._read_off, moves_BTT, h_BTD, features.black_to_move(context_BT))

    def _read_off(self, moves_BTT: Tensor, h_BTD: Tensor, black_B: Tensor, squares_BM2: Tensor) -> Tensor:
        """A from-square is as likely as all its moves together."""
        flags_BFT = features.square_flags(black_B, squares_BM2.flatten(1)).mT.to(h_BTD.dtype)
        moved_BM2D = (flags_BFT @ h_BTD).unflatten(1, (-1, 2))  # the two squares' tokens
        to_BMT = (flags_BFT[:, ::2] @ moves_BTT).float()
        from_BMT = moves_BTT.float().logsumexp(2)[:, None].expand_as(to_BMT)
        squares_BM2T = features.mirror_where(black_B[:, None, None], torch.stack([from_BMT, to_BMT], 2))
        promotion_BMC = self.promotion(moved_BM2D.flatten(2))
        return torch.cat(
            [
                functional.pad(squares_BM2T, (0, _PROMOTIONS), value=_IMPOSSIBLE),
                functional.pad(promotion_BMC.float(), (NO_PROMOTION, 0), value=_IMPOSSIBLE)[:, :, None],
            ],
            2,
        )


class ValueHead(nn.Module):
    """The mover's chances of a win, a draw and a loss."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(width + 6, width), nn.Linear(width, 3)

    def forward(self, h_BTD: Tensor, pieces_BTP: Tensor) -> Tensor:
        """Logits. A mean over the squares blurs the material, so that is counted too."""
        counts_BP = pieces_BTP.sum(1)
        both_BD = torch.cat([h_BTD.mean(1), counts_BP[:, 1:7] - counts_BP[:, 7:]], 1)
        return self.out(functional.gelu(self.hidden(both_BD))).float()


def value_targets(result_B: Tensor, eval_B: Tensor) -> Tensor:
    """The result's chances or the evaluation's, their mean if both are known, and zeros if neither is."""
    by_result_B3 = (result_B[:, None] == torch.arange(NO_RESULT, device=result_B.device)).float()
    win_B, loss_B = (((sign * eval_B.float() - DRAW_MARGIN) / SCALE).sigmoid() for sign in (1, -1))
    by_eval_B3 = torch.stack([win_B, 1 - win_B - loss_B, loss_B], 1) * (eval_B != NO_EVAL)[:, None]
    both_B3 = by_result_B3 + by_eval_B3
    return both_B3 / both_B3.sum(1, keepdim=True).clamp(min=1)
