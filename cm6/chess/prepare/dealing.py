"""Reads an input once for all its shards, and leaves each one's games in two files, as plain arrays of moves.

A game's moves choose its shard, so all its copies meet there.
"""

import fcntl
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from cm6 import __version__
from cm6.chess.context import TARGETS
from cm6.chess.prepare.played import GAME, Played, Reading
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.prepare.shards import made_beside, shard_flags
from cm6.chess.readers.batches import GameBatch
from cm6.chess.readers.bitboards import WORDS
from cm6.chess.readers.lines import Lines, ranges
from cm6.chess.readers.replayer import boards_along
from cm6.chess.readers.tally import Tally
from cm6.errors import UserError
from cm6.files import NoLocks, atomic_folder, json_text, lock, naming, read_json, write_json, writing
from cm6.hashing import key_of, mix
from cm6.parallel import Workers
from cm6.types import Array

_PLACE = 120  # bytes, of which the last are kept
_GAME = np.dtype(
    [("game", GAME), ("ratings", "<i8", 2), ("first_ply", "<i8"), ("start", "<u8", WORDS), ("place", f"S{_PLACE}")]
)
_PLY = np.dtype(
    [("clock", "<i4"), ("eval", "<i2"), ("move", "u1", TARGETS), ("fifty", "u1"), ("repeats", "u1"), ("wanted", "?")]
)
_KINDS = "games", "plies"
_TALLY = "tally.json"
_BATCH = 2000  # games

Deal = Callable[[Path, Sequence[int]], None]  # writes these shards' games into a folder


def shared_folder(recipe: Recipe, files: Sequence[Path], home: Path) -> Path | None:
    """Its name changes with the input and the flags. A pipe has none, since it can't be known again."""
    if not all(file.is_file() for file in files):
        return None
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    made_from = json_text([__version__, _GAME.descr, _PLY.descr, shard_flags(recipe), stamps])
    return home / f"dealt-{key_of(made_from):016x}"


def own_games(number: int, count: int, dealer: Deal, shared: Path | None, private: Path) -> Iterator[Reading]:
    """The first shard to come deals to all. One whose games have been used up there deals to itself alone."""
    if shared:
        with _one_at_a_time(shared):
            if not shared.exists():
                with atomic_folder(shared, same=lambda *_: True) as folder:
                    dealer(folder, range(1, count + 1))
                _note(
                    f"the games of the other shards are kept in {shared} until those shards are prepared in the same "
                    f"parent folder. If you won't prepare them there, remove that folder."
                )
    if not (shared and (shared / f"{number}.games").exists()):
        dealer(private, [number])
        shared = private
    return _readings(shared, number)


@contextmanager
def _one_at_a_time(shared: Path) -> Iterator[None]:
    """Where the lock fails, two shards only do the same work."""
    path = shared.with_name(f".{shared.name}.lock")
    with path.open("ab") as file:
        with suppress(NoLocks):
            if not lock(file):
                _note("waiting for another shard, which is reading the games for all the shards.")
                lock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _note(text: str) -> None:
    print(f"cm6: note: {text}", file=sys.stderr)


def clear_up(shared: Path, out: Path) -> None:
    """Remove the games of every shard that has been made, and the folder with the last of them."""
    for number in made_beside(out):
        for kind in _KINDS:
            (shared / f"{number}.{kind}").unlink(missing_ok=True)
    if not any(shared.glob("*.games")):
        shutil.rmtree(shared, ignore_errors=True)


def deal(
    batches: Iterable[GameBatch],
    play: Callable[[GameBatch], Played],
    recipe: Recipe,
    workers: Workers,
    folder: Path,
    numbers: Sequence[int],
) -> None:
    tally = Tally()
    with ExitStack() as stack, naming(folder):
        files = [[stack.enter_context(writing(folder / f"{number}.{kind}")) for kind in _KINDS] for number in numbers]
        for counted, hands in workers.run(partial(_hands, batch, play, recipe, numbers) for batch in batches):
            tally.add(counted)
            for pair, hand in zip(files, hands, strict=True):
                for file, content in zip(pair, hand, strict=True):
                    file.write(content)
    if not tally.used:
        raise UserError(tally.explain_none_used())
    write_json(folder / _TALLY, vars(tally))


def _hands(
    batch: GameBatch, play: Callable[[GameBatch], Played], recipe: Recipe, numbers: Sequence[int]
) -> tuple[Tally, list[tuple[bytes, bytes]]]:
    played = play(batch)
    lines, games, plies = played.lines, np.zeros(len(played.games), _GAME), np.empty(len(played.wanted), _PLY)
    games["game"], games["ratings"], games["first_ply"] = played.games, lines.ratings.T, lines.first_ply
    games["start"] = lines.boards[:, lines.starts].T
    games["place"] = [place.encode(errors="replace")[-_PLACE:] for place in played.places]
    plies["clock"], plies["eval"], plies["move"] = lines.clocks.clip(max=2**30), lines.evals, lines.targets.T
    plies["fifty"], plies["repeats"], plies["wanted"] = lines.fifty, lines.repetition.clip(max=255), played.wanted

    tags = sum(zlib.crc32(text.header.encode()) for text in batch.texts)
    played.tally.games["input_hash"] = tags + int((mix(played.games["hash"], played.games["number"]) >> 40).sum())
    owners, hands = recipe.shard_of(played.games["hash"]), []
    for number in numbers:
        own = np.flatnonzero(owners == number)
        hands.append((games.take(own).tobytes(), plies.take(ranges(lines.starts[own], lines.lengths[own])).tobytes()))
    return played.tally, hands


def _readings(folder: Path, number: int) -> Iterator[Reading]:
    """The first brings the tally of the whole input."""
    tally, first_ply = Tally(**read_json(folder / _TALLY)), 0
    tally.games, tally.skipped, tally.unread = map(Counter, (tally.games, tally.skipped, tally.unread))
    games, plies = (folder / f"{number}.{kind}" for kind in _KINDS)
    count = games.stat().st_size // _GAME.itemsize
    tally.games["in_other_shards"] = tally.used - count
    for start in range(0, max(count, 1), _BATCH):
        own = np.fromfile(games, _GAME, _BATCH, offset=start * _GAME.itemsize)
        yield partial(_played, Tally() if start else tally, own, plies, first_ply)
        first_ply += int(own["game"]["plies"].sum())


def _played(tally: Tally, games: Array, path: Path, first_ply: int) -> Played:
    lengths = games["game"]["plies"].copy()
    plies = np.fromfile(path, _PLY, lengths.sum(), offset=first_ply * _PLY.itemsize)
    if len(plies) < lengths.sum():
        raise UserError(f"{path} is cut short. Remove its folder, and prepare this shard again.")
    targets = np.ascontiguousarray(plies["move"].T, np.int64)
    boards = boards_along(games["start"].T.copy(), lengths, targets)
    by_ply = boards, plies["fifty"], plies["repeats"], targets, plies["clock"], plies["eval"]
    lines = Lines(lengths, games["ratings"].T, games["first_ply"], *by_ply)
    places = [place.decode(errors="ignore") for place in games["place"].tolist()]
    return Played(tally, games["game"], places, lines, plies["wanted"])
