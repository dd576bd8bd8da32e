"""Tells from the tokens of a file with no header that they were read at the wrong width."""

import numpy as np

from cm6.types import Array

_FEWEST = 32  # tokens that show a pattern


def misfit(tokens: Array) -> str | None:
    """What gives the width away, if anything does.

    >>> misfit(np.arange(1000, dtype="<u4").view("<u2"))
    'every other token is 0 or close to it, as when the tokens are wider'
    >>> misfit(np.frombuffer(b"the quick brown fox jumps over the lazy dog. " * 20, "<u2"))
    "each token's halves look like two tokens, as when the tokens are narrower"
    >>> misfit(np.arange(1000, dtype="<u2"))
    """
    if len(tokens) < _FEWEST:
        return None
    signed = tokens.view(f"<i{tokens.itemsize}").astype(np.int64)  # The upper half of a negative token is -1.
    if _are_upper_halves(signed[1::2], signed[::2]) or _are_upper_halves(signed[::2], signed[1::2]):
        return "every other token is 0 or close to it, as when the tokens are wider"
    if tokens.itemsize in (2, 4) and _are_pairs(np.unique(tokens)):
        return "each token's halves look like two tokens, as when the tokens are narrower"
    return None


def _are_upper_halves(upper: Array, lower: Array) -> bool:
    """An upper half counts whole multiples of what a lower one holds, so it has few values, and small ones."""
    if not upper.any():
        return bool(lower.any())
    return bool(np.abs(upper).max() < 256 < np.abs(lower).max()) and 4 * len(np.unique(upper)) <= len(np.unique(lower))


def _are_pairs(distinct: Array) -> bool:
    """Real tokens have lower halves of every value. Pairs of narrower ones draw both halves from one small set."""
    halves = distinct.view(f"<u{distinct.itemsize // 2}")
    lower, upper = set(halves[::2].tolist()), set(halves[1::2].tolist())
    values = 256**halves.itemsize
    by_chance = values * (1 - (1 - 1 / values) ** len(distinct))
    return len(lower) < 0.9 * by_chance and 3 * len(lower & upper) > 2 * len(lower | upper)
