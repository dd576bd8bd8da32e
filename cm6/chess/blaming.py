"""The question that `cm6 blame` takes of a model of chess."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from html import escape
from pathlib import Path

import numpy as np

from cm6.blame.showing import Shown
from cm6.blame.targets import SHOWN, Target, of_rows
from cm6.chess.decisions import chess_leaves
from cm6.chess.notation import board_picture, fen_text, move_text
from cm6.chess.prepare.selection import SeenGames, identified
from cm6.chess.readers.batches import find_games, game_batches
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.tally import Tally
from cm6.errors import UserError
from cm6.reading import Inputs
from cm6.run.context import RunContext
from cm6.types import Array


def about_games(run: RunContext, games: Sequence[Path], last_move: bool, encoding: str) -> list[Target]:
    chess_leaves(run.curriculum, "--games")
    tally, xs, ys = Tally(), [], []
    with closing(SeenGames()) as seen:
        for batch in game_batches(find_games(games, Inputs()), encoding=encoding):
            replayed = batch.replay()
            tally.add(replayed.tally)
            rows, game = encode(replayed.lines), replayed.lines.line
            wanted = seen.add(*identified(replayed), tally)[game] & ((np.diff(game, append=-1) != 0) | (not last_move))
            xs.append(rows.x[wanted])
            ys.append(rows.y[wanted])
    if not (count := sum(map(len, xs))):
        raise UserError(tally.explain_none_used())
    blanks = {name: np.repeat(np.asarray(row)[None], count, 0) for name, row in run.curriculum.blank().items()}
    about = f"{count:,} move(s) of {tally.used:,} of the {tally.games['read']:,} game(s)"
    moves = blanks | {"x": np.concatenate(xs), "y": np.concatenate(ys)}
    samples = of_rows(run.loader, moves, run.settings.micro_batch, about)
    return [Target(about, replace(samples, shown=lambda _: list(map(_shown, moves["x"][:SHOWN], moves["y"]))))]


def _shown(x: Array, y: Array) -> Shown:
    board, move = board_picture(fen_text(x, 0), move_text(y.tolist()))
    return Shown(board + escape(move))
