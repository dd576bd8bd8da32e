"""A small residual network with BatchNorm, after Maia (McIlroy-Young, Sen, Kleinberg and Anderson, 2020).

torchrun --nproc_per_node=2 examples/maia.py CURRICULUM [RUN]    # any that `cm6 prepare chess` has made
cm6 eval runs/maia --games games.pgn --puzzles puzzles.csv --trust-code
cm6 uci runs/maia --trust-code
cm6 export runs/maia --onnx --trust-code
"""

import sys

import torch
from torch import nn

import cm6

PLANES = 12 + 4 + 2  # the pieces, the squares of the last two moves, Black to move, and the mover's rating
PROMOTIONS = 5


def convolution(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, filters):
        super().__init__()
        self.body = nn.Sequential(*convolution(filters, filters), nn.ReLU(), *convolution(filters, filters))
        self.excite = nn.Sequential(nn.Linear(filters, filters // 2), nn.ReLU(), nn.Linear(filters // 2, 2 * filters))

    def forward(self, board):
        change = self.body(board)
        gate, shift = self.excite(change.mean((2, 3)))[..., None, None].chunk(2, 1)
        return (board + gate.sigmoid() * change + shift).relu()


class Maia(cm6.Task):
    """It sees the board from the mover's side. docs/formats.md says which slot of a context holds what."""

    def __init__(self, data, filters=32, blocks=4):
        super().__init__()
        stem = *convolution(PLANES, filters), nn.ReLU()
        self.tower = nn.Sequential(*stem, *(Block(filters) for _ in range(blocks)))
        self.head = nn.Conv2d(filters, 2 * filters + PROMOTIONS, 1)
        self.pairs = nn.Parameter(torch.zeros(64, 64))

    def logits(self, context):
        """For each pair of squares, and for each promotion on each square."""
        black, squares = context[:, 64:65] - 83, torch.arange(64, device=context.device)
        pieces = context[:, :64].gather(1, squares ^ 56 * black) - 70
        pieces = torch.where((black == 1) & (pieces > 0), (pieces + 5) % 12 + 1, pieces)
        men = pieces[:, None] == torch.arange(1, 13, device=context.device)[:, None]
        recent = (context[:, [114, 115, 117, 118]] ^ 56 * black)[..., None] == squares
        rating = (context[:, 69:70] - 214).clamp(min=0) / 40
        players = torch.stack([black.float(), rating], 1).expand(-1, -1, 64)
        planes = torch.cat([men.float(), recent.float(), players], 1).unflatten(2, (8, 8))
        found = self.head(self.tower(planes)).flatten(2)
        origins, targets = found[:, PROMOTIONS:].chunk(2, 1)
        return origins.mT @ targets / origins.shape[1] ** 0.5 + self.pairs, found[:, :PROMOTIONS].mT

    def score_moves(self, context, moves):
        """The log-probability of each move, which is a from-square, a to-square and 64 to 68 for the promotion."""
        pairs, promotions = self.logits(context)
        mirror = 56 * (context[:, 64:65] - 83)
        origin, target = moves[..., 0] ^ mirror, moves[..., 1] ^ mirror
        by_pair = pairs.flatten(1).log_softmax(1).gather(1, 64 * origin + target)
        return by_pair + promotions.log_softmax(2).flatten(1).gather(1, PROMOTIONS * target + moves[..., 2] - 64)

    def forward(self, batch):
        # The last two slots of x give the move away.
        return -self.score_moves(batch["x"][:, :120], batch["y"][:, None])[:, 0]


if __name__ == "__main__":
    settings = {"train.lanes": 2, "train.micro_batch": 128, "train.lr": 0.01, "train.weight_decay": 0.05}
    cm6.fit(Maia, sys.argv[1], sys.argv[2] if sys.argv[2:] else "runs/maia", settings)
