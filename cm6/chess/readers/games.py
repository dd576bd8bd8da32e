"""Replays one game's text with python-chess, or says why it can't be used."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import chess

from cm6.chess.readers.bitboards import words_of
from cm6.chess.readers.lines import NOT_KNOWN, Line, counters_of
from cm6.chess.readers.pgn import GameText, seconds_left, tokens

_STANDARD = ("", "standard", "chess", "classical", "normal", "from position")
_FIGURINES = str.maketrans("♔♕♖♗♘♚♛♜♝♞", "KQRBN" * 2, "♙♟")
_USUAL_START = words_of(chess.Board()), counters_of(chess.Board())
_BASE_TIME = re.compile(r"(?:\d+/)?(\d{1,7})(?:[+:]|$)")
_RATING = re.compile(r"\s*([1-9]\d{0,4})(?:\.\d*)?\s*")


class Unusable(Exception):
    """A game that must be skipped. `reason` is the key that it is counted under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Start(NamedTuple):
    """What a game's tags say of its first position and its players."""

    words: tuple[int, ...]
    counters: tuple[int, int]
    ratings: tuple[int, int]
    seconds: float  # on each clock


def read_start(text: GameText) -> Start:
    fen = _start_fen(text)
    board = read_fen(fen) if fen else None
    position = (words_of(board), counters_of(board)) if board else _USUAL_START
    base_time = _BASE_TIME.match(text.tags.get("timecontrol", ""))
    seconds = float(base_time[1]) if base_time and "%clk" in text.movetext else NOT_KNOWN
    return Start(*position, ratings_of(text), seconds)


def replay(text: GameText) -> tuple[Line, bool]:
    """The main line, with ratings and clocks, and whether a null move cut it short."""
    start = read_start(text)
    line, clocks, cut = Line(start_position(text), start.ratings), [start.seconds] * 2, False
    board = line.board
    for kind, token in _main_line(text):
        if kind == "move":
            move = read_move(board, token)
            if cut := not move:
                break
            clock, clocks[board.turn] = clocks[board.turn], NOT_KNOWN
            line.play(move, clock)
        elif line.plies and (left := seconds_left(token)) is not None:
            clocks[not board.turn] = left
    if not line.plies:
        raise Unusable("no_moves", "the game has no moves")
    return line, cut


def start_position(text: GameText) -> chess.Board:
    fen = _start_fen(text)
    return read_fen(fen) if fen else chess.Board()


def _start_fen(text: GameText) -> str:
    variant = text.tags.get("variant", "")
    if variant.strip().lower() not in _STANDARD:
        raise Unusable("variant", f"the variant is {variant[:40]!r}")
    return text.tags.get("fen", "").strip()


def read_fen(fen: str) -> chess.Board:
    """A legal position of standard chess."""
    try:
        board = chess.Board(fen)
    except ValueError as error:
        raise Unusable("invalid_position", f"the FEN {fen!r} can't be read") from error
    if board.has_chess960_castling_rights():
        raise Unusable("variant", "the FEN has Chess960 castling rights")
    # Position editors often leave rights in a FEN that the position doesn't allow.
    board.castling_rights = board.clean_castling_rights()
    if board.status() & chess.STATUS_INVALID_EP_SQUARE:
        board.ep_square = None
    if not board.is_valid():
        raise Unusable("invalid_position", f"the FEN {fen!r} is not a legal position")
    return board


def read_move(board: chess.Board, token: str) -> chess.Move:
    """A legal move or the null move."""
    try:
        return board.parse_san(token if token.isascii() else token.translate(_FIGURINES))
    except ValueError as error:
        number = f"{board.fullmove_number}{'.' if board.turn else '...'}"
        if isinstance(error, chess.InvalidMoveError):
            raise Unusable("unreadable_move", f"{token[:20]!r} at {number} is not a move in English SAN") from error
        raise Unusable("illegal_move", f"{number} {token} is illegal or ambiguous") from error


def checked_tokens(text: GameText) -> Iterator[tuple[int, str, str]]:
    """Moves, comments and brackets as (depth of variation, kind, text), with the brackets known to match."""
    depth, ended = 0, False
    for kind, token in tokens(text.movetext):
        depth += (kind == "open") - (kind == "close")
        if kind == "unclosed":
            raise Unusable("unclosed_comment", f"the {{ in line {text.line_of(token)} is never closed")
        if depth < 0:
            raise Unusable("unbalanced_variation", "a ) closes nothing")
        if kind == "move" and ended:
            raise Unusable("unreadable_move", f"{token[:20]!r} comes after the result")
        if kind == "result":
            ended = depth == 0
        else:
            yield depth, kind, token
    if depth:
        raise Unusable("unbalanced_variation", "a ( is never closed")


def _main_line(text: GameText) -> Iterator[tuple[str, str]]:
    return ((kind, token) for depth, kind, token in checked_tokens(text) if depth == 0 and kind != "close")


def ratings_of(text: GameText) -> tuple[int, int]:
    white, black = (_RATING.fullmatch(text.tags.get(tag, "")) for tag in ("whiteelo", "blackelo"))
    return int(white[1]) if white else NOT_KNOWN, int(black[1]) if black else NOT_KNOWN
