"""The value head: the mover's chances of a win, a draw and a loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.chess.rows import NO_EVAL, NO_RESULT
from cm6.chess.value import DRAW_MARGIN, SCALE


class ValueHead(nn.Module):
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
