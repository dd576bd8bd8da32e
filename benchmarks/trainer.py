"""`model.kind: hf` beside `transformers.Trainer`: one model, batch, optimizer and precision, in one process each."""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.measure import CORES, alternating, logged, python
from cm6.config.loading import load_config
from cm6.data.opening import open_curriculum
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.text.tokenizing import prepare_text


def _settings(arguments: argparse.Namespace) -> list[str]:
    return [
        *(f"model.options.name={arguments.model}", f"train.micro_batch={arguments.batch}", "train.lanes=1"),
        *(f"train.max_steps={arguments.steps}", f"train.threads={len(CORES)}", "train.weight_decay=0"),
        f"train.precision={'bf16' if torch.cuda.is_available() else 'fp32'}",
        f"run.log_every={arguments.stretch}",
    ]


def _cm6(arguments: argparse.Namespace, data: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = (f"--set={setting}" for setting in _settings(arguments))
        python("-m", "cm6.train", "--config=hf", "--data", data, "--run-dir", out, *flags)
        return logged(RunFolder(Path(out)), "speed/rows_per_second")


def _be_the_trainer(arguments: argparse.Namespace) -> float:
    """Its rows a second, in the median stretch between two logs."""
    train, times = load_config("hf", _settings(arguments)).train, []
    torch.set_num_threads(train.threads)
    windows: Any = open_curriculum(arguments.trainer_on)
    rows: Any = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.tensor(windows.x.astype("int64"))]

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_cache=False)
    with tempfile.TemporaryDirectory() as out:
        settings = transformers.TrainingArguments(
            out,
            per_device_train_batch_size=train.micro_batch,
            max_steps=arguments.steps,
            learning_rate=train.lr,
            optim="adamw_torch_fused",
            bf16=train.precision == "bf16",
            logging_steps=arguments.stretch,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Clock()]).train()
    return train.micro_batch * arguments.stretch / statistics.median(b - a for a, b in pairwise(times[:-1]))


def _trainer(data: Path) -> float:
    return float(python("-m", "benchmarks.trainer", *sys.argv[1:], "--trainer-on", data).output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--stretch", type=int, default=1, help="steps between two logs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trainer-on", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trainer_on:
        print(_be_the_trainer(arguments))
        return
    with tempfile.TemporaryDirectory() as scratch:
        data, size = Path(scratch, "data"), arguments.block_size
        prepare_text([arguments.text], data, arguments.model, size, validation_share=0, stride=max(1, size // 64))
        speeds = alternating(arguments.rounds, partial(_trainer, data), partial(_cm6, arguments, data))
    names = "transformers.Trainer", "cm6"
    rows = [(name, round(size * speed), f"{speed / speeds[0]:.2f}") for name, speed in zip(names, speeds, strict=True)]
    print(table(rows, ("", "tokens a second", "ratio")))


if __name__ == "__main__":
    main()
