"""Theory states: positions whose ties come from a book, a mate in one or a tablebase.

A theory row must look like a row from a game, or the model would learn to treat it as a world of its own.
So each has a real line of play behind it, and the ratings and the clock of an ordinary state of its source.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cm6.chess import context, packed
from cm6.chess.context import BOOK, EXACT, PHASES, SOURCES, TARGETS
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.prepare.scan import Scan
from cm6.chess.prepare.states import Handles, Scratch, first_of_each, hashes_of, inputs_of, keys_of, new_states
from cm6.chess.readers.books import Book, BookPosition
from cm6.chess.readers.encoder import decode_boards
from cm6.chess.readers.lines import Line, target_of, with_next
from cm6.chess.readers.moves import legal_moves, mating_moves
from cm6.chess.readers.tablebases import Tablebases, random_position
from cm6.errors import needing_extra
from cm6.hashing import mix
from cm6.parallel import Workers
from cm6.types import Array

with needing_extra("chess"):
    import chess

POOLS = ("mates", "game_endgames", "random_endgames", "book")  # A position in several belongs to the first.

_BATCH = 512
_NO_SOURCE = SOURCES  # of a state that didn't come from a game
_DONORS = 20_000

_Labelled = tuple[Array, list[Array]]  # states, and the ties of each

_tablebases = cache(Tablebases)  # A worker opens the tables once.


@dataclass(frozen=True)
class Theory:
    states: Handles  # Any prefix is a fair choice. A state's precedence is its pool's index.
    ties: dict[int, Array]  # by place


@dataclass(frozen=True)
class _Pool:
    name: str
    size: int
    jobs: Iterable[Callable[[], _Labelled]]


def gather_theory(
    scan: Scan, book: Book, files: Sequence[Path], budget: int, recipe: Recipe, scratch: Scratch, workers: Workers
) -> Theory:
    """At most `budget` states, in equal parts from each pool. What a small pool can't fill goes to the larger ones."""
    pools = sorted(_pools(scan, book, files, recipe, scratch), key=lambda pool: pool.size)
    ordinary = {source: scratch.read(scan.ordinary[source].place[:_DONORS]) for source in recipe.sources}
    donors = {source: _players_by_phase(states) for source, states in ordinary.items()}
    parts, positions, ties = [], [np.zeros(0, np.uint64)], dict[int, Array]()
    for done, pool in enumerate(pools):
        wanted = min(pool.size, (budget - len(ties)) // (len(pools) - done))
        for states, their_ties in _take(pool, wanted, workers):
            positions.append(states["position"].copy())
            _deal(states, mix(positions[-1], recipe.seed), donors)
            keys, places = keys_of(hashes_of(states["context"])[1], recipe.seed), scratch.append(states)
            parts.append(Handles(keys, np.full(len(states), POOLS.index(pool.name), np.uint64), places))
            ties.update(zip(places.tolist(), their_ties, strict=True))
    found = Handles.joined(parts)
    return Theory(found[first_of_each(np.concatenate(positions), found.precedence)], ties)


def _pools(scan: Scan, book: Book, files: Sequence[Path], recipe: Recipe, scratch: Scratch) -> Iterator[_Pool]:
    mates = scratch.chunks(scan.mates, 4 * _BATCH)
    yield _Pool("mates", len(scan.mates), (partial(_label_mates, states) for states in mates))

    keys = np.array(list(book), np.uint64)
    keys = keys[recipe.shard_of(keys) == recipe.part[0]]
    chosen = [book[key] for key in keys[np.argsort(mix(keys, recipe.seed))].tolist()]
    batches = (chosen[start : start + _BATCH] for start in range(0, len(chosen), _BATCH))
    yield _Pool("book", len(chosen), (partial(_label_book, positions, files) for positions in batches))

    if recipe.syzygy is not None:
        jobs = (partial(_label_endgames, states, recipe.syzygy) for states in scratch.chunks(scan.endgames, 2 * _BATCH))
        yield _Pool("game_endgames", len(scan.endgames), jobs)
        # Many random positions teach nothing, so try more of them than are wanted.
        first, step = recipe.part
        every = range(first, 4 * recipe.random_endgames + _BATCH, step)
        tries = (every[start : start + _BATCH] for start in range(0, len(every), _BATCH))
        jobs = (partial(_label_random, numbers, recipe.syzygy, recipe.seed, len(files)) for numbers in tries)
        yield _Pool("random_endgames", recipe.own_share(recipe.random_endgames), jobs)


def _take(pool: _Pool, wanted: int, workers: Workers) -> Iterator[_Labelled]:
    if wanted == 0:
        return
    progress = tqdm(desc=pool.name.replace("_", " "), total=wanted, unit=" states", disable=None)
    with progress, closing(workers.run(pool.jobs)) as results:
        for states, ties in results:
            yield states[:wanted], ties[:wanted]
            progress.update(min(wanted, len(states)))
            if (wanted := wanted - len(states)) <= 0:
                return


def _players_by_phase(states: Array) -> list[Array]:
    """Those of all phases stand in for a phase that has none."""
    everyone = states["context"][:, packed.PLAYERS]
    by_phase = (everyone[states["phase"] == phase] for phase in range(len(PHASES)))
    return [players if len(players) else everyone for players in by_phase]


def _deal(states: Array, draws: Array, donors: dict[int, list[Array]]) -> None:
    """Deal the states to the sources. Those without a game of that source borrow its players, in the same phase."""
    sources = np.array(list(donors))[draws % len(donors)]
    for source in donors:
        for phase, players in enumerate(donors[source]):
            needy = (sources == source) & (states["source"] != source) & (states["phase"] == phase)
            states["context"][needy, packed.PLAYERS] = players[draws[needy] // SOURCES % len(players)]
    states["source"] = sources


def _label_book(positions: list[BookPosition], files: Sequence[Path]) -> _Labelled:
    lines = []
    for position in positions:
        lines.append(Line(chess.Board(position.start_fen)))
        for move in position.history:
            lines[-1].play(move)
    states = _final_states(lines)
    states["origin"]["file"] = [files.index(position.file) for position in positions]
    states["origin"]["game"] = [position.game for position in positions]
    return _with_ties(states, [_targets(position.moves) for position in positions], BOOK)


def _label_mates(states: Array) -> _Labelled:
    return _label_exact(states, mating_moves(decode_boards(inputs_of(states))).by_position(len(states)))


def _label_endgames(states: Array, syzygy: Path) -> _Labelled:
    return _label_exact(states, _tablebases(syzygy).best(decode_boards(inputs_of(states))).by_position(len(states)))


def _label_exact(states: Array, ties: list[Array]) -> _Labelled:
    """A position in which every move ties teaches nothing."""
    legal = np.bincount(legal_moves(decode_boards(inputs_of(states))).position, minlength=len(states))
    useful = [index for index, tied in enumerate(ties) if 0 < len(tied) < legal[index]]
    return _with_ties(states[useful], [ties[index] for index in useful], EXACT)


def _label_random(numbers: range, syzygy: Path, seed: int, file: int) -> _Labelled:
    endings = _tablebases(syzygy).endings
    states = _final_states([_random_line(endings, random.Random(f"{seed}:{number}")) for number in numbers])
    states["origin"]["file"], states["origin"]["game"] = file, numbers
    return _label_endgames(states, syzygy)


def _random_line(endings: list[str], rng: random.Random) -> Line:
    """Enough moves from a random position to fill the history, none of which changes the material."""
    while True:
        line = Line(random_position(rng.choice(endings), rng))
        board = line.board
        board.halfmove_clock = rng.randrange(20)
        while quiet := _quiet_moves(board):
            line.play(rng.choice(quiet))
            if len(line.plies) >= context.HISTORY_MOVES:
                if board.is_repetition(2):
                    break
                return line


def _quiet_moves(board: chess.Board) -> list[chess.Move]:
    moves = board.generate_legal_moves(to_mask=chess.BB_ALL ^ board.occupied)
    return [move for move in moves if not move.promotion and not (board.ep_square and board.is_en_passant(move))]


def _final_states(lines: list[Line]) -> Array:
    """The position at the end of each line, as yet without a target."""
    played, last_plies = with_next(lines)
    states = new_states(played)[0][last_plies]
    states["source"] = _NO_SOURCE
    return states


def _targets(moves: Iterable[chess.Move]) -> Array:
    return np.array(sorted(map(target_of, moves)), np.uint16)


def _with_ties(states: Array, ties: list[Array], kind: int) -> _Labelled:
    states["kind"] = kind
    states["y"] = np.array([targets[0] for targets in ties]).reshape(-1, TARGETS)
    return states, ties
