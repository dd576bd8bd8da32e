"""`train.py --check`: tries a few steps, and writes nothing to the run folder."""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import torch
from tqdm import tqdm

from cm6.checks.flops import peak_flops
from cm6.checks.memory import estimate, shortage
from cm6.config.loading import Request
from cm6.config.settings import Config
from cm6.data.curriculum import Curriculum
from cm6.distributed.world import World
from cm6.errors import UserError
from cm6.feed.prefetch import Batch
from cm6.files import json_text
from cm6.hardware.device import Hardware
from cm6.run.context import build_context
from cm6.run.failures import reporting_failure
from cm6.run.resume import StartingPoint, begin, find_start
from cm6.run.resume_check import ResumeCheck
from cm6.run.settings import world_and_settings
from cm6.run.trainer import Trainer
from cm6.store.folder import RunFolder
from cm6.store.nested import leaves
from cm6.store.tensor_files import Spread
from cm6.tables import rate_text, table

_WARM_UP_STEPS = {"cpu": 3, "cuda": 11}  # For ten steps, DDP waits for the GPU to time itself.
_TIMED_STEPS = 20


def check(request: Request, resume: Path | None, as_json: bool) -> None:
    """Refuse now what the launch would refuse after its wait in the queue. A run that has ended is tried afresh."""
    with (
        world_and_settings(request, resume) as (world, config),
        reporting_failure(world, None),
        tempfile.TemporaryDirectory() as empty,
    ):
        needs: dict[str, int] = {}
        foresee = partial(_foresee, config, world, needs, sys.stderr if as_json else sys.stdout)
        context = build_context(config, world, count_flops=True, before_building=foresee)
        folder = RunFolder(config.run.dir or Path(empty))
        start = find_start(context, folder, resume, set_aside=False)
        trainer, resume_check = begin(
            context, StartingPoint(start.identity) if start.ended else start, config.run.deadline, time.time()
        )
        report = _trial(trainer, resume_check, config.run.validate_every) | {"estimated_bytes": needs}
        if world.leader:
            print(json_text(report) if as_json else _render(report) + "\n", end="")


def _foresee(
    config: Config, world: World, found: dict[str, int], out: TextIO, hardware: Hardware, data: Curriculum
) -> None:
    """Say what a process will need, and refuse what can't fit."""
    if not world.leader:
        return
    if isinstance(needs := estimate(config, hardware, world.size, data), str):
        print(
            f"The memory can't be estimated, because the task doesn't run on tensors without values: {needs:.200}\n",
            file=out,
        )
        return
    found |= asdict(needs) | {"device": needs.on_device, "host": needs.on_host(hardware.device)}
    parts = {name.replace("_", " "): size for name, size in asdict(needs).items() if name != "checkpoint_copy"}
    lines = [
        ("a process will need, on its device", needs.on_device),
        *((f"  {name}", size) for name, size in parts.items() if size),
        ("and on the host, to save a checkpoint", needs.checkpoint_copy),
    ]
    print(table((name, f"{size / 1e6:,.1f} MB") for name, size in lines) + "\n", file=out, flush=True)
    if lack := shortage(needs, config.train, hardware.device, world):
        raise UserError(lack)


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    host_seconds: float  # to hand the device a step, at best
    lag_seconds: float  # for which the device went on after it was handed the last step

    def bound_by(self, lanes: int) -> str:
        """A GPU that is slower than its host falls behind until its queue is full, which a lane or two can do.

        >>> Timing(0.026, 0.009, 0.050).bound_by(lanes=1), Timing(0.034, 0.033, 0.001).bound_by(lanes=1)
        ('GPU', 'host')
        """
        return "GPU" if self.lag_seconds > self.step_seconds / lanes / 4 else "host"


