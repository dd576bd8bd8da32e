"""What two trivial players score on the validation set, to set a model's accuracy beside."""

import numpy as np

from cm6.chess.prepare.states import inputs_of
from cm6.chess.readers.decoder import decode_boards
from cm6.chess.readers.moves import legal_moves
from cm6.chess.rows import TARGET_CLASSES
from cm6.types import Array

_SHAPE = 64, 64, TARGET_CLASSES
_CHUNK = 1024


def baselines(training_targets: Array, validation: Array) -> dict[str, float]:
    """Top-1 of a random legal move, and of always playing the legal move that is most frequent in training."""
    if len(validation) == 0:
        return {}
    frequency = np.bincount(np.ravel_multi_index(tuple(training_targets.T), _SHAPE), minlength=int(np.prod(_SHAPE)))
    by_chance = by_frequency = 0.0
    for start in range(0, len(validation), _CHUNK):
        states = validation[start : start + _CHUNK]
        legal = legal_moves(decode_boards(inputs_of(states)))
        moves, best = np.ravel_multi_index(legal[1:], _SHAPE), np.zeros(len(states), np.int64)
        np.maximum.at(best, legal.position, frequency[moves] * len(frequency) + moves)
        by_chance += float((1 / np.bincount(legal.position)).sum())
        by_frequency += int((best % len(frequency) == np.ravel_multi_index(tuple(states["y"].T), _SHAPE)).sum())
    return {
        "random_legal_move": round(by_chance / len(validation), 6),
        "most_frequent_legal_move": round(by_frequency / len(validation), 6),
    }
