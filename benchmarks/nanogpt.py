"""Tiny Shakespeare by characters, beside your own checkout of karpathy/nanoGPT in which that data is prepared."""

import argparse
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.measure import CORES, alternating, logged, python
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.text.prepare import prepare_tokens

_BLOCK, _BATCH, _STEPS = 64, 12, 2000
_SHORT_STEPS = 120  # for speed, so that the rivals can take turns faster than the machine drifts
_STRIDE = 42  # gives as many windows as nanoGPT draws

# Its README's flags for a CPU.
_NANOGPT = (
    *("train.py", "config/train_shakespeare_char.py", "--device=cpu", "--compile=False", "--eval_iters=20"),
    *("--log_interval=1", f"--block_size={_BLOCK}", f"--batch_size={_BATCH}", "--n_layer=4", "--n_head=4"),
    *("--n_embd=128", f"--lr_decay_iters={_STEPS}", "--dropout=0.0"),
)
_ONE_LANE = "train.lanes=1", f"train.micro_batch={_BATCH}"
_RECIPES = {
    "cm6, text.yaml": (),
    "cm6, with AdamW in fp32": ("train.optimizer=adamw", "train.precision=fp32"),
    "cm6, a short recipe": (
        *("model.layers=1", "train.micro_batch=24", "train.max_steps=500"),
        *("train.muon_lr=0.03", "train.lr=0.01", "train.warmup_steps=10"),
    ),
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float  # at the median step
    seconds: float  # of the whole command
    validation_loss: float


def nanogpt(checkout: Path, cores: int, steps: int | None) -> Result:
    with tempfile.TemporaryDirectory() as out:
        cost = python(*_NANOGPT, f"--max_iters={steps or _STEPS}", f"--out_dir={out}", cores=cores, cwd=checkout)
    step = statistics.median(map(float, re.findall(r"time ([\d.]+)ms", cost.output))) / 1000
    return Result(_BLOCK * _BATCH / step, cost.seconds, float(re.findall(r"val loss ([\d.]+)", cost.output)[-1]))


def cm6(data: Path, settings: Sequence[str], cores: int, steps: int | None) -> Result:
    settings = [*settings, f"train.max_steps={steps}", "run.log_every=5"] if steps else settings
    with tempfile.TemporaryDirectory() as out:
        run, flags = RunFolder(Path(out)), [f"--set={s}" for s in (*_ONE_LANE, f"train.threads={cores}", *settings)]
        cost = python("-m", "cm6.train", "--config=text", "--data", data, "--run-dir", out, *flags, cores=cores)
        loss = run.read_results()["metrics"]["validation"]["all"]["loss"]
        return Result(_BLOCK * logged(run, "speed/rows_per_second"), cost.seconds, loss)


def _speed(rival: Callable[[int, int], Result], cores: int) -> float:
    return rival(cores, _SHORT_STEPS).tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="NANOGPT")
    parser.add_argument("--rounds", type=int, default=5, help="of short runs, for speed")
    parser.add_argument("--cores", type=int, default=1, choices=range(1, len(CORES) + 1))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        prepare_tokens(arguments.checkout / "data/shakespeare_char", data, block_size=_BLOCK, stride=_STRIDE)
        rivals = {"nanoGPT": partial(nanogpt, arguments.checkout)}
        rivals |= {name: partial(cm6, data, settings) for name, settings in _RECIPES.items()}
        short = [partial(_speed, rival, arguments.cores) for rival in rivals.values()]
        speeds = alternating(arguments.rounds, *short)
        whole = [rival(arguments.cores, None) for rival in rivals.values()]
    rows = [
        (
            *(name, round(speed), f"{speed / speeds[0]:.2f}"),
            *(f"{result.seconds:.1f}", f"{result.seconds / whole[0].seconds:.2f}", f"{result.validation_loss:.3f}"),
        )
        for name, speed, result in zip(rivals, speeds, whole, strict=True)
    ]
    print(table(rows, (f"{arguments.cores} core(s)", "tokens a second", "ratio", "seconds", "ratio", "loss")))


if __name__ == "__main__":
    main()
