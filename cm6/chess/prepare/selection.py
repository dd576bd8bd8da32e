"""Which games and moves pass a user's filters, which games are the same, and which are held out."""

import hashlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cm6.chess.context import UNMISTAKABLE_PLIES
from cm6.chess.prepare.recipe import Filters
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.batches import Replayed
from cm6.chess.readers.games import Unusable, ratings_of
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.pgn import GameText
from cm6.chess.readers.tally import Tally
from cm6.errors import UserError
from cm6.hashing import hash_words, mix
from cm6.types import Array

# The tags in which two copies of a short game must agree too.
_WHO_AND_WHEN = ("white", "black", "whiteelo", "blackelo", "date", "utctime")


def screen(filters: Filters, text: GameText) -> None:
    if refusal := filters.refusal(text.tags, ratings_of(text), text.timing.control):
        raise Unusable(*refusal)


def wanted_plies(lines: Lines, texts: Sequence[GameText], filters: Sequence[Filters]) -> Array:
    """Each game has its own filters. An unknown clock passes."""
    pairs = zip(filters, texts, strict=True)
    by_game = [(*own.wanted_sides(text.tags), own.skip_plies, own.min_clock) for own, text in pairs]
    white, black, skip_plies, min_clock = np.array(by_game, np.int32).reshape(-1, 4).T.repeat(lines.lengths, axis=1)
    side = np.where(bb.black_to_move(lines.boards), black, white) > 0
    return side & (lines.ply >= skip_plies) & ((lines.clocks < 0) | (lines.clocks >= min_clock))


def game_hashes(lines: Lines, seed: int) -> Array:
    """Hashes of the play alone, so that games with the same moves fall on the same side of the split."""
    origin, target, promotion = lines.targets
    moves = np.add.reduceat(mix(((lines.ply << 6 | origin) << 6 | target) << 7 | promotion), lines.starts)
    return mix(hash_words([moves, *lines.boards[:, lines.starts]]), mix(np.array([seed])))


def is_held_out(hashes: Array, share: float) -> Array:
    return hashes < int(share * 2**64)


def is_for_testing(hashes: Array, share: float) -> Array:
    """From the other end of the hashes, so that neither share changes the other's games."""
    return is_held_out(~hashes, share)


def identities(hashes: Array, lines: Lines, texts: Sequence[GameText]) -> Array:
    found = hashes.copy()
    for game in np.flatnonzero(lines.lengths < UNMISTAKABLE_PLIES).tolist():
        # Outside ASCII, two copies of a name may be in different encodings.
        tags = "\n".join(texts[game].tags.get(tag, "") for tag in _WHO_AND_WHEN).encode("ascii", "ignore")
        found[game] ^= np.uint64(int.from_bytes(hashlib.sha256(tags).digest()[:8], "little"))
    return found


def identified(games: Replayed) -> tuple[Array, list[str]]:
    """Their identities and places, for `SeenGames`."""
    return identities(game_hashes(games.lines, 0), games.lines, games.texts), [text.place for text in games.texts]


class SeenGames:
    """The identities met so far. With a path they are on disk, since a dump may hold a hundred million."""

    def __init__(self, path: Path | None = None) -> None:
        address = f"{path.absolute().as_uri()}?nolock=1" if path else ":memory:"
        self._path, self._database = path, sqlite3.connect(address, uri=True)
        self._database.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF")

    def add(self, identities: Array, places: Sequence[str], tally: Tally) -> Array:
        """Return which of them are new. The tally has the others as skipped."""
        try:
            run = self._database.execute
            run("CREATE TABLE IF NOT EXISTS seen (game INTEGER PRIMARY KEY)")
            games = identities.view(np.int64).tolist()
            new = np.array([run("INSERT OR IGNORE INTO seen VALUES (?)", [game]).rowcount for game in games], bool)
        except sqlite3.OperationalError as error:
            raise UserError(f"{self._path} can't be written: {error}. Choose a folder with more room.") from error
        if not new.all():
            tally.skip("duplicate", f"{places[int(new.argmin())]}: it has come before", int((~new).sum()))
        return new

    def close(self) -> None:
        self._database.close()
