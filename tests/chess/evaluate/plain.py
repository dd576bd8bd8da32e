"""The slow way to ask a model: one position at a time, with a whole training row for each move."""

import torch

from cm6.chess.readers.lines import target_of
from tests.harness import logits


def log_probs(model, x, moves):
    moves = list(moves)
    targets = [target_of(move) for move in moves]
    rows = (
        logits(model, torch.tensor([[*map(int, x[:120]), *target[:2]] for target in targets])).log_softmax(2).tolist()
    )
    return {
        move: sum(row[index][value] for index, value in enumerate(target))
        for move, target, row in zip(moves, targets, rows, strict=True)
    }


def ranking(model, x, board):
    found = log_probs(model, x, board.legal_moves)
    return sorted(found, key=found.get, reverse=True), found


def unmasked_choice(model, x):
    context = list(map(int, x[:120]))
    rows = logits(model, torch.tensor([[*context, origin, 0] for origin in range(64)])).log_softmax(2).tolist()
    _, origin, to = max((rows[0][0][a] + rows[a][1][b], a, b) for a in range(64) for b in range(64))
    return origin, to, 64 + logits(model, torch.tensor([[*context, origin, to]]))[0, 2, 64:].argmax().item()
