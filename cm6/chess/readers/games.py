"""Replays one game's text with python-chess, or says why it can't be used."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cm6.chess.context import NO_EVAL, NO_RESULT
from cm6.chess.readers.bitboards import words_of
from cm6.chess.readers.clocks import names_a_clock, seconds_left
from cm6.chess.readers.lines import NOT_KNOWN, Line, counters_of
from cm6.chess.readers.pgn import GameText, tokens
from cm6.chess.readers.spelling import DOUBLE_FORFEIT, centipawns, has_unreadable_eval, result_at_end, standard
from cm6.errors import needing_extra

with needing_extra("chess"):
    import chess

_STANDARD = ("", "standard", "chess", "classical", "normal", "from position")
_USUAL_START = words_of(chess.Board()), counters_of(chess.Board())
_RATING = re.compile(
    r"""
    [(\[~?*\s]* (?: (?P<thousands>[1-3]) [.,'\s] (?P<rest>\d{3}) | 0* (?P<whole>[1-9]\d{0,4}) ) (?:[.,]\d*)?
    (?: [()\]?*\s] | [A-Za-z.] | (?<=[Pp])\d{1,2} | /\d{1,2} )*+  # provisional, estimated, or whose it is
    """,
    re.VERBOSE,
)
_NO_RATING = re.compile(r"[\W0]*|unrated|unr\.?|unknown|none|null|n/?a|nr", re.IGNORECASE)
_RATING_TAGS = {"whiteelo": ("whiterating", "whiteuscf"), "blackelo": ("blackrating", "blackuscf")}  # and their like

Doubts = dict[str, str]  # of one game: what is in it and went unread, by reason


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
    has_clocks: bool


def read_start(text: GameText) -> Start:
    fen = _start_fen(text)
    board = read_fen(fen) if fen else None
    position = (words_of(board), counters_of(board)) if board else _USUAL_START
    control, has_clocks, _ = text.timing
    return Start(*position, ratings_of(text), control.seconds if control and has_clocks else NOT_KNOWN, has_clocks)


def doubts_of(text: GameText, start: Start) -> Doubts:
    """Those that show without a replay."""
    doubts = dict(text.timing.doubts)
    for (tag, alike), rating in zip(_RATING_TAGS.items(), start.ratings, strict=True):
        for name in (tag, *alike) if rating == NOT_KNOWN else ():
            if not _NO_RATING.fullmatch(value := text.tags.get(name, "").strip()):
                why = "is no rating" if name == tag else f"is in the tag {name}, and only {tag} is read"
                doubts.setdefault("rating", f"{value[:40]!r} {why}")
    if len(_results(text)) > 1:
        doubts["result"] = f"the Result tag is {text.tags['result'][:40]!r}, and the moves end otherwise"
    return doubts


def result_of(text: GameText) -> int:
    """White's."""
    return results.pop() if len(results := _results(text)) == 1 else NO_RESULT


def _results(text: GameText) -> set[int]:
    tag, ending = text.tags.get("result", "")[:40], text.movetext.rstrip()[-10:]
    return {result_at_end(tag), result_at_end(tag if tag and ending.endswith(f" {tag}") else ending)} - {NO_RESULT}


def replay(text: GameText, doubts: Doubts | None = None) -> tuple[Line, bool]:
    """The main line, with its comments' numbers, and whether a null move cut it short. This adds to `doubts`."""
    start = read_start(text)
    line, clocks, cut = Line(start_position(text), start.ratings), [start.seconds] * 2, False
    board, latest_eval, doubts = line.board, NO_EVAL, {} if doubts is None else doubts
    for kind, token in _main_line(text):
        if kind == "move":
            move = read_move(board, token)
            if cut := not move:
                break
            clock, clocks[board.turn] = clocks[board.turn], NOT_KNOWN
            line.play(move, clock, latest_eval)
            latest_eval = NO_EVAL
        elif kind == "doubtful":
            raise Unusable("unclear_result", f"the last {token} may be castling or a double forfeit. Add the result")
        else:
            if (left := seconds_left(token)) is None and names_a_clock(token):
                doubts.setdefault("clock", f"{token[:60]!r} has no clock as h:mm:ss or m:ss")
            elif left is not None and line.plies and start.has_clocks:
                clocks[not board.turn] = left
            if has_unreadable_eval(token):
                doubts.setdefault("eval", f"{token[:60]!r} has no evaluation as 0.24 or #-3")
            elif line.plies and (found := centipawns(token)) is not None:
                latest_eval = found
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
        return board.parse_san(standard(token))
    except ValueError as error:
        number = f"{board.fullmove_number}{'.' if board.turn else '...'}"
        if isinstance(error, chess.InvalidMoveError):
            raise Unusable("unreadable_move", f"{token[:20]!r} at {number} is not a move in English SAN") from error
        raise Unusable("illegal_move", f"{number} {token} is illegal or ambiguous") from error


def checked_tokens(text: GameText) -> Iterator[tuple[int, str, str]]:
    """Moves, comments and brackets as (depth of variation, kind, text), with the brackets known to match.

    A last 0-0 that may be either a move or the result is of the kind doubtful.
    """
    depth, ended = 0, False
    for kind, token in _with_double_forfeit(text):
        depth += (kind == "open") - (kind == "close")
        if kind == "unclosed":
            raise Unusable("unclosed_comment", f"the {{ in line {text.line_of(token)} is never closed")
        if depth < 0:
            raise Unusable("unbalanced_variation", "a ) closes nothing")
        if kind in ("move", "doubtful") and ended:
            raise Unusable("unreadable_move", f"{token[:20]!r} comes after the result")
        if kind == "result":
            ended = depth == 0
        else:
            yield depth, kind, token
    if depth:
        raise Unusable("unbalanced_variation", "a ( is never closed")


def _with_double_forfeit(text: GameText) -> list[tuple[str, str]]:
    """The tokens. If the last is 0-0, the Result tag or a move number must say whether that is castling."""
    found = list(tokens(text.movetext))
    last = next((index for index in reversed(range(len(found))) if found[index][0] != "comment"), None)
    if last is not None and DOUBLE_FORFEIT.fullmatch(token := found[last][1]):
        result = text.tags.get("result", "").strip()
        if DOUBLE_FORFEIT.fullmatch(result):
            found[last] = "result", token
        elif result in ("", "*", "?") and not text.movetext.rpartition(token)[0].rstrip().endswith((".", "…")):
            found[last] = "doubtful", token
    return found


def _main_line(text: GameText) -> Iterator[tuple[str, str]]:
    return ((kind, token) for depth, kind, token in checked_tokens(text) if depth == 0 and kind != "close")


def ratings_of(text: GameText) -> tuple[int, int]:
    return _rating(text.tags.get("whiteelo", "")), _rating(text.tags.get("blackelo", ""))


@lru_cache(maxsize=8192)
def _rating(tag: str) -> int:
    if len(tag) > 40 or not (rating := _RATING.fullmatch(tag)):
        return NOT_KNOWN
    return int(rating["whole"] or rating["thousands"] + rating["rest"])
