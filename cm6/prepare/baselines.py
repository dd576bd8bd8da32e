"""What two trivial players score on the validation set, to set a model's accuracy beside."""

from collections import Counter

from cm6.readers.encoder import decode_position, target_of
from cm6.rows import Array


def baselines(training_targets: Array, validation: Array) -> dict[str, float]:
    """Top-1 of a random legal move, and of always playing the legal move that is most frequent in training."""
    if len(validation) == 0:
        return {}
    frequency = Counter(map(tuple, training_targets.tolist()))
    by_chance = by_frequency = 0.0
    for state in validation:
        legal = [target_of(move) for move in decode_position(state["x"]).legal_moves]
        by_chance += 1 / len(legal)
        by_frequency += max(legal, key=lambda target: (frequency[target], target)) == tuple(state["y"])
    return {
        "random_legal_move": round(by_chance / len(validation), 6),
        "most_frequent_legal_move": round(by_frequency / len(validation), 6),
    }
