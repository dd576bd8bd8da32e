"""Cuts PGN files into batches of games for worker processes, and replays each batch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cm6.chess.readers.games import Doubts, Start, Unusable, doubts_of, read_start, replay
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.pgn import GameText, first_word
from cm6.chess.readers.replayer import replay_together
from cm6.chess.readers.spelling import standard
from cm6.chess.readers.splitter import split_games
from cm6.chess.readers.streams import ADVICE, UNDECODED, Advance, read_pgn
from cm6.chess.readers.tally import Tally
from cm6.errors import UserError, needing_extra
from cm6.reading import Inputs, check_encoding
from cm6.types import Array

with needing_extra("chess"):
    import chess

_BATCH_GAMES = 2000
_BATCH_CHARACTERS = 8 << 20
_LEAST_QUOTA = 1 << 14  # bytes
_FEW_FILES = 100


@dataclass(frozen=True)
class Replayed:
    """A batch's usable games, in order."""

    tally: Tally
    lines: Lines
    texts: list[GameText]
    file: Array
    number: Array
    cut_at_null_move: Array

    @property
    def ids(self) -> Array:
        """Numbers for these games that no other game of any file has."""
        return (self.file << 32) + self.number


@dataclass
class GameBatch:
    texts: list[GameText] = field(default_factory=list)
    files: list[int] = field(default_factory=list)  # indexes into the paths
    numbers: list[int] = field(default_factory=list)  # in their files, from 1
    between: Tally = field(default_factory=Tally)  # what was passed over on the way to them

    def replay(self, screen: Callable[[int, GameText], None] = lambda *_: None, together: bool = True) -> Replayed:
        """`screen` gets each game with its file, and may raise Unusable. `together` changes only the speed."""
        starts: dict[int, Start] = {}
        refused: dict[int, Unusable] = {}
        doubts: list[Doubts] = [{} for _ in self.texts]
        for index, text in enumerate(self.texts):
            if UNDECODED in text.header or UNDECODED in text.movetext:
                doubts[index]["encoding"] = ADVICE
            try:
                start = read_start(text)
                doubts[index] |= doubts_of(text, start)
                screen(self.files[index], text)
                starts[index] = start
            except Unusable as why:
                refused[index] = why

        used, lines = np.array(list(starts), np.int64), Lines.of([])
        plain = used[:0]
        if together and starts:
            found, lines = replay_together(list(starts.values()), [self.texts[index].movetext for index in starts])
            plain = used[found]
        others, cut = {}, np.zeros(len(self.texts), bool)
        for index in np.setdiff1d(used, plain).tolist():
            try:
                others[index], cut[index] = replay(self.texts[index], doubts[index])
            except Unusable as why:
                refused[index] = why
        used = np.array([*plain.tolist(), *others], np.int64)
        if others:
            lines, used = (lines + Lines.of(list(others.values()))).take(np.argsort(used)), np.sort(used)

        tally = Tally(Counter(read=len(self.texts)))
        tally.add(self.between)
        for text, own in zip(self.texts, doubts, strict=True):
            for reason, detail in own.items():
                tally.note(reason, f"{text.place}: {detail}")
        for index in sorted(refused):
            tally.skip(refused[index].reason, f"{self.texts[index].place}: {refused[index]}")
        files, numbers = np.array([self.files, self.numbers], np.int64)[:, used]
        return Replayed(tally, lines, [self.texts[index] for index in used.tolist()], files, numbers, cut[used])


def find_games(paths: Sequence[Path], inputs: Inputs | None = None) -> list[Path]:
    return list((inputs or Inputs()).find(paths, [".pgn", ".zip"]))


def game_batches(
    paths: Sequence[Path], games: int = _BATCH_GAMES, encoding: str = "utf-8", share: float = 1
) -> Iterator[GameBatch]:
    """Every game of the files in order, under a progress bar. A batch may span files.

    With a `share` below 1, only the games in that share of the files' bytes.
    """
    check_encoding(encoding)
    size = sum(path.stat().st_size for path in paths) if all(path.is_file() for path in paths) else None
    batch, characters, read, between = GameBatch(), 0, 0, Tally()
    with tqdm(desc="games", total=size, unit="B", unit_scale=True, disable=None) as progress:
        for file, (path, quota) in enumerate(zip(paths, _quotas(paths, share), strict=True)):
            whole = _games_in(path, progress.update, encoding, between)
            texts = whole if quota is None else _first_games(path, quota, encoding)
            for number, text in enumerate(texts, 1):
                if len(batch.texts) == games or characters > _BATCH_CHARACTERS:
                    progress.set_postfix_str(f"{(read := read + len(batch.texts)):,} read")
                    yield batch
                    batch, characters = GameBatch(), 0
                batch.texts.append(text)
                batch.files.append(file)
                batch.numbers.append(number)
                characters += len(text.header) + len(text.movetext)
    batch.between = between
    yield batch


def _quotas(paths: Sequence[Path], share: float) -> Iterator[float | None]:
    """How many bytes to read of each file, or None for all. Of many files, several save up their shares for one."""
    owed = 0.0
    for index, path in enumerate(paths):
        if share >= 1:
            yield None
            continue
        owed += share * (size := path.stat().st_size)
        due = owed >= min(size, _LEAST_QUOTA) or len(paths) - index <= _FEW_FILES
        quota = min(owed, size) if due else 0
        owed -= quota
        yield None if quota == size else quota


def _first_games(path: Path, quota: float, encoding: str) -> list[GameText]:
    """As many as so many bytes hold. Files are read in blocks, so this reads further, and keeps a share."""
    texts, read = list[GameText](), list[int]()

    def within_quota(blocks: Iterator[str]) -> Iterator[str]:
        while sum(read) < quota and (block := next(blocks, None)) is not None:
            yield block

    for name, blocks in read_pgn(path, read.append, encoding) if quota else ():
        texts += split_games(within_quota(blocks), name)
        if sum(read) >= quota:
            break
    return texts[: round(len(texts) * quota / max(sum(read), quota, 1))]


def _games_in(path: Path, advance: Advance, encoding: str, between: Tally) -> Iterator[GameText]:
    for name, blocks in read_pgn(path, advance, encoding, between.passed_over.append):
        is_pgn = False
        for text in split_games(blocks, name, between.note_heading):
            is_pgn = is_pgn or '"]' in text.header or _starts_with_a_move(text)
            yield text
        if not is_pgn:
            raise UserError(f"{name} is not PGN: it has neither tags nor moves. Check what it holds, and --encoding.")


def _starts_with_a_move(text: GameText) -> bool:
    word = first_word(text.movetext, 0, len(text.movetext))
    return bool(word and chess.SAN_REGEX.match(standard(word[0])))
