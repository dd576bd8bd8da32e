"""Tiny Shakespeare by characters, beside your own checkout of karpathy/nanoGPT in which that data is prepared."""

import argparse
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.measure import logged, python
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.text.tokens import prepare_tokens

_BLOCK, _BATCH, _STEPS = 64, 12, 2000
_SHORT_STEPS = 80  # for speed, so that the rivals can take turns faster than the machine drifts
_STRIDE = 42  # gives as many windows as nanoGPT draws

# Its README's flags for a CPU.
_NANOGPT = (
    *("train.py", "config/train_shakespeare_char.py", "--device=cpu", "--eval_iters=20"),
    *("--log_interval=1", f"--block_size={_BLOCK}", f"--batch_size={_BATCH}", "--n_layer=4", "--n_head=4"),
    *("--n_embd=128", f"--lr_decay_iters={_STEPS}", "--dropout=0.0"),
)
_ALIKE = "train.optimizer=adamw", "train.precision=fp32"


@dataclass(frozen=True)
class Result:
    step_seconds: float  # the median
    seconds: float  # of the whole command
    validation_loss: float


def nanogpt(checkout: Path, cores: int, compiled: bool, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as out:
        flags = f"--compile={compiled}", f"--max_iters={steps}", f"--out_dir={out}"
        cost = python(*_NANOGPT, *flags, cores=cores, cwd=checkout)
    step = statistics.median(map(float, re.findall(r"time ([\d.]+)ms", cost.output))) / 1000
    return Result(step, cost.seconds, float(re.findall(r"val loss ([\d.]+)", cost.output)[-1]))


def cm6(data: Path, cores: int, settings: Sequence[str], steps: int) -> Result:
    """With a process for each core, where nanoGPT has a thread."""
    batch = f"train.lanes={cores}", f"train.micro_batch={_BATCH // cores}", f"train.max_steps={steps}"
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={cores}"] * (cores > 1)
    with tempfile.TemporaryDirectory() as out:
        run, flags = RunFolder(Path(out)), [f"--set={setting}" for setting in (*batch, "run.log_every=5", *settings)]
        cost = python(
            *launcher, "-m", "cm6.train", "--config=text", "--data", data, "--run-dir", out, *flags, cores=cores
        )
        loss = run.read_results()["metrics"]["validation"]["all"]["loss"]
        return Result(_BATCH / logged(run, "speed/rows_per_second"), cost.seconds, loss)


def _outside(result: Result) -> int:
    return round(result.seconds - _SHORT_STEPS * result.step_seconds)


def _speeds(rivals: dict[str, Callable[[int], Result]], rounds: int) -> str:
    """The first round starts with no compiled code at hand."""
    results = [[rival(_SHORT_STEPS) for rival in rivals.values()] for _ in range(rounds)]
    steps = [statistics.median(result.step_seconds for result in own) for own in zip(*results, strict=True)]
    rows = [
        (name, round(_BLOCK * _BATCH / step), f"{steps[0] / step:.2f}", _outside(first), _outside(last))
        for name, step, first, last in zip(rivals, steps, results[0], results[-1], strict=True)
    ]
    return table(rows, ("", "tokens a second", "ratio", "seconds outside the steps", "the same in the last round"))


def _whole(rivals: dict[str, Callable[[int], Result]]) -> str:
    results = {name: rival(_STEPS) for name, rival in rivals.items()}
    rows = [(name, round(result.seconds), f"{result.validation_loss:.3f}") for name, result in results.items()]
    return table(rows, ("", "seconds", "validation loss"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="NANOGPT")
    parser.add_argument("--rounds", type=int, default=5, help="of short runs, for speed")
    parser.add_argument("--whole", action="store_true", help="instead, the time and the loss of one whole run each")
    parser.add_argument("--cores", type=int, default=1, choices=(1, 2, 4))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, os.environ["TORCHINDUCTOR_CACHE_DIR"] = Path(scratch, "data"), scratch
        prepare_tokens(arguments.checkout / "data/shakespeare_char", data, block_size=_BLOCK, stride=_STRIDE)
        theirs, ours = partial(nanogpt, arguments.checkout, arguments.cores), partial(cm6, data, arguments.cores)
        rivals: dict[str, Callable[[int], Result]] = {"nanoGPT": partial(theirs, False), "cm6": partial(ours, _ALIKE)}
        if arguments.whole:
            print(_whole(rivals | {"cm6, with Muon": partial(ours, ["train.precision=fp32"])}))
        else:
            rivals["cm6, compiled"] = partial(ours, [*_ALIKE, "train.compile=true"])
            print(_speeds(rivals | {"nanoGPT, compiled": partial(theirs, True)}, arguments.rounds))


if __name__ == "__main__":
    main()
