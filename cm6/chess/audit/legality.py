"""The checks that only cm6's own chess rows allow: unique contexts, a clean validation set, and legal targets."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cm6.audit.checking import Fault, chunks, forbid
from cm6.data.manifest import Manifest
from cm6.errors import needing_extra
from cm6.parallel import worker_processes
from cm6.types import Array, Rows

with needing_extra("chess"):
    import chess

_SAMPLE = 4000
_BATCH = 1000


def check_contexts(arrays: Rows, manifest: Manifest) -> str:
    """Equal fingerprints only point at suspects; the slots themselves decide."""
    name, source_at, first_source = ("x", 72, 399) if "x" in arrays else ("context", 40, 1)
    x, val_x = arrays[name], arrays[f"val_{name}"]
    for prefix in ("", "val_"):
        wrong = arrays[prefix + name][:, source_at] != first_source + arrays[f"{prefix}source"].astype(np.uint16)
        forbid(wrong, f"the context of sample {{}} disagrees with its {prefix}source label")
    prints = np.concatenate([*_fingerprints(x), *_fingerprints(val_x)])
    ordered = np.sort(prints)
    first_with: dict[bytes, int] = {}
    for index in np.flatnonzero(np.isin(prints, ordered[1:][ordered[1:] == ordered[:-1]])).tolist():
        row = x[index] if index < len(x) else val_x[index - len(x)]
        first = first_with.setdefault(row[:120].tobytes(), index)
        if first < index < len(x):
            raise Fault(f"samples {first} and {index} have the same context")
        if first < len(x) <= index:
            raise Fault(f"validation sample {index - len(x)} has the context of training sample {first}")
    return f"all distinct, and none of the {len(val_x):,} in validation is in training"


def _fingerprints(x: Array) -> Iterator[Array]:
    weights = np.random.default_rng(0).integers(0, 2**64, min(120, x.shape[1]), np.uint64)
    return (np.einsum("ns,s->n", x[part, :120], weights) for part in chunks(len(x)))


def check_legality(arrays: Rows, manifest: Manifest, full: bool, worker_count: int | None) -> str:
    """Theory has a sample of its own, so that it is checked however rare it is."""
    rng = np.random.default_rng(manifest.seed)
    kind, offsets, ties = arrays["kind"], arrays["offsets"], arrays["ties"]
    groups = [np.flatnonzero(kind == 0), np.flatnonzero(kind), np.arange(len(arrays["val_y"]))]
    if not full:
        groups = [np.sort(rng.choice(ids, min(_SAMPLE, len(ids)), replace=False)) for ids in groups]

    def slots(prefix: str, ids: Array) -> Array:
        return arrays[f"{prefix}x"][ids] if "x" in arrays else _position_slots(arrays[f"{prefix}context"][ids])

    def jobs() -> Iterator[partial[None]]:
        for ids in _batches(np.concatenate(groups[:2])):
            targets = [ties[offsets[state] : offsets[state + 1]].tolist() for state in ids]
            yield partial(_check_moves, "sample", ids, slots("", ids), targets)
        for ids in _batches(groups[2]):
            targets = arrays["val_y"][ids, None].tolist()
            yield partial(_check_moves, "validation sample", ids, slots("val_", ids), targets)

    with worker_processes(worker_count) as workers:
        for _ in workers.run(jobs()):
            pass
    return f"every target of {sum(map(len, groups)):,} states ({'all' if full else 'a seeded sample'})"


def _batches(ids: Array) -> Iterator[Array]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


def _check_moves(noun: str, ids: Array, x: Array, targets: list[list[list[int]]]) -> None:
    for state, row, tied in zip(ids.tolist(), x.tolist(), targets, strict=True):
        try:
            board = _board(row)
        except KeyError:
            raise Fault(f"{noun} {state} has a token that its slot can't hold") from None
        if not board.is_valid():
            raise Fault(f"{noun} {state} is not a legal position: {board.fen()}")
        for origin, target, promotion in tied:
            move = chess.Move(origin, target, promotion - 63 if promotion > 64 else None)
            if move not in board.generate_legal_moves(1 << origin):
                raise Fault(f"{noun} {state} has the illegal target {move} in {board.fen()}")


_PIECES = dict(enumerate([None, *map(chess.Piece.from_symbol, "PNBRQKpnbrqk")], 70))
_TURNS = {83: chess.WHITE, 84: chess.BLACK}
_ROOKS = chess.BB_H1, chess.BB_A1, chess.BB_H8, chess.BB_A8
_RIGHTS = {85 + bits: sum(rook for bit, rook in enumerate(_ROOKS) if bits & 2**bit) for bits in range(16)}
_FILES = dict(enumerate([None, *range(8)], 101))


def _board(row: list[int]) -> chess.Board:
    board, pieces = chess.Board(None), [_PIECES[token] for token in row[:64]]
    board.set_piece_map({square: piece for square, piece in enumerate(pieces) if piece is not None})
    board.turn, board.castling_rights, file = _TURNS[row[64]], _RIGHTS[row[65]], _FILES[row[66]]
    board.ep_square = None if file is None else chess.square(file, 5 if board.turn else 2)
    return board


def _position_slots(rows: Array) -> Array:
    """The first 67 slots of cm6-chess-v1."""
    squares = np.stack([rows[:, :32] % 16, rows[:, :32] // 16], axis=2).reshape(-1, 64)
    return np.column_stack([70 + squares, [82, 84, 100] + rows[:, 32:35]])
