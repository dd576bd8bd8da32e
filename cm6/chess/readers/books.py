"""Opening books, merged by position: Polyglot files, Lichess's openings TSV and PGN repertoires."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cm6.chess.readers.games import Unusable, checked_tokens, read_move, start_position
from cm6.chess.readers.pgn import GameText
from cm6.chess.readers.splitter import split_games
from cm6.chess.readers.streams import ADVICE, UNDECODED, read_lines
from cm6.chess.readers.tally import Tally
from cm6.errors import UserError, needing_extra
from cm6.reading import content_suffix

with needing_extra("chess"):
    import chess
    import chess.polyglot

SUFFIXES = (".bin", ".tsv", ".pgn")

_POLYGLOT_ENTRY_BYTES = 16


@dataclass
class BookPosition:
    """A position, the first line of play that reached it, and every move that any book gives in it."""

    file: Path
    game: int  # which line or repertoire of the file, from 1; 0 in a Polyglot book
    start_fen: str
    history: tuple[chess.Move, ...]
    moves: set[chess.Move] = field(default_factory=set)


Book = dict[int, BookPosition]  # by Polyglot key


def read_books(paths: Sequence[Path], encoding: str = "utf-8", tally: Tally | None = None) -> Book:
    """`tally` is told of the text between a repertoire's games."""
    book: Book = {}
    tally = tally or Tally()
    for path in paths:
        suffix = content_suffix(path)
        if suffix not in SUFFIXES:
            raise UserError(f"{path}: a book's name must end in {', '.join(SUFFIXES)}, which says how to read it.")
        empty = True
        for key, position in _polyglot_positions(path) if suffix == ".bin" else _text_positions(path, encoding, tally):
            book.setdefault(key, position).moves.update(position.moves)
            empty = False
        if empty:
            raise UserError(
                f"{path} has no book move that can be reached from the start position. Leave this book out."
            )
    return book


def _text_positions(path: Path, encoding: str, tally: Tally) -> Iterator[tuple[int, BookPosition]]:
    lines = read_lines(path, encoding)
    is_table = content_suffix(path) == ".tsv"
    texts = _tsv_lines(path, lines) if is_table else split_games(lines, str(path), tally.note_heading)
    for game, text in enumerate(texts, 1):
        try:
            start = start_position(text)
            fen = start.fen()
            for board, move in _variations(text, start):
                yield chess.polyglot.zobrist_hash(board), BookPosition(path, game, fen, tuple(board.move_stack), {move})
        except Unusable as error:
            remedy = f"Here {ADVICE}" if UNDECODED in str(error) else "Fix that line of the book, or remove it"
            raise UserError(f"{path}, line {text.line}: {error}. {remedy}.") from error


def _tsv_lines(path: Path, lines: Iterator[str]) -> Iterator[GameText]:
    column = None
    rows = csv.reader(lines, delimiter="\t", strict=True)
    try:
        for row in rows:
            names = [cell.strip().lower() for cell in row]
            if "pgn" in names:
                column = names.index("pgn")
            elif column is not None and any(names):
                if column >= len(row):
                    raise csv.Error("the row ends before the pgn column")
                yield GameText(str(path), rows.line_num, "", row[column])
    except csv.Error as error:
        raise UserError(f"{path}, line {rows.line_num}: {error}. Fix that row, or remove it.") from error
    if column is None:
        raise UserError(f"{path} has no column named pgn. Save it with a header row and with tabs between the columns.")


def _variations(text: GameText, board: chess.Board) -> Iterator[tuple[chess.Board, chess.Move]]:
    """Every move of every variation, with the position before it. What follows a null move is not theory."""
    outer: list[chess.Board] = []
    for _, kind, token in checked_tokens(text):
        if kind == "open":
            if not board.move_stack:
                raise Unusable("unbalanced_variation", "a variation comes before any move")
            outer.append(board)
            board = board.copy()
            board.pop()
        elif kind == "close":
            board = outer.pop()
        elif kind in ("move", "doubtful"):  # A book has no forfeits.
            move = read_move(board, token)
            if move and all(board.move_stack):
                yield board, move
            board.push(move)


def _polyglot_positions(path: Path) -> Iterator[tuple[int, BookPosition]]:
    """A Polyglot book holds hashes of positions, so they are found by playing its moves from the start."""
    if path.stat().st_size % _POLYGLOT_ENTRY_BYTES:
        raise UserError(f"{path} is not a Polyglot book: its size is not a multiple of 16 bytes. Download it again.")
    with chess.polyglot.open_reader(path) as reader:
        found = _walk(path, reader, try_replies=False)
        if 2 * len(found) < len({entry.key for entry in reader if entry.weight}):
            # Most of it is out of reach: a book for one colour, which lists no moves for the other.
            found = _walk(path, reader, try_replies=True)
    yield from found.items()


def _walk(path: Path, reader: chess.polyglot.MemoryMappedReader, try_replies: bool) -> Book:
    found: Book = {}
    seen = set()
    lines: deque[tuple[tuple[chess.Move, ...], chess.Board, Sequence[chess.Move]]] = deque()

    def visit(board: chess.Board, history: tuple[chess.Move, ...], after_book_move: bool) -> None:
        key = chess.polyglot.zobrist_hash(board)
        if key in seen:
            return
        moves = [entry.move for entry in reader.find_all(board)] if reader.get(key) else []
        if moves:
            found[key] = BookPosition(path, 0, chess.STARTING_FEN, history, set(moves))
        if moves or (try_replies and after_book_move):
            seen.add(key)
            lines.append((history, board.copy(stack=False), moves))

    visit(chess.Board(), (), after_book_move=True)
    while lines:
        history, board, moves = lines.popleft()
        for move in moves or list(board.legal_moves):
            board.push(move)
            visit(board, (*history, move), after_book_move=bool(moves))
            board.pop()
    return found
