"""Feeds damaged PGN to the splitter and both readers. For five minutes of it: python -m tests.chess.readers.fuzz 300"""

import itertools
import random
import sys
import time

from cm6.chess.readers.encoder import encode
from cm6.chess.readers.pgn import GameText
from cm6.chess.readers.splitter import split_games
from tests.chess.readers.decorations import decorated, plainly
from tests.chess.readers.play import STARTS, random_line, replay_pgn, texts_of

_PIECES = (
    *'{}()[];%"*\n \ufeff\x1a.-+=$#x18abhNKQO0½♞\u0663\u2028',
    *("\n\n", "1-0", "0-1", "1/2-1/2", '[Event "', '"]\n', "[FEN ", "--", "0000", "O-O", "O-O-O", "e1g1", "=Q", "e.p."),
    *("{[%clk 0:01:02.5]}", "{[%clk 9999:99:99]}", "; [%clk 0:00:07]\n", '[TimeControl "60+1"]\n', "1. ", "9" * 30),
    *("{[%eval -1.5]}", "{ [%eval #3] [%clk 0:00:09] }", "[%eval 0.1]", "[%clk 0:00:05]", "[%", "0.5-0.5", "?", "é"),
)


def damaged(seed):
    rng = random.Random(seed)
    boards = (random_line(rng.random(), rng.randrange(1, 25), rng.choice(STARTS)).board for _ in range(3))
    games = [rng.choice([plainly(board), decorated(board, rng)]) for board in boards]
    texts = []
    for text in rng.choices(games, k=60):
        for _ in range(rng.choice([1, 1, 2, 8])):
            start, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
            put = rng.choice([rng.choice(_PIECES), rng.choice(_PIECES), rng.choice("abcdefgh12345678"), ""])
            put = text[other : other + 9] if rng.random() < 0.1 else put
            text = text[:start] + put + text[start + rng.choice([0, 0, 1, 1, 5]) :]
        texts.append(text)
    return "".join(texts)


def check(seed):
    """Return the tally. Raise if anything crashes, or if the result depends on the reader, the blocks or a shortcut."""
    pgn = damaged(seed)
    assert list(split_games(pgn.splitlines(keepends=True), "games.pgn")) == texts_of(pgn)
    assert list(split_games([pgn], "games.pgn", shortcut=False)) == texts_of(pgn)
    for text in texts_of(pgn):
        assert text.tags == GameText("", 1, f"{text.header} ", "").tags  # The space rules out the shortcut.
    replayed = replay_pgn(pgn)
    assert len(encode(replayed.lines).x) == replayed.lines.lengths.sum()
    return replayed.tally


if __name__ == "__main__":
    stop, games, used, slowest = time.monotonic() + float(sys.argv[1]), 0, 0, 0.0
    for seed in itertools.takewhile(lambda _: time.monotonic() < stop, itertools.count()):
        print(f"\rseed {seed}", end="", file=sys.stderr)
        start, tally = time.monotonic(), check(seed)
        games, used, slowest = games + tally.games["read"], used + tally.used, max(slowest, time.monotonic() - start)
    print(f"\n{games:,} damaged games, of which {used:,} could be used; the slowest input took {slowest:.2f} s")
