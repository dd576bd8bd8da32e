"""Replays a game's text under the rules of chess, or says why it can't be used."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import chess

from cm6.readers.encoder import NOT_KNOWN, Line
from cm6.readers.pgn import GameText

_STANDARD = ("", "standard", "chess", "classical", "normal", "from position")
_FIGURINES = str.maketrans("♔♕♖♗♘♚♛♜♝♞", "KQRBN" * 2, "♙♟")
_CLOCK = re.compile(r"\[%clk\s+(\d{1,4}):(\d\d?):(\d\d?(?:\.\d+)?)")
_BASE_TIME = re.compile(r"(?:\d+/)?(\d{1,7})(?:[+:]|$)")
_RATING = re.compile(r"\s*([1-9]\d{0,4})(?:\.\d*)?\s*")


class Unusable(Exception):
    """A game that must be skipped. `reason` is the key that it is counted under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True)
class Game:
    line: Line
    cut_at_null_move: bool


def replay(text: GameText) -> Game:
    """The main line, with ratings and clocks."""
    line = Line(start_position(text), (_rating(text, "WhiteElo"), _rating(text, "BlackElo")))
    board = line.board
    # A comment gives the time left after its move. A state gets the time left before, which can't hint at the move.
    base_time = _BASE_TIME.match(text.tags.get("TimeControl", ""))
    has_clocks = any("%clk" in movetext for movetext in text.lines)
    clocks = [float(base_time[1]) if base_time and has_clocks else NOT_KNOWN] * 2
    cut = False
    for kind, token in _main_line(text):
        if kind == "move":
            move = read_move(board, token)
            if cut := not move:
                break
            clock, clocks[board.turn] = clocks[board.turn], NOT_KNOWN
            line.play(move, clock)
        elif line.plies and (left := _CLOCK.search(token)):
            clocks[not board.turn] = 3600 * int(left[1]) + 60 * int(left[2]) + float(left[3])
    if not line.plies:
        raise Unusable("no_moves", "the game has no moves")
    return Game(line, cut)


def start_position(text: GameText) -> chess.Board:
    variant = text.tags.get("Variant", "")
    if variant.strip().lower() not in _STANDARD:
        raise Unusable("variant", f"the variant is {variant!r}")
    fen = text.tags.get("FEN", "").strip()
    return read_fen(fen) if fen else chess.Board()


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
    for kind, token in text.tokens():
        depth += (kind == "open") - (kind == "close")
        if kind == "unclosed":
            raise Unusable("unclosed_comment", "a { is never closed")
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


def _rating(text: GameText, tag: str) -> int:
    match = _RATING.fullmatch(text.tags.get(tag, ""))
    return int(match[1]) if match else NOT_KNOWN
