"""A stream of tokens as states: each is a window, with the tokens one place later as its targets."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cm6.chess.rows import ORIGIN, Array
from cm6.data.schedule import ENTRY, Labels

LAYOUT = "tokens"
FILES = ("tokens", "val_tokens")
ORDERS = ("permuted", "sequential")
DEFAULT_SEED = 1337


def window_count(tokens: int, block_size: int, stride: int) -> int:
    return len(range(0, tokens - block_size, stride))


def window_labels(count: int) -> Labels:
    """Every window is an ordinary state of source 0."""
    zeros = np.broadcast_to(np.uint8(0), count)
    return Labels(zeros, zeros, np.arange(count + 1, dtype=np.uint64))


def window_entries(count: int, order: str, seed: int) -> Array:
    ids, entries = np.arange(count), np.zeros(count, ENTRY)
    if order == "permuted":
        np.random.RandomState(seed).shuffle(ids)
    entries["record"] = ids
    return entries


def window_arrays(tokens: Array, val_tokens: Array, block_size: int, stride: int) -> dict[str, Array]:
    """A curriculum's arrays as views of the two streams, which copy nothing. Validation's windows never overlap."""
    arrays: dict[str, Array] = {}
    for prefix, stream, step in (("", tokens, stride), ("val_", val_tokens, block_size)):
        windows = sliding_window_view(stream, block_size + 1)[::step]
        zeros = np.broadcast_to(np.uint8(0), len(windows))
        columns = {"x": windows[:, :-1], "y": windows[:, 1:], "source": zeros, "phase": zeros}
        arrays |= {prefix + name: column for name, column in columns.items()}
    labels = window_labels(count := len(arrays["x"]))
    return arrays | {
        "kind": labels.kind,
        "offsets": labels.offsets,
        "ties": arrays["y"],
        "origin": np.broadcast_to(np.zeros((), ORIGIN), count),
        "position": np.broadcast_to(np.uint64(0), count),
        "val_unseen": np.broadcast_to(False, len(arrays["val_x"])),
    }
