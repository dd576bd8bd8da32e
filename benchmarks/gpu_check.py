"""Is the step right, exact and fast on this GPU? The parts come most important first, under one time limit.

report.txt is written again after each part, beside that part's log. One that fails doesn't stop the others.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.job import CHECKOUT, wait_for
from cm6.errors import UserError
from cm6.files import atomic_write
from cm6.hardware.gpus import choose_device
from cm6.report.compare import compare
from cm6.store.folder import RunFolder
from cm6.tables import table

_STEPS = 40  # Past the ten in which DDP settles.
# Dropout brings the lanes' random states into it.
_EXACT = (f"train.max_steps={_STEPS}", "train.warmup_steps=5", "model.dropout=0.1", "run.checkpoint_every=15")
_SMALL = "model.kind=causal", "train.micro_batch=8", "train.max_steps=40", "run.checkpoint_every=10", "run.keep_last=9"
_WITHOUT_A_GPU = """import json, os, pathlib
os.environ["CUDA_VISIBLE_DEVICES"] = ""
from cm6.verify.chain import verify
"""
_TWINS = "tests/api/test_twins.py"  # weights, BatchNorm, an EMA and unused heads, on up to three processes
_BLAME = "tests/blame"
_COMMANDS = (
    "every command and example"  # It starts at once, beside the first parts, which mostly wait for the compiler.
)


class Failed(Exception):
    """A part has found a fault."""


@dataclass
class Visit:
    scratch: Path
    settings: Sequence[str]
    deadline: float
    log: Path  # of one part

    def python(self, *arguments: object, cache: str = "kernels", kill_when: Callable[[], bool] = bool) -> str:
        """Run to the end or until `kill_when`, and return the output. Launches with one `cache` share their kernels."""
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / cache)}
        command, killed = [sys.executable, *map(str, arguments)], False
        with self.log.open("ab") as log:
            start = log.tell()
            process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=CHECKOUT, env=environment, start_new_session=True
            )
        try:
            wait_for(lambda: process.poll() is not None or kill_when(), "it", self.deadline - time.monotonic())
            killed = process.poll() is None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # torchrun's workers die with it.
        if process.wait() and not killed:
            raise Failed(f"exit status {process.returncode}; see {self.log.name}")
        return self.log.read_bytes()[start:].decode(errors="replace")

    def torchrun(self, processes: int, *settings: str, module: str = "cm6.train") -> list[str]:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}", "-m", module]
        return [*launcher, "--config=two-gpu", *(f"--set={setting}" for setting in (*self.settings, *settings))]

    def training(self, run: str, processes: int, *settings: str) -> list[str]:
        paths = f"run.data={self.scratch / 'data'}", f"run.dir={self.scratch / run}"
        return self.torchrun(processes, *paths, *_EXACT, *settings)

    def same_as_first(self, run: str, first: str = "first") -> str:
        report = compare(self.scratch / first, self.scratch / run)
        if report["status"] != "PASS":
            raise Failed(report["parting"]["summary"])
        return "byte-identical"


def _data(visit: Visit) -> str:
    code = "from benchmarks.inputs import *; print(curriculum_of(TENTH_SIZE))"
    (visit.scratch / "data").symlink_to(visit.python("-c", code).splitlines()[-1])
    return "generated"


def _first_run(visit: Visit) -> str:
    visit.python(*visit.training("first", 1))
    return f"loss {RunFolder(visit.scratch / 'first').read_results()['metrics']['train']['loss']:.4f}"


def _killed(visit: Visit) -> str:
    run, command = RunFolder(visit.scratch / "killed"), visit.training("killed", 1)
    visit.python(*command, kill_when=lambda: len(run.checkpoint_steps()) > 1)
    wait_for(lambda: not run.is_live(), "the worker to die", seconds=10)
    if "Resuming after step" not in visit.python(*command):
        raise Failed("the run had ended before the kill")
    return visit.same_as_first("killed")


def _two_processes(visit: Visit) -> str:
    visit.python(*visit.training("two", 2))
    return visit.same_as_first("two")


def _paired(visit: Visit) -> str:
    visit.python(*visit.training("paired", 1), cache="other kernels")
    return visit.same_as_first("paired")


def _sharded(visit: Visit) -> str:
    settings = "train.shard=true", "train.compile=false", "train.max_steps=8"
    visit.python(*visit.training("sharded", 1, *settings))
    visit.python(*visit.training("moved", 2, *settings, "run.stop_after_step=4"))
    visit.python(*visit.training("moved", 1, *settings))
    return visit.same_as_first("moved", first="sharded")


def _for_a_cpu(visit: Visit) -> str:
    """Small runs without dropout, which stay beside the report. Their gaps show what a GPU's tolerance should be."""
    folder, found = visit.log.absolute().parent / "for-a-cpu", []
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    data, cm6 = folder / "data", ("-m", "cm6")
    visit.python(*cm6, "prepare", "tokens", CHECKOUT / "docs/python.md", "--block-size=32", "--out", data)
    for precision in ("fp32", "bf16"):
        settings = (f"--set={setting}" for setting in (*_SMALL, f"train.precision={precision}"))
        visit.python(*cm6, "train", "--data", data, "--run-dir", folder / precision, *settings)
        verify = f"print(json.dumps(verify(pathlib.Path({str(folder / precision)!r}))))"
        report = json.loads(visit.python("-c", _WITHOUT_A_GPU + verify).splitlines()[-1])
        if report["status"] != "CONSISTENT":
            raise Failed(f"{precision} is {report['status']} on the CPU: {report['links'][6]['detail']}")
        found.append(f"{report['largest_gap']:.3g} of the tolerance in {precision}")
    return "the largest gap is " + " and ".join(found)