def _time_steps(trainer: Trainer, batches: Iterator[Batch], steps: int) -> Timing:
    times = [time.perf_counter()]
    for _ in range(steps):
        trainer.advance(next(batches))
        times.append(time.perf_counter())
    if trainer.context.hardware.device.type == "cuda":
        torch.cuda.synchronize()
    done = time.perf_counter()
    trainer.record()
    host_seconds = min((after - before for before, after in pairwise(times)), default=0)
    return Timing((done - times[0]) / max(steps, 1), host_seconds, done - times[-1])


def _trial(trainer: Trainer, resume_check: ResumeCheck | None, validate_every: int | None) -> dict[str, Any]:
    context, first_step = trainer.context, trainer.step
    world, plan = context.world, context.plan
    left = plan.steps - first_step
    warm_up = min(_WARM_UP_STEPS[context.hardware.device.type], left - 1)
    with trainer.batches() as batches:
        if resume_check and warm_up:
            trainer.advance(next(batches))
            resume_check.compare(trainer)
        _time_steps(trainer, batches, first_step + warm_up - trainer.step)
        timing = _time_steps(trainer, batches, min(_TIMED_STEPS, left - warm_up))
    step_seconds = timing.step_seconds
    started = time.perf_counter()
    trainer.validate()
    validations = 1 + (left - 1) // (validate_every or plan.steps)
    run_seconds = left * step_seconds + validations * (time.perf_counter() - started)
    tensors = {id(leaf): leaf for _, leaf in leaves(trainer.checkpoint()) if isinstance(leaf, torch.Tensor | Spread)}

    cuda = context.hardware.device.type == "cuda"
    flops = (context.row_flops or 0) * plan.step_size / step_seconds
    peak = peak_flops(context.hardware, world)
    return {
        "device": context.hardware.name,
        "processes": world.size,
        "parameters": sum(weight.numel() for weight in trainer.task.parameters()),
        "steps": left,
        "steps_tried": trainer.step - first_step,
        "rows_per_second": plan.step_size / step_seconds,
        "tflops": flops / 1e12,
        "mfu": peak and flops / peak,
        "step_seconds": step_seconds,
        "host_seconds": timing.host_seconds if cuda else None,
        "bound_by": timing.bound_by(len(trainer.state.model.lane_states.lanes)) if cuda else None,
        "expected_seconds": run_seconds,
        "host_memory_bytes": max(world.gather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)),
        "gpu_memory_bytes": max(world.gather(torch.cuda.max_memory_reserved())) if cuda else None,
        "checkpoint_bytes": sum(one.shape.numel() * one.dtype.itemsize for one in tensors.values()),
    }


def _render(report: dict[str, Any]) -> str:
    def megabytes(key: str) -> str:
        return f"{report[key] / 1e6:,.1f} MB" if report[key] else "none"

    mfu = f"{report['mfu']:.1%}" if report["mfu"] else "not known for this device and precision"
    return table(
        [
            ("config and data", f"OK; tried {report['steps_tried']} of the {report['steps']:,} steps to go"),
            ("device", f"{report['device']}, {report['processes']} process(es)"),
            ("parameters", f"{report['parameters']:,}"),
            ("throughput", f"{rate_text(report['rows_per_second'])} samples/s, {report['tflops']:.3g} TFLOP/s"),
            ("MFU", mfu),
            *([("the step is bound by", _render_bound(report))] if report["bound_by"] else []),
            ("expected run time", tqdm.format_interval(report["expected_seconds"])),
            ("host memory, a process", megabytes("host_memory_bytes")),
            ("GPU memory, a process", megabytes("gpu_memory_bytes")),
            ("one checkpoint", megabytes("checkpoint_bytes")),
        ]
    )


def _render_bound(report: dict[str, Any]) -> str:
    step, host = (f"{1000 * report[key]:,.1f} ms" for key in ("step_seconds", "host_seconds"))
    if report["bound_by"] == "GPU":
        return f"the GPU: it takes {step}, and the host {host}"
    return f"the host, which takes {step}. Raise train.micro_batch, or try train.compile and train.cuda_graphs"
