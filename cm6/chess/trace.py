"""`cm6 trace --fen`: the states that have a position."""

import numpy as np

from cm6.chess.context import POSITION_SLOTS, position_hashes
from cm6.chess.decisions import Decisions
from cm6.chess.readers.encoder import encode_next
from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.lines import Line
from cm6.data.curriculum import Curriculum
from cm6.errors import UserError
from cm6.types import Array


def require_chess(curriculum: Curriculum, flag: str) -> Decisions:
    if not isinstance(curriculum, Decisions) or not curriculum.is_chess:
        raise UserError(f"{flag} needs a curriculum from `cm6 prepare chess`. On this one, use --step or --state.")
    return curriculum


def chess_leaves(curriculum: Curriculum, flag: str) -> list[tuple[int, Decisions]]:
    """The curriculum itself, or a mix's parts, each with the id of its first state."""
    return [(first, require_chess(leaf, flag)) for first, leaf in curriculum.leaves()]


def states_with(curriculum: Curriculum, fen: str) -> Array:
    """Every state with this board, turn, castling and en passant, whatever its history, players and counters."""
    leaves = chess_leaves(curriculum, "--fen")
    if len(fen.split()) < 3:
        raise UserError("--fen needs the side to move and the castling rights too. Put the whole FEN in quotes.")
    try:
        x = encode_next([Line(read_fen(" ".join(fen.split()[:4])))]).x
    except Unusable as error:
        raise UserError(f"--fen: {error}. Give a position of standard chess.") from error
    found = []
    for first, leaf in leaves:
        ids = np.flatnonzero(leaf.may_have(position_hashes(x)))
        found.append(first + ids[(leaf.inputs(ids)[:, POSITION_SLOTS] == x[:, POSITION_SLOTS]).all(axis=1)])
    return np.concatenate(found)
