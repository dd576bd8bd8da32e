"""Time `cm6 trace` on a full-size curriculum, beside the same query on a small one."""

import json
import tempfile
from functools import partial
from pathlib import Path

import chess
import numpy as np

from benchmarks.inputs import FULL_SIZE, curriculum_of, small_curriculum
from benchmarks.measure import alternating, python
from cm6.chess.context import EXACT
from cm6.chess.decisions import chess_leaves
from cm6.chess.readers.encoder import decode_position
from cm6.data.opening import open_curriculum
from cm6.tables import table


def _seconds(*arguments: object) -> float:
    return python(*arguments).seconds


def main() -> None:
    curricula = [
        chess_leaves(open_curriculum(folder), "This")[0][1] for folder in (small_curriculum(), curriculum_of(FULL_SIZE))
    ]
    states = np.flatnonzero(curricula[0].kind == EXACT)[:1]
    queries = {
        "a step": "--step=5",
        "a state": f"--state={states[0]}",
        "a theory position": f"--fen={decode_position(curricula[0].inputs(states)[0]).fen()}",
        "the start position": f"--fen={chess.STARTING_FEN}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        runs, rows = [Path(scratch, name) for name in ("small", "large")], []
        for curriculum, run in zip(curricula, runs, strict=True):
            settings = "--set=train.max_steps=", "--set=run.stop_after_step=10"
            python("-m", "cm6.train", "--config=tiny", "--data", curriculum.folder, "--run-dir", run, *settings)
        for name, query in queries.items():
            commands = [("-m", "cm6", "trace", run, "--json", query) for run in runs]
            showings = len(json.loads(python(*commands[1]).output)["showings"])
            few, many = alternating(5, *(partial(_seconds, *command) for command in commands))
            rows.append((name, showings, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}"))
    sizes = (f"{len(curriculum.kind):,} states" for curriculum in curricula)
    print(table(rows, ("query", "showings in the large one", *sizes, "ratio")))


if __name__ == "__main__":
    main()
