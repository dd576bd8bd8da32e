"""Time `cm6 trace` on a full-size curriculum, beside the same query on a small one. It needs 5 GB in $TMPDIR."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import chess
import numpy as np

from cm6.config.loading import load_config
from cm6.curriculum.folder import Curriculum, open_curriculum
from cm6.curriculum.schedule import Order, paired_entries
from cm6.curriculum.writer import seal, stored_labels, write_arrays
from cm6.prepare.chess import prepare_chess
from cm6.prepare.finishing import pass_audit
from cm6.prepare.generated import generate
from cm6.prepare.recipe import Recipe
from cm6.readers.encoder import decode_position
from cm6.rows import Array
from cm6.tables import table
from cm6.train.launch import launch

_ROUNDS = 5


def enlarge(small: Curriculum, states: int, out: Path) -> None:
    """Copies of every state, told apart by two unused slots. Each position thus has many states."""

    def chunks() -> Iterator[dict[str, Array]]:
        yield {f"val_{name}": getattr(small, f"val_{name}") for name in ("x", "y", "source", "phase", "unseen")}
        yield {"offsets": small.offsets[:1]}
        for copy in range(-(-states // len(small.x))):
            x = small.x.copy()
            x[:, 73:75] = divmod(copy, 400)
            same = {
                name: getattr(small, name) for name in ("y", "source", "phase", "kind", "ties", "origin", "position")
            }
            yield same | {"x": x, "offsets": small.offsets[1:] + copy * len(small.ties)}

    out.mkdir()
    write_arrays(out, chunks())
    labels, manifest = stored_labels(out), small.manifest
    entries = paired_entries(labels, Order())
    seal(out, manifest.rows, labels, Order(), entries, manifest.origin_files, {"validation_states": len(small.val_y)})
    pass_audit(out)


def _seconds(run: Path, query: list[str]) -> tuple[float, int]:
    started = time.perf_counter()
    report = subprocess.check_output([sys.executable, "-m", "cm6", "trace", run, "--json", *query])
    return time.perf_counter() - started, len(json.loads(report)["showings"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=16_000_000)
    states = parser.parse_args().states
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generate(folder / "games", 1000, seed=0)
        prepare_chess(Recipe([folder / "games"], book=[folder / "games/book.tsv"]), folder / "small")
        small = open_curriculum(folder / "small")
        enlarge(small, states, folder / "large")
        for name in ("small", "large"):
            paths = f"run.data={folder / name}", f"run.dir={folder / name}-run"
            launch(load_config("tiny", [*paths, "train.max_steps=", "run.stop_after_step=10"]))
        state = int(np.flatnonzero(small.kind == 2)[0])
        queries = {
            "--step": "5",
            "--state": str(state),
            "--fen": decode_position(small.x[state]).fen(),
            "--fen ": chess.STARTING_FEN,
        }
        rows = []
        for flag, value in queries.items():
            query = [flag.strip(), value]
            rounds = [[_seconds(folder / f"{name}-run", query) for name in ("small", "large")] for _ in range(_ROUNDS)]
            few, many = (statistics.median(pair[size][0] for pair in rounds) for size in range(2))
            rows.append((flag, rounds[0][1][1], f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}"))
        sizes = (f"{len(open_curriculum(folder / name).x):,} states" for name in ("small", "large"))
        print(table(rows, ("query", "showings in the large one", *sizes, "ratio")))


if __name__ == "__main__":
    main()
