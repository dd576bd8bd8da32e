"""`train.py --check`: a trial of a few steps that writes nothing to the run folder."""

import resource
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cm6.config.settings import Config
from cm6.files import json_text
from cm6.run.checkpoint import leaves
from cm6.run.folder import RunFolder
from cm6.step.flops import flops_per_row, peak_flops
from cm6.step.team import join_team
from cm6.tables import table
from cm6.train.launch import reporting_failure
from cm6.train.start import Start, begin, find_start
from cm6.train.training import Setup, Training, set_up

_WARM_UP_STEPS = 3
_TIMED_STEPS = 20


def check(config: Config, resume: Path | None, as_json: bool) -> None:
    with join_team(timedelta(minutes=config.run.timeout_minutes)) as team, reporting_failure(team, None):
        report = _trial(_begin(set_up(config, team), resume))
        if team.leader:
            print(json_text(report) if as_json else _render(report) + "\n", end="")


def _begin(setup: Setup, resume: Path | None) -> Training:
    """Refuse now what the launch would refuse after its wait in the queue. A run that has ended is tried afresh."""
    with tempfile.TemporaryDirectory() as empty:
        folder = RunFolder(setup.config.run.dir or Path(empty))
        start = setup.team.from_leader(lambda: find_start(setup, folder, resume, time.time(), set_aside=False))
    return begin(setup, Start(start.identity) if start.ended else start)


def _trial(training: Training) -> dict[str, Any]:
    setup, first_step = training.setup, training.step
    config, team, plan = setup.config, setup.team, setup.plan
    left = plan.steps - first_step
    warm_up = min(_WARM_UP_STEPS, left - 1)
    with training.batches() as batches:
        for steps in (warm_up, min(_TIMED_STEPS, left - warm_up)):
            started = time.perf_counter()
            for _ in range(steps):
                training.advance(next(batches))
            training.commit()
    step_seconds = (time.perf_counter() - started) / steps
    started = time.perf_counter()
    training.validate()
    validations = 1 + (left - 1) // (config.run.validate_every or plan.steps)
    run_seconds = left * step_seconds + validations * (time.perf_counter() - started)
    tensors = [leaf for _, leaf in leaves(training.checkpoint()) if isinstance(leaf, torch.Tensor)]

    cuda = setup.hardware.device.type == "cuda"
    flops = flops_per_row(config.model, setup.curriculum.manifest.rows) * plan.step_size / step_seconds
    peak = peak_flops(setup.hardware, team)
    return {
        "device": setup.hardware.name,
        "processes": team.size,
        "parameters": sum(weight.numel() for weight in training.learner.model.parameters()),
        "steps": left,
        "steps_tried": training.step - first_step,
        "rows_per_second": plan.step_size / step_seconds,
        "tflops": flops / 1e12,
        "mfu": peak and flops / peak,
        "expected_seconds": run_seconds,
        "host_memory_bytes": max(team.gather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)),
        "gpu_memory_bytes": max(team.gather(torch.cuda.max_memory_reserved())) if cuda else None,
        "checkpoint_bytes": sum(tensor.nbytes for tensor in tensors),
    }


def _render(report: dict[str, Any]) -> str:
    def megabytes(key: str) -> str:
        return f"{report[key] / 1e6:,.1f} MB" if report[key] else "none"

    mfu = f"{report['mfu']:.1%}" if report["mfu"] else "not known for this device and precision"
    return table(
        [
            ("config and data", f"sound; tried {report['steps_tried']} of the {report['steps']:,} steps to go"),
            ("device", f"{report['device']}, {report['processes']} process(es)"),
            ("parameters", f"{report['parameters']:,}"),
            ("throughput", f"{report['rows_per_second']:,.0f} rows/s, {report['tflops']:.3g} TFLOP/s"),
            ("MFU", mfu),
            ("expected run time", tqdm.format_interval(report["expected_seconds"])),
            ("host memory, a process", megabytes("host_memory_bytes")),
            ("GPU memory, a process", megabytes("gpu_memory_bytes")),
            ("one checkpoint", megabytes("checkpoint_bytes")),
        ]
    )
