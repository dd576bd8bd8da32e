"""The speed of training beside that of another checkout of cm6, such as the last release's. The two take turns."""

import argparse
import itertools
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.inputs import kept_arrays, small_curriculum
from benchmarks.job import CHECKOUT
from benchmarks.measure import alternating, logged, python
from benchmarks.tasks import digits, random_tokens
from cm6.store.folder import RunFolder
from cm6.tables import table

_QUIET = "run.validate_every=", "run.probe_every=", "run.checkpoint_every=", "run.device=cpu"
_TAGGER = "model.kind=benchmarks.tasks:Tagger", "train.micro_batch=32", "train.max_steps=100", "run.log_every=5"
_DIGITS = "model.kind=benchmarks.tasks:Digits", "train.lanes=4", "train.micro_batch=16", "run.log_every=50"


def _flags(data: Path, *settings: str) -> list[str]:
    return [f"--data={data}", *(f"--set={setting}" for setting in (*_QUIET, *settings))]


def _cases() -> dict[str, tuple[int, list[str]]]:
    """Each one's processes and flags."""
    tokens = kept_arrays("masked", random_tokens(50_000), 20)
    return {
        "cpu.yaml on two ranks": (2, ["--config=cpu", *_flags(small_curriculum(), "run.log_every=2")]),
        "a masked loss on two ranks": (2, _flags(tokens, *_TAGGER)),
        "digits in one process": (1, _flags(kept_arrays("digits", digits(), 255), *_DIGITS, "train.max_steps=3000")),
        "the masked loss, sharded on two ranks": (2, _flags(tokens, *_TAGGER, "train.shard=true")),
    }


def _rate(checkout: Path, processes: int, flags: Sequence[str], runs: list[RunFolder], scratch: Path) -> float:
    """The median over a run's reports, in samples a second. The run joins `runs`."""
    runs.append(run := RunFolder(scratch / str(len(runs))))
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] if processes > 1 else []
    python(*torchrun, "train.py", *flags, f"--run-dir={run.path}", cwd=checkout)
    return logged(run, "speed/rows_per_second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for name, (processes, flags) in _cases().items():
        with tempfile.TemporaryDirectory() as scratch:
            runs: list[RunFolder] = []
            checkouts = CHECKOUT, arguments.checkout
            rivals = (partial(_rate, checkout, processes, flags, runs, Path(scratch)) for checkout in checkouts)
            ours, theirs = alternating(arguments.rounds, *rivals)
            same = all(a.final_state.read_bytes() == b.final_state.read_bytes() for a, b in itertools.pairwise(runs))
        rows.append((name, round(ours), round(theirs), f"{ours / theirs:.3f}", "identical" if same else "DIFFERENT"))
    print(table(rows, ("samples a second", "here", "there", "ratio", "final weights")))


if __name__ == "__main__":
    main()
