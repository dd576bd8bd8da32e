"""Looks up many positions at once in one Syzygy table. python-chess does it one at a time, in plain Python.

A table has a section for each side to move and, with pawns, each file from a to d of the leading one. A section numbers
its positions by groups of pieces. It holds their values as Huffman codes for symbols, each a value or two symbols.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np

from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.compiled import compiled
from cm6.types import Array

_MAGIC = {".rtbw": b"\x71\xe8\x23\x5d", ".rtbz": b"\xd7\x66\x0c\xa5"}
_BLACK = 8  # in a piece's code, beside python-chess's piece type
_BLACK_TO_MOVE, _MAPPED, _WINS_IN_PLIES, _LOSSES_IN_PLIES, _WIDE_MAP, _CONSTANT = 1, 2, 4, 8, 16, 128  # flags
_MAPPED_OUTCOMES = 2, -2, 1, -1
_NO_SYMBOL = 0xFFF

_CHOOSE = np.array([[math.comb(n, k) for k in range(8)] for n in range(65)])
_RANKS, _FILES = np.divmod(np.arange(64), 8)
# From 47 on a2 and 46 on h2, up the files and then inwards. The pawn with the highest number leads.
_PAWN_NUMBERS = np.clip(49 - 12 * np.minimum(_FILES, 7 - _FILES) - 2 * _RANKS - (_FILES > 3), 0, 47)


@cache
def _placements(pieces: int) -> Array:
    """A number for each way to place the two kings, or any three leading pieces, up to the board's symmetries."""
    squares = np.indices((64,) * pieces).reshape(pieces, -1)
    ranks, files = _RANKS[squares], _FILES[squares]
    on_diagonal = np.cumprod(ranks == files, axis=0).sum(axis=0)
    kept = (ranks[0] < 4) & (files[0] < 4) & (_first_off_diagonal(squares) <= 0)
    kept &= np.diff(np.sort(squares, axis=0), axis=0).all(axis=0)
    if pieces == 2:
        kept &= np.maximum(np.ptp(ranks, axis=0), np.ptp(files, axis=0)) > 1
    numbers, places = np.zeros(len(kept), np.int64), np.flatnonzero(kept)
    numbers[places[np.argsort(on_diagonal[places], kind="stable")]] = np.arange(len(places))
    return numbers.reshape((64,) * pieces)


def _first_off_diagonal(squares: Array) -> Array:
    """How far above the diagonal from a1 is the first piece that isn't on it."""
    heights = (_RANKS - _FILES)[squares]
    return heights[(heights != 0).argmax(axis=0), np.arange(heights.shape[1])]


def _placements_below(pawns: int) -> Array:
    """By rank and file: the ways to place so many pawns with the leading one lower down that file."""
    ways = _CHOOSE[_PAWN_NUMBERS, pawns - 1].reshape(8, 8) * (_RANKS > 0).reshape(8, 8)
    return np.cumsum(ways, axis=0) - ways


class _Cursor:
    def __init__(self, data: Array) -> None:
        self.data, self.at = data, 0

    def take(self, number: int, dtype: str = "u1") -> Array:
        taken = np.frombuffer(self.data, dtype, number, self.at)
        self.at += taken.nbytes
        return taken

    def number(self, size: int = 1) -> int:
        return int.from_bytes(self.take(size).tobytes(), "little")

    def align(self, size: int) -> None:
        self.at += -self.at % size


