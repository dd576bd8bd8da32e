"""A transformer over the 64 squares, for cm6's own chess rows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.config.settings import ModelSettings
from cm6.model import features
from cm6.model.geometry import geometry_biases
from cm6.model.trunk import Trunk
from cm6.rows import CONTEXT_SLOTS, NO_PROMOTION, TARGET_CLASSES

_PROMOTIONS = TARGET_CLASSES - NO_PROMOTION
_IMPOSSIBLE = -1e4  # the logit of a class that a target can't be; finite, so that a weight of 0 cancels it


class BoardModel(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.square_in = nn.Linear(features.SQUARE_FEATURES, width, bias=False)
        nn.init.normal_(self.square_in.weight, std=0.3)
        self.game_in = nn.Linear(features.GAME_FEATURES, width, bias=False)
        nn.init.normal_(self.game_in.weight, std=0.02)
        self.squares = nn.Parameter(0.1 * torch.randn(64, width))
        self.trunk = Trunk(settings, settings.geometry_bias * geometry_biases(settings.layers, settings.heads))
        self.origin = nn.Linear(width, 1, bias=False)
        self.query = nn.Linear(width, width)
        self.reach = nn.Linear(width, 64, bias=False)
        self.promotion = nn.Linear(2 * width, _PROMOTIONS)

    def forward(self, x_BT: Tensor) -> Tensor:
        """The trunk reads only the context. The teacher-forcing slots just say which squares to read off."""
        context_BT, black_B = x_BT[:, :CONTEXT_SLOTS], features.black_to_move(x_BT)
        game_BD = self.game_in(features.game_features(context_BT))
        h_BTD = self.trunk(self.squares + self.square_in(features.square_features(context_BT)) + game_BD[:, None])

        # The from-square's token, then the to-square's.
        moved_BYD = features.square_flags(black_B, x_BT[:, CONTEXT_SLOTS:]).mT.to(h_BTD.dtype) @ h_BTD
        piece_BD = moved_BYD[:, 0]
        from_BT = self.origin(h_BTD)[..., 0]
        to_BT = (self.query(piece_BD)[:, None] @ h_BTD.mT)[:, 0] * h_BTD.shape[-1] ** -0.5 + self.reach(piece_BD)
        squares_BYT = torch.stack([features.mirror_where(black_B, logits) for logits in (from_BT, to_BT)], 1)
        promotion_BC = self.promotion(moved_BYD.flatten(1))
        return torch.cat(
            [
                functional.pad(squares_BYT.float(), (0, _PROMOTIONS), value=_IMPOSSIBLE),
                functional.pad(promotion_BC.float(), (NO_PROMOTION, 0), value=_IMPOSSIBLE)[:, None],
            ],
            1,
        )
