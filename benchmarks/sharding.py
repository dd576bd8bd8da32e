"""`train.shard` on a pretrained model: the memory of a process, `--check`'s estimate, and speed beside plain FSDP2."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from benchmarks.measure import Cost, alternating, logged, python
from cm6.data.opening import open_curriculum
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.text.tokenizing import prepare_text

_IDLE = "import time, cm6.run.launch, cm6.text.hf, transformers as t; t.LlamaForCausalLM; time.sleep(1)"
_LANES, _TIMED_STEPS = 4, 4


def _torchrun(processes: int, module: str, *arguments: object) -> Cost:
    return python(
        "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}", "-m", module, *arguments
    )


def _cm6(arguments: argparse.Namespace, data: Path, run: str, processes: int, *words: str) -> Cost:
    """The words are settings, or flags."""
    common = f"model.options.name={arguments.model}", "train.micro_batch=1", "train.precision=fp32", "run.device=cpu"
    flags = (word if word.startswith("--") else f"--set={word}" for word in (*common, "run.keep_last=1", *words))
    return _torchrun(processes, "cm6.train", "--config=hf", "--data", data, "--run-dir", run, *flags)


def _memory(arguments: argparse.Namespace, data: Path) -> str:
    idle, rows = python("-c", _IDLE).largest_bytes, list[tuple[str | int, ...]]()
    for name, processes, lanes, shard in (
        ("sharded", 1, _LANES, True),
        ("sharded", 4, _LANES, True),
        ("not", 1, 1, False),
    ):
        with tempfile.TemporaryDirectory() as run:
            settings = f"train.shard={shard}".lower(), f"train.lanes={lanes}", "train.max_steps=4"
            launch = partial(_cm6, arguments, data, run, processes, *settings, "run.checkpoint_every=1")
            estimate = json.loads(launch("--check", "--json", "train.max_steps=1").output)["estimated_bytes"]["host"]
            fresh, resumed = (launch(f"run.stop_after_step={step}").largest_bytes - idle for step in (2, ""))
        peak = max(fresh, resumed)
        if not rows:
            alone = peak
        sizes = (f"{size / 1e6:,.0f} MB" for size in (fresh, resumed, estimate))
        rows.append((name, processes, *sizes, *(f"{x:.2f}" for x in (peak / alone, resumed / fresh, estimate / peak))))
        print(*rows[-1], file=sys.stderr, flush=True)
    return table(
        rows, ("", "processes", "start", "resume", "estimate", "of the first", "resume/start", "estimate/peak")
    )


def _be_plain(arguments: argparse.Namespace) -> None:
    """The leader prints the rows a second of the median step."""
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    optimizer, times = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    windows: Any = open_curriculum(arguments.plain_on)
    for step in range(_TIMED_STEPS):
        row = torch.tensor(windows.x[None, step * mesh.size() + dist.get_rank()].astype("int64"))
        model(row, labels=row, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    if not dist.get_rank():
        print(mesh.size() / statistics.median(after - before for before, after in pairwise(times)))
    dist.destroy_process_group()


def _speed(arguments: argparse.Namespace, data: Path) -> str:
    def plain() -> float:
        return float(_torchrun(2, "benchmarks.sharding", *sys.argv[1:], "--plain-on", data).output.split()[-1])

    def ours() -> float:
        with tempfile.TemporaryDirectory() as run:
            _cm6(arguments, data, run, 2, "train.shard=true", f"train.max_steps={_TIMED_STEPS}", "run.log_every=1")
            return logged(RunFolder(Path(run)), "speed/rows_per_second", lambda speeds: statistics.median(speeds[1:]))

    speeds = dict(zip(("plain FSDP2", "cm6"), alternating(arguments.rounds, plain, ours), strict=True))
    rows = [(name, f"{arguments.block_size * x:.1f}", f"{x / speeds['plain FSDP2']:.2f}") for name, x in speeds.items()]
    return table(rows, ("", "tokens a second", "ratio"))


def main() -> None:
    parts = {"memory": _memory, "speed": _speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M", help="one of Llama's build")
    parser.add_argument("--block-size", type=int, default=128, help="tokens in a lane")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--plain-on", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plain_on:
        _be_plain(arguments)
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        prepare_text([arguments.text], data, arguments.model, arguments.block_size, validation_share=0)
        print(parts[arguments.part](arguments, data))


if __name__ == "__main__":
    main()