@dataclass
class _Section:
    pieces: list[int]
    file: int
    order: list[int]  # of the first group among the factors, and of the other side's pawns if both have some
    groups: list[int] = field(default_factory=list)
    factors: dict[int, int] = field(default_factory=dict)
    maps: dict[int, Array] = field(default_factory=dict)

    def read_code(self, cursor: _Cursor) -> None:
        positions, self.flags = self._form_groups(), cursor.number()
        self.marks = self.blocks = self.spare_blocks = self.block_bits = 0
        if self.flags & _CONSTANT:
            self.constant = cursor.number()
            return
        self.block_bits, self.span_bits, self.spare_blocks = cursor.take(3).tolist()
        self.blocks, longest, self.shortest = cursor.number(4), cursor.number(), cursor.number()
        if not 0 < self.shortest <= longest <= 32 or not 0 < self.span_bits < 32 or self.block_bits > 16:
            raise ValueError("its code can't be read")
        self.marks = -(-positions >> self.span_bits)
        # The code is canonical: by length, the first symbol and its code, which is set flush left in 32 bits.
        self.first_symbols = cursor.take(longest - self.shortest + 1, "<u2").astype(np.int64)
        codes = np.zeros_like(self.first_symbols)
        for length in reversed(range(len(codes) - 1)):
            codes[length] = (codes[length + 1] + self.first_symbols[length] - self.first_symbols[length + 1]) // 2
        self.first_codes = codes << 32 - np.arange(self.shortest, longest + 1)
        low, middle, high = cursor.take(3 * cursor.number(2)).reshape(-1, 3).T.astype(np.int64)
        cursor.align(2)
        left, right = low | (middle & 15) << 8, middle >> 4 | high << 4
        pairs, sizes = np.flatnonzero(right != _NO_SYMBOL), np.ones_like(left)
        while (sizes[pairs] != (sums := sizes[left[pairs]] + sizes[right[pairs]])).any():
            sizes[pairs] = sums
            if sums.max() > 1 << 16:
                raise ValueError("a symbol holds itself")
        self.symbols = np.column_stack([left, right, sizes])

    def _form_groups(self) -> int:
        """Return the number of positions."""
        self.pawns = self.pieces[0] & 7 == 1
        self.groups = [1 if self.pawns else 3 if sum(self.pieces.count(piece) == 1 for piece in self.pieces) > 2 else 2]
        for index in range(self.groups[0], len(self.pieces)):
            if self.pieces[index] == self.pieces[index - 1]:
                self.groups[-1] += 1
            else:
                self.groups.append(1)
        first = self.groups[0]
        ways = [_placements_below(first)[7, self.file] if self.pawns else _placements(first).max() + 1]
        for group, size in enumerate(self.groups[1:], 1):
            ways.append(_CHOOSE[(48 if group < len(self.order) else 64) - sum(self.groups[:group]), size])
        others, positions = count(len(self.order)), 1
        for place in range(len(ways)):
            group = self.order.index(place) if place in self.order else next(others)
            self.factors[group], positions = positions, positions * int(ways[group])
        return positions

    def indexes(self, squares: Array) -> Array:
        """`squares` has a row for each of the pieces. Of several leading pawns, the one that leads comes first."""
        squares, first = squares ^ 7 * (_FILES[squares[0]] > 3), self.groups[0]
        if self.pawns:
            others = np.sort(_PAWN_NUMBERS[squares[1:first]], axis=0)
            index = _placements_below(first).take(squares[0]) + _combination(others)
        else:
            squares ^= 56 * (_RANKS[squares[0]] > 3)
            squares = np.where(_first_off_diagonal(squares[:first]) > 0, 8 * _FILES[squares] + _RANKS[squares], squares)
            index = _placements(first)[tuple(squares[:first])]
        index = index * self.factors[0]
        for group, size in enumerate(self.groups[1:], 1):
            own = np.sort(squares[first : first + size], axis=0)
            taken = (squares[:first, None] < own).sum(axis=0) + 8 * (group < len(self.order))
            index, first = index + _combination(own - taken) * self.factors[group], first + size
        return index


def _combination(ascending: Array) -> Array:
    return _CHOOSE[ascending, 1 + np.arange(len(ascending))[:, None]].sum(axis=0)


