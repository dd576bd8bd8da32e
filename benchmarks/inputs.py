"""Generated inputs of any size. They are kept in data/benchmarks, which takes 11 GB and may be deleted at any time."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import chess
import chess.pgn
import zstandard

from benchmarks.job import CHECKOUT
from cm6.api.preparing import prepare_arrays
from cm6.audit.review import pass_audit
from cm6.chess.decisions import Wide
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.schedule import Order, paired_entries, stored_labels, summary
from cm6.data.opening import open_curriculum
from cm6.data.writer import seal, write_arrays
from cm6.files import atomic_folder
from cm6.types import Array, Rows

FULL_SIZE = Recipe([]).state_limit
TENTH_SIZE = FULL_SIZE // 10

_KEPT = CHECKOUT / "data" / "benchmarks"
_SMALL_SIZE = 10_000  # Few enough for the games' theory to fill its tenth.


def _games() -> Path:
    if not (folder := _KEPT / "games").exists():
        generate(folder, 1000, seed=0)
    return folder


def write_games(path: Path, states: int) -> None:
    """A packed PGN with more than so many different states: the same few games, under ever new ratings and endings."""
    with (_games() / "games.pgn").open() as file:
        boards = [game.end().board() for game in iter(lambda: chess.pgn.read_game(file), None)]
    games, plies = [], 0
    for board in (board for board in boards if board.ply() > 60):
        while board.legal_moves.count() < 20 and board.ply() > 40:
            board.pop()
        games.append((chess.Board().variation_san(board.move_stack), board.ply() + 3, _endings(board, 3)))
    with zstandard.open(path, "wt") as file:
        for turn in itertools.count():
            tags = f'[WhiteElo "{50 * (1 + turn % 80)}"]\n[BlackElo "{50 * (1 + turn // 80)}"]\n\n'
            for moves, length, endings in games:
                if plies > 1.1 * states:
                    return
                if ending := next(endings, None):
                    file.write(f"{tags}{moves}{ending} {('1-0', '0-1')[turn % 2]}\n\n")
                    plies += length


def _endings(board: chess.Board, plies: int) -> Iterator[str]:
    """Every line of so many plies."""
    for move in list(board.legal_moves):
        board.push(move)
        yield from (f" {move}{rest}" for rest in (_endings(board, plies - 1) if plies > 1 else [""]))
        board.pop()


def small_curriculum() -> Path:
    if not (folder := _KEPT / "small").exists():
        prepare_chess(Recipe([_games()], book=[_games() / "book.tsv"], max_states=_SMALL_SIZE), folder)
    return folder


def kept_arrays(name: str, rows: Rows, passes: int) -> Path:
    prepare_arrays(rows, _KEPT / name, passes=passes)
    return _KEPT / name


def curriculum_of(states: int) -> Path:
    """Copies of the small one's states, told apart by two unused slots. Each position thus has many states."""
    small, out = open_curriculum(small_curriculum()), _KEPT / str(states)
    assert isinstance(small, Wide)

    def chunks() -> Iterator[dict[str, Array]]:
        yield {f"val_{name}": getattr(small, f"val_{name}") for name in ("x", "y", "source", "phase", "unseen")}
        yield {"offsets": small.offsets[:1]}
        same = {name: getattr(small, name) for name in ("y", "source", "phase", "kind", "ties", "origin", "position")}
        for copy in range(states // len(small.x)):
            x = small.x.copy()
            x[:, 73:75] = divmod(copy, 400)
            yield same | {"x": x, "offsets": small.offsets[1:] + copy * len(small.ties)}

    if not out.exists():
        with atomic_folder(out) as folder:
            write_arrays(folder, chunks())
            labels, manifest = stored_labels(folder), small.manifest
            counts = {"states": len(labels.kind), "validation_states": len(small.val_y)}
            fields = summary(labels, Order()) | {"origin_files": manifest.origin_files}
            seal(folder, manifest.rows, paired_entries(labels, Order()), counts, 1, **fields)
            pass_audit(folder)
    return out