def _speed(visit: Visit, processes: int) -> str:
    output = visit.python(*visit.torchrun(processes, module="benchmarks.loop"), "--turns=4", "--steps=50")
    return output[output.rindex(f"{processes} process(es) over") :]


def _bound(visit: Visit, processes: int) -> str:
    output = visit.python(*visit.training("checked", processes), "--check")
    return output[output.rindex("config and data") :]


def _cuda_graphs(visit: Visit) -> str:
    visit.python(*visit.training("graphs", 1, "train.cuda_graphs=true"))
    if len({RunFolder(visit.scratch / run).final_state.read_bytes() for run in ("first", "graphs")}) > 1:
        raise Failed("other weights than without them")
    return "the same weights as without them"


def _commands(visit: Visit) -> str:
    return visit.python("-m", "benchmarks.commands").splitlines()[-1]


def _tests(visit: Visit, which: Sequence[str]) -> str:
    return visit.python("-m", "pytest", "-m", "cuda", "-v", "-p", "no:cacheprovider", *which).splitlines()[-1]


def parts(processes: int) -> dict[str, Callable[[Visit], str]]:
    return {
        "data": _data,
        "first run": _first_run,
        "kill and resume": _killed,
        "two processes against one": _two_processes,
        "ordinary tasks beside plain torch": partial(_tests, which=[_TWINS]),
        "sharded on two processes against one": _sharded,
        "small runs that a CPU verifies": _for_a_cpu,
        "blame, with dropout in bf16": partial(_tests, which=[_BLAME]),
        _COMMANDS: _commands,  # It must have ended before anything is timed.
        "MFU and the cost of determinism": partial(_speed, processes=processes),
        "paired run with fresh kernels": _paired,
        "host or GPU": partial(_bound, processes=processes),
        "CUDA graphs": _cuda_graphs,
        "other tests marked cuda": partial(_tests, which=[f"--ignore={_TWINS}", f"--ignore={_BLAME}"]),
    }


def check(parts: dict[str, Callable[[Visit], str]], out: Path, seconds: float, settings: Sequence[str] = ()) -> bool:
    """Did every part pass in time?"""
    out.mkdir(parents=True, exist_ok=True)
    rows: dict[str, tuple[str, str, str]] = dict.fromkeys(parts, ("NOT REACHED", "", ""))
    machine = [f"torch {torch.__version__}", *map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ThreadPoolExecutor(1) as beside:
        deadline = time.monotonic() + seconds
        visits = {name: Visit(Path(scratch), settings, deadline, _log_of(name, out)) for name in parts}
        early = {name: beside.submit(_outcome, parts[name], visits[name]) for name in parts if name == _COMMANDS}
        for name, part in parts.items():
            rows[name] = early[name].result() if name in early else _outcome(part, visits[name])
            verdict = rows[name][0]
            print(f"{name}: {verdict}", flush=True)
            with atomic_write(out / "report.txt") as file:
                file.write(f"{', '.join(machine)}\n\n{_render(rows)}\n".encode())
            if time.monotonic() > visits[name].deadline:
                break
    return all(verdict == "PASS" for verdict, _, _ in rows.values())


def _log_of(name: str, out: Path) -> Path:
    return out / f"{name.lower().replace(' ', '-')}.log"


def _outcome(part: Callable[[Visit], str], visit: Visit) -> tuple[str, str, str]:
    """Its verdict, the time that it took, and what it found."""
    started = time.monotonic()
    visit.log.write_bytes(b"")
    try:
        verdict, finding = "PASS", part(visit)
    except TimeoutError:
        verdict, finding = "OUT OF TIME", ""
    except Exception as error:  # such as a missing first run
        verdict, finding = "FAIL", str(error)
    return verdict, f"{time.monotonic() - started:.0f} s", finding.strip()


def _render(rows: dict[str, tuple[str, str, str]]) -> str:
    short = [(name, verdict, took, "" if "\n" in text else text) for name, (verdict, took, text) in rows.items()]
    return "\n\n".join([table(short), *(f"{name}:\n{text}" for name, (_, _, text) in rows.items() if "\n" in text)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="launch/gpu-check.sh", description=__doc__)
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "runs/gpu-check"), metavar="DIR")
    parser.add_argument("--minutes", type=float, default=9.3, help="for all parts together (default: %(default)s)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as a smaller batch")
    arguments = parser.parse_args()
    try:
        if choose_device("auto").type != "cuda":
            raise UserError("torch sees no GPU. Check nvidia-smi, and that torch is a CUDA build.")
    except UserError as error:
        parser.exit(2, f"cm6: error: {error}\n")
    passed = check(parts(min(torch.cuda.device_count(), 2)), arguments.out, 60 * arguments.minutes, arguments.set)
    print(f"\n{(arguments.out / 'report.txt').read_text()}\nThis report and the logs are in {arguments.out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