class Table:
    """Damage shows as a ValueError or an IndexError."""

    def __init__(self, path: Path) -> None:
        cursor = _Cursor(np.asarray(np.memmap(path, np.uint8, "r")))
        if len(cursor.data) % 64 != 16 or cursor.take(4).tobytes() != _MAGIC[path.suffix]:
            raise ValueError(f"{path.name} is cut off, or is not a Syzygy table")
        one, other = path.stem.split("v")
        self._symmetric, self._is_dtz = one == other, path.suffix == ".rtbz"
        self._sides = 2 if cursor.number() & 1 and not self._is_dtz else 1
        self._sections: list[_Section] = []
        for file in range(4 if "P" in path.stem else 1):
            order, pieces = cursor.take(1 + ("P" in one and "P" in other)), cursor.take(len(one + other))
            for shift in (0, 4)[: self._sides]:
                self._sections.append(_Section((pieces >> shift & 15).tolist(), file, (order >> shift & 15).tolist()))
        cursor.align(2)
        for section in self._sections:
            section.read_code(cursor)
        for section in (section for section in self._sections if self._is_dtz and section.flags & _MAPPED):
            size = 2 if section.flags & _WIDE_MAP else 1
            cursor.align(size)
            section.maps = {outcome: cursor.take(cursor.number(size), f"<u{size}") for outcome in _MAPPED_OUTCOMES}
        cursor.align(2)
        marks = [cursor.take(3 * section.marks, "<u2").reshape(-1, 3) for section in self._sections]
        lengths = [cursor.take(section.blocks + section.spare_blocks, "<u2") for section in self._sections]
        blocks = []
        for section in self._sections:
            cursor.align(64)
            blocks.append(cursor.data[cursor.at :])
            cursor.at += section.blocks << section.block_bits
        self._stored = list(zip(marks, lengths, blocks, strict=True))

    def outcomes(self, boards: Array) -> Array:
        """From -2 to 2, for positions of one material. Where a capture is best, it may be lower than the truth."""
        found = np.empty(boards.shape[1])
        for _, which, values in self._values(boards):
            found[which] = values - 2
        return found

    def plies(self, boards: Array, outcomes: Array) -> Array:
        """Those before the next capture, pawn move or mate, and -1 where the table has only the other side to move."""
        found = np.full(boards.shape[1], -1)
        for section, which, values in self._values(boards):
            own = outcomes[which]
            for outcome, mapped in section.maps.items():
                values[own == outcome] = mapped[values[own == outcome]]
            in_plies = section.flags & ((own == 2) * _WINS_IN_PLIES + (own == -2) * _LOSSES_IN_PLIES)
            found[which] = np.where(in_plies, values, 2 * values)
        return found

    def _values(self, boards: Array) -> Iterator[tuple[_Section, Array, Array]]:
        first, black = self._sections[0], bb.black_to_move(boards)
        theirs = sorted(piece & 7 for piece in first.pieces if piece & _BLACK)
        counts = np.bitwise_count(boards[: bb.BLACK, 0] & boards[bb.BLACK, 0])
        ours = (1 + np.arange(bb.BLACK)).repeat(counts).tolist()
        swapped = black if self._symmetric else np.full(len(black), int(ours != theirs))
        side, file = black ^ swapped, 0
        if first.pawns:
            file = _FILES[_squares(boards, first.pieces[: first.groups[0]], swapped)[0]]
            file = np.minimum(file, 7 - file)
        for number, section in enumerate(self._sections):
            stored_side = section.flags & _BLACK_TO_MOVE if self._is_dtz else number % self._sides
            right_side = (side == stored_side) | (self._symmetric and not first.pawns)
            if not len(which := np.flatnonzero(right_side & (file == section.file))):
                continue
            if section.flags & _CONSTANT:
                yield section, which, np.full(len(which), 0 if self._is_dtz else section.constant)
                continue
            indexes = section.indexes(_squares(boards.take(which, axis=1), section.pieces, swapped[which]))
            marks, lengths, blocks = self._stored[number]
            bits = section.span_bits, section.block_bits, section.shortest
            code = section.first_symbols, section.first_codes, section.symbols
            yield section, which, _decode(indexes, marks, lengths, blocks, *bits, *code)


def _squares(boards: Array, pieces: list[int], swapped: Array) -> Array:
    """A row for each piece, as the table sees the board."""
    squares = np.empty((len(pieces), boards.shape[1]), np.int64)
    for index, piece in enumerate(pieces):
        if index == 0 or piece != pieces[index - 1]:
            left = boards[(piece & 7) - 1] & np.where(swapped ^ piece >> 3, boards[bb.BLACK], ~boards[bb.BLACK])
        squares[index], left = bb.lowest(left) ^ 56 * swapped, left & left - bb.ONE
    leading = squares[: pieces.count(pieces[0]) if pieces[0] & 7 == 1 else 0]
    leading[:] = np.take_along_axis(leading, np.argsort(-_PAWN_NUMBERS[leading], axis=0), axis=0)
    return squares


@partial(compiled, boundscheck=True)
def _decode(
    indexes: Array,
    marks: Array,
    lengths: Array,
    blocks: Array,
    span_bits: int,
    block_bits: int,
    shortest: int,
    first_symbols: Array,
    first_codes: Array,
    symbols: Array,
) -> Array:
    """A mark gives the block, and the place in it, of the index in the middle of its span."""
    values = np.empty_like(indexes)
    for number, index in enumerate(indexes):
        span = index >> span_bits
        block = np.int64(marks[span, 0]) + (np.int64(marks[span, 1]) << 16)
        skip = marks[span, 2] + index - (span << span_bits) - (1 << span_bits - 1)
        while skip < 0:
            block -= 1
            skip += lengths[block] + 1
        while skip > lengths[block]:
            skip -= lengths[block] + 1
            block += 1

        at, bits, held = block << block_bits, 0, 0
        while True:
            while held < 32:
                at, bits, held = at + 1, bits << 8 | blocks[at], held + 8
            code, extra = bits >> held - 32, 0
            while code < first_codes[extra]:
                extra += 1
            symbol = first_symbols[extra] + (code - first_codes[extra] >> 32 - shortest - extra)
            if skip < symbols[symbol, 2]:
                break
            skip, held = skip - symbols[symbol, 2], held - shortest - extra
            bits &= (1 << held) - 1

        while symbols[symbol, 1] != _NO_SYMBOL:
            left = symbols[symbol, 0]
            symbol, skip = (left, skip) if skip < symbols[left, 2] else (symbols[symbol, 1], skip - symbols[left, 2])
        values[number] = symbols[symbol, 0]
    return values
