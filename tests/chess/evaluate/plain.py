"""The slow way to ask a model: one position at a time, with a whole training row for each move."""

import torch

from cm6.chess.readers.lines import target_of
from tests.harness import logits


@torch.no_grad()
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


@torch.no_grad()
def unmasked_choice(model, x):
    def asked(starts):
        return logits(model, torch.tensor([[*map(int, x[:120]), *start] for start in starts])).log_softmax(2)

    def best_pair(origins):
        joint = of_origin[origins, None] + asked((origin, 0) for origin in origins)[:, 1, :64]
        row, to = divmod(joint.argmax().item(), 64)
        return joint[row, to].item(), origins[row], to

    of_origin = asked([(0, 0)])[0, 0, :64]
    reached, _, _ = best_pair([of_origin.argmax().item()])
    # No pair is likelier than its origin, so the other origins need not be asked about.
    _, origin, to = best_pair([origin for origin, score in enumerate(of_origin.tolist()) if score >= reached])
    return origin, to, 64 + asked([(origin, to)])[0, 2, 64:].argmax().item()
