"""Choosing among scored options at a temperature."""

import numpy as np

from cm6.types import Array


def draw(log_probs: Array, temperature: float, rng: np.random.Generator) -> int:
    """Adding Gumbel noise and taking the largest draws from the tempered softmax. At 0 it takes the likeliest."""
    return int((log_probs + temperature * rng.gumbel(size=len(log_probs))).argmax())
