"""LoRA on conversations beside TRL's SFTTrainer, and how `cm6 prepare chat` grows. It needs trl on the path."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.measure import CORES, Cost, alternating, growth_table, logged, python
from cm6.reading import opened
from cm6.store.folder import RunFolder
from cm6.tables import table

_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_BLOCK = 512
_FIELDS = {"user": "question", "assistant": "answer"}
# TRL's settings beside its defaults.
_RIVALS: dict[str, dict[str, Any]] = {
    "TRL as it comes": {},
    "TRL, no checkpointing": {"gradient_checkpointing": False},
    "TRL, no checkpointing or padding": {"gradient_checkpointing": False, "padding_free": True},
}


def _be_trl(arguments: argparse.Namespace) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    torch.set_num_threads(len(CORES))
    times, records = [], map(json.loads, arguments.file.read_text().splitlines())

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out:
        usual = {"per_device_train_batch_size": arguments.batch, "num_train_epochs": 1, "save_strategy": "no"}
        usual |= {"model_init_kwargs": {"dtype": "auto"}, "bf16": True, "use_cpu": not torch.cuda.is_available()}
        settings = trl.SFTConfig(out, max_length=_BLOCK, report_to="none", **usual | _RIVALS[arguments.rival])
        data, lora = datasets.Dataset.from_list(list(records)), peft.LoraConfig(**_LORA)  # type: ignore[arg-type]
        trl.SFTTrainer(arguments.model, settings, train_dataset=data, peft_config=lora, callbacks=[Clock()]).train()
    return arguments.batch / statistics.mean(b - a for a, b in pairwise(times))


def _trl(file: Path, rival: str) -> tuple[float, Cost]:
    cost = python("-m", "benchmarks.chat", file, *sys.argv[2:], "--rival", rival)
    return float(cost.output.split()[-1]), cost


def _cm6(arguments: argparse.Namespace, data: Path, out: Path) -> tuple[float, Cost]:
    run = RunFolder(Path(tempfile.mkdtemp(dir=out)))
    settings = [f"model.options.name={arguments.model}", f"model.options.lora={json.dumps(_LORA)}", "train.lanes=1"]
    settings += [f"train.micro_batch={arguments.batch}", f"train.threads={len(CORES)}", "train.precision=bf16"]
    flags = [f"--set={setting}" for setting in (*settings, "run.log_every=1")]
    cost = python("-m", "cm6.train", "--config=hf", "--data", data, "--run-dir", run.path, *flags)
    print(f"A checkpoint has {run.checkpoint(arguments.steps).stat().st_size:,} bytes.", file=sys.stderr)
    return logged(run, "speed/rows_per_second", lambda speeds: statistics.harmonic_mean(speeds[1:])), cost


def _prepared(arguments: argparse.Namespace, folder: Path, count: int, share: float) -> tuple[Path, Cost]:
    """Past the file's end, its questions come again with a number."""
    with opened(arguments.file, "utf-8", "strict") as (text, _):
        pairs = list(map(json.loads, text))
    with (file := folder / f"{count}.jsonl").open("w") as lines:
        for number in range(count):
            again, pair = number // len(pairs), pairs[number % len(pairs)]
            prompt = [{"role": "user", "content": f"{again}. " * bool(again) + pair["question"]}]
            print(
                json.dumps({"prompt": prompt, "completion": [{"role": "assistant", "content": pair["answer"]}]}),
                file=lines,
            )
    flags = "--tokenizer", arguments.model, "--block-size", _BLOCK, "--validation-share", share
    return file, python("-m", "cm6", "prepare", "chat", file, *flags, "--out", file.with_suffix(""))


def _by_turns(arguments: argparse.Namespace, folder: Path) -> str:
    """The same turns as short and as long conversations. They cost the same if the cost is linear."""
    from cm6.text.tokenizing import prepare_chat  # The processes that run TRL don't load it.

    with opened(arguments.file, "utf-8", "strict") as (text, _):
        pairs = list(map(json.loads, text))
    turns = [{"role": role, "content": pair[name][:60]} for pair in pairs for role, name in _FIELDS.items()]

    def seconds(length: int) -> float:
        lines = (json.dumps({"messages": turns[start : start + length]}) for start in range(0, len(turns), length))
        (file := folder / "turns.jsonl").write_text("\n".join(lines))
        started = time.process_time()
        prepare_chat([file], Path(tempfile.mkdtemp(dir=folder), "out"), arguments.model, 32_768, workers=1)
        return time.process_time() - started

    short, long = alternating(arguments.rounds, partial(seconds, 100), partial(seconds, 400))
    return f"{len(turns):,} turns take {short:.2f} s of CPU in conversations of 100, and {long:.2f} s in those of 400."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="GSM8K.jsonl", help="with a question and an answer on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--preparing", action="store_true", help="time that, on 10,000 and 100,000 conversations, and by turns"
    )
    parser.add_argument("--rival", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rival:
        print(_be_trl(arguments))
        return
    with tempfile.TemporaryDirectory() as name:
        if arguments.preparing:
            sizes = 10_000, 100_000
            print(growth_table(sizes, *({"prepare chat": _prepared(arguments, Path(name), n, 0.01)[1]} for n in sizes)))
            print(_by_turns(arguments, Path(name)))
            return
        file = _prepared(arguments, Path(name), arguments.batch * arguments.steps, 0)[0]
        rivals = {one: partial(_trl, file, one) for one in _RIVALS}
        rivals["cm6"] = partial(_cm6, arguments, file.with_suffix(""), Path(name))
        rounds = [[rival() for rival in rivals.values()] for _ in range(arguments.rounds)]
    medians = [sorted(own, key=lambda pair: pair[0])[len(own) // 2] for own in zip(*rounds, strict=True)]
    rows = [
        (rival, f"{speed:.2f}", f"{medians[-1][0] / speed:.2f}", f"{cost.private_bytes / 1e6:,.0f}")
        for rival, (speed, cost) in zip(rivals, medians, strict=True)
    ]
    print(table(rows, ("", "conversations a second", "cm6 is so many times as fast", "peak MB")))


if __name__ == "__main__":
    main()
