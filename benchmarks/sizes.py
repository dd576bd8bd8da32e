"""What bounds the chess model: its steps, its size or its data. Each run has one core."""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.measure import CORES, logged, python
from cm6.store.folder import RunFolder
from cm6.tables import Cell, table

SHAPES = {"large": (96, 3, 3), "middle": (64, 2, 2), "small": (32, 2, 2)}  # width, layers and heads
_BATCH = 64


def trained(data: Path, games: list[Path], scratch: Path, plan: tuple[str, int, int]) -> tuple[Cell, ...]:
    """The plan is a shape, so many of the curriculum's first rows, and the passes over them."""
    shape, rows, passes = plan
    (folder := scratch / "-".join(map(str, plan))).mkdir()
    for name, stage in (
        ("rows", {"entries": rows, "parts": {str(data): {"share": 1}}}),
        ("data", {"parts": {str(folder / "rows"): {"passes": passes}}}),
    ):
        (folder / "recipe.yaml").write_text(json.dumps({"stages": [stage]}))
        python("-m", "cm6", "mix", folder / "recipe.yaml", "--out", folder / name)
    settings = [f"model.{key}={size}" for key, size in zip(("width", "layers", "heads"), SHAPES[shape], strict=True)]
    settings += ["train.lanes=1", f"train.micro_batch={_BATCH}", "run.validate_every=", "run.probe_every="]
    run = RunFolder(folder / "run")
    flags = "--config=chess", "--data", folder / "data", "--run-dir", run.path, *(f"--set={one}" for one in settings)
    python("-m", "cm6.train", *flags)
    score = json.loads(python("-m", "cm6", "eval", run.path, "--games", *games, "--held-out", "--json").output)["games"]
    minutes = rows * passes / logged(run, "speed/rows_per_second") / 60
    print(row := (*plan, f"{minutes:.1f}", f"{score['loss']:.4f}", f"{score['top1']:.1%}"), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="CURRICULUM")
    parser.add_argument("games", type=Path, nargs="+", metavar="PGN", help="of which the validation games are scored")
    parser.add_argument(
        "--rows", type=int, default=100_000, help="of the short runs. The long ones have four times more"
    )
    arguments = parser.parse_args()
    few, many = arguments.rows, 4 * arguments.rows
    plans = [(shape, rows, 1) for rows in (many, few) for shape in SHAPES]
    plans.insert(2, ("middle", few, 4))
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(CORES)) as threads:
        rows = threads.map(partial(trained, arguments.data.resolve(), arguments.games, Path(scratch)), plans)
        print(table(sorted(rows), ("model", "different rows", "passes", "minutes of steps", "loss", "top-1")))


if __name__ == "__main__":
    main()
