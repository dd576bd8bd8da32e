"""`position_hashes` and `context_hashes` of packed contexts, without unpacking them."""

import numpy as np

from cm6.chess import context, packed
from cm6.chess.readers.compiled import compiled
from cm6.chess.rows import CONTEXT_SLOTS
from cm6.hashing import mix, pair_weights
from cm6.types import Array

_POSITION_BYTES = packed.FIELDS_AT + 3
_EMPTY = context.PIECE.first


def hashes_of(contexts: Array) -> tuple[Array, Array]:
    """Each is a weighted sum of the slots, so each byte adds a term that a table can hold."""
    positions, wholes = _sums(np.ascontiguousarray(contexts), _TERMS, _HISTORY_WEIGHTS, _UNUSED)
    return mix(positions), mix(wholes)


def _terms() -> Array:
    """By byte and value."""
    x = packed.unpack(np.arange(256, dtype=np.uint8).repeat(packed.BYTES).reshape(256, -1))
    weighted = x[:, :CONTEXT_SLOTS].T * _WEIGHTS[:, None]
    return np.concatenate([weighted[0:64:2] + weighted[1:64:2], weighted[64 : context.SOURCE.slot + 1]])


_WEIGHTS = np.outer(pair_weights(CONTEXT_SLOTS // 2), np.array([1, 1 << 16], np.uint64)).ravel()
_TERMS, _HISTORY_WEIGHTS = _terms(), _WEIGHTS[context.HISTORY_SLOTS].reshape(-1, 3)
_UNUSED = (context.UNKNOWN * _WEIGHTS[context.SOURCE.slot + 1 : context.HISTORY_SLOTS.start]).sum()


@compiled
def _sums(contexts: Array, terms: Array, history_weights: Array, unused: np.uint64) -> Array:
    sums = np.empty((2, len(contexts)), np.uint64)
    for row in range(len(contexts)):
        total = np.uint64(0)
        for byte in range(packed.HISTORY_AT):
            if byte == _POSITION_BYTES:
                sums[0, row] = total
            total += terms[byte, contexts[row, byte]]
        for age in range(context.HISTORY_MOVES):
            at = packed.HISTORY_AT + 2 * age
            move = np.int64(contexts[row, at]) | np.int64(contexts[row, at + 1]) << 8
            for part, token in enumerate((move & 63, move >> 6 & 63, _EMPTY + (move >> 12))):
                total += np.uint64(token if move else context.UNKNOWN) * history_weights[age, part]
        sums[1, row] = total + unused
    return sums
