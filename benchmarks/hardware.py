"""What `cm6 verify` says of runs from another instruction set: of honest ones, and of forgeries whose hashes agree.

python -m benchmarks.hardware [--seed 1]

The runs are trained with AVX2 kernels, on one thread and on two, and verified with this machine's own.
"""

import argparse
import contextlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import cm6
from benchmarks.tasks import digits, random_images, random_tokens
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import Recipe
from cm6.feed.prefetch import Batch
from cm6.model.building import build_task
from cm6.step.train_step import TrainStep
from cm6.tables import table
from cm6.text.tokens import prepare_tokens
from cm6.verify.chain import verify

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}

_SMALL = {"model.width": 32, "model.layers": 2, "model.heads": 4, "model.dropout": 0.1}
_TASKS: dict[str, dict[str, Any]] = {
    "digits": {"model.kind": "benchmarks.tasks:Digits"},
    "images": {"model.kind": "benchmarks.tasks:Images", "model.options.width": 8},
    "tagger": {"model.kind": "benchmarks.tasks:Tagger", "model.options.width": 32},
    "chess": {"model.kind": "board", **_SMALL},
    "text": {"model.kind": "causal", **_SMALL},
}
_EVERY, _FORGED_STEP = 20, 42  # between checkpoints; the second step after one
_COMMON = {"train.micro_batch": 8, "train.max_steps": 60, "run.checkpoint_every": _EVERY, "run.probe_every": None}
_WAYS = "honest", "honest on two threads", "rows swapped", "one label changed", "another seed"


def _prepare(folder: Path) -> None:
    for name, rows in (("digits", digits()), ("images", random_images(1000)), ("tagger", random_tokens(1000))):
        held_out = {key: array[-32:] for key, array in rows.items()}
        cm6.prepare_arrays({key: array[:-32] for key, array in rows.items()}, folder / name, validation=held_out)
    generate(folder / "games", 40, seed=0)
    prepare_chess(Recipe([folder / "games/games.pgn"], validation_share=0.2, validation_states=32), folder / "chess")
    (text := folder / "text.txt").write_text(Path(argparse.__file__).read_text()[:40_000])
    prepare_tokens(text, folder / "text", block_size=32)


def _swap_rows(batch: Batch) -> None:
    batch.inputs.reverse()


def _change_label(batch: Batch) -> None:
    inputs = batch.inputs[0]
    labels = inputs[next(name for name in ("label", "labels", "y") if name in inputs)].view(-1)
    labels[0] = labels[0] ^ 1


@contextlib.contextmanager
def forging(way: str, step: int) -> Iterator[None]:
    """A forger's cm6 records the hashes of the true batches, and trains on others."""
    take_step: Callable[..., Any] = TrainStep.__call__
    forge = {"rows swapped": _swap_rows, "one label changed": _change_label}.get(way)

    def forged_step(self: TrainStep, batch: Batch, *more: Any) -> Any:
        if forge and batch.step == step:
            forge(batch)
        return take_step(self, batch, *more)

    def built(model: Any, rows: Any, seed: int, *more: Any) -> cm6.Task:
        return build_task(model, rows, seed + (way == "another seed"), *more)

    set_threads, threads = torch.set_num_threads, 2 if "two threads" in way else 1
    with (
        patch.object(TrainStep, "__call__", forged_step),
        patch("cm6.run.context.build_task", built),
        patch("torch.set_num_threads", lambda _: set_threads(threads)),
    ):
        yield


def _cases(folder: Path) -> Iterator[tuple[str, str, str, Path]]:
    for task, precision, way in itertools.product(_TASKS, ("fp32", "bf16"), _WAYS):
        yield task, precision, way, folder / f"{task} {precision} {way}"


def _train(folder: Path, seed: int) -> None:
    for task, precision, way, run in _cases(folder):
        settings = _TASKS[task] | _COMMON | {"train.precision": precision, "train.seed": seed, "run.device": "cpu"}
        with forging(way, _FORGED_STEP), contextlib.redirect_stdout(io.StringIO()):
            cm6.fit(None, folder / task, run, settings | {"run.pictures": False})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the tolerances were chosen with 0")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return _train(arguments.train, arguments.seed)
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        parser.error("This needs a CPU with AVX-512.")
    with tempfile.TemporaryDirectory() as scratch:
        _prepare(folder := Path(scratch))
        command = [sys.executable, "-m", __spec__.name, f"--seed={arguments.seed}", f"--train={folder}"]
        subprocess.run(command, env=os.environ | AVX2, check=True)
        verdicts, gaps = defaultdict[tuple[str, str], Counter[str]](Counter), defaultdict[tuple[str, str], float](float)
        for task, precision, way, run in _cases(folder):
            report = verify(run, trust_code=True)
            verdicts[precision, way][report["status"]] += 1
            gaps[precision, way] = max(gaps[precision, way], report["largest_gap"] or 0)
            if (report["status"] == "CONSISTENT") != way.startswith("honest") or report["status"] == "UNPROVEN":
                print(f"{task}, {precision}, {way}: {report['status']}. {report['links'][6]['detail']}")
    counts = {
        case: ", ".join(f"{count} {status}" for status, count in found.items()) for case, found in verdicts.items()
    }
    rows = [(*case, counts[case], f"{gaps[case]:.3f}" if gaps[case] else "") for case in verdicts]
    print(table(rows, ("precision", "runs", "verdicts", "largest gap ÷ tolerance")))


if __name__ == "__main__":
    main()
