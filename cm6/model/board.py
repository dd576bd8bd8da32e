"""A transformer over the 64 squares, for cm6's own chess rows."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.config.settings import ModelSettings
from cm6.model import features
from cm6.model.geometry import geometry_biases
from cm6.model.interface import Continuations, Model
from cm6.model.trunk import Trunk
from cm6.rows import CONTEXT_SLOTS, NO_PROMOTION, TARGET_CLASSES

_PROMOTIONS = TARGET_CLASSES - NO_PROMOTION
_IMPOSSIBLE = -1e4  # the logit of a class that a target can't be; finite, so that a weight of 0 cancels it


class BoardModel(Model):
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

    def embed(self, x_BT: Tensor) -> Tensor:
        """The trunk reads only the context."""
        context_BT = x_BT[:, :CONTEXT_SLOTS]
        game_BD = self.game_in(features.game_features(context_BT))
        return self.squares + self.square_in(features.square_features(context_BT)) + game_BD[:, None]

    def predict(self, h_BTD: Tensor, x_BT: Tensor) -> Tensor:
        """The teacher-forcing slots just say which squares to read off."""
        return self._read_off(h_BTD, features.black_to_move(x_BT), x_BT[:, None, CONTEXT_SLOTS:])[:, 0]

    def read(self, context_BT: Tensor) -> Continuations:
        return partial(self._read_off, self.trunk(self.embed(context_BT)), features.black_to_move(context_BT))

    def _read_off(self, h_BTD: Tensor, black_B: Tensor, squares_BM2: Tensor) -> Tensor:
        flags_BFT = features.square_flags(black_B, squares_BM2.flatten(1)).mT
        moved_BM2D = (flags_BFT.to(h_BTD.dtype) @ h_BTD).unflatten(1, (-1, 2))  # the two squares' tokens
        piece_BMD = moved_BM2D[:, :, 0]
        to_BMT = self.query(piece_BMD) @ h_BTD.mT * h_BTD.shape[-1] ** -0.5 + self.reach(piece_BMD)
        from_BMT = self.origin(h_BTD).mT.expand_as(to_BMT)
        squares_BM2T = features.mirror_where(black_B[:, None, None], torch.stack([from_BMT, to_BMT], 2))
        promotion_BMC = self.promotion(moved_BM2D.flatten(2))
        return torch.cat(
            [
                functional.pad(squares_BM2T.float(), (0, _PROMOTIONS), value=_IMPOSSIBLE),
                functional.pad(promotion_BMC.float(), (NO_PROMOTION, 0), value=_IMPOSSIBLE)[:, :, None],
            ],
            2,
        )
