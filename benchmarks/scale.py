"""Time and peak private memory of starts, resumes and saves, on 16.26 million states and on a tenth of that."""

import shutil
import tempfile
import time
import tracemalloc
from datetime import timedelta
from functools import partial
from pathlib import Path

from benchmarks.inputs import FULL_SIZE, TENTH_SIZE, curriculum_of
from benchmarks.measure import Cost, growth_table, logged, median_costs, python
from cm6.chess.schedule import Order, paired_entries, stored_labels
from cm6.config.loading import load_config
from cm6.data.schedule import write_schedule
from cm6.files import read_json
from cm6.store.checkpoint import write_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.losses import fit_losses
from cm6.train.setup import set_up
from cm6.train.team import join_team
from cm6.train.training import Training

_CONFIG = "cpu"
_STEPS_LEFT = 100


def schedule(data: Path, scratch: Path) -> Cost:
    """Its memory is all that Python and NumPy allocate. The labels are memory maps."""
    tracemalloc.start()
    started = time.perf_counter()
    write_schedule(scratch / "schedule.bin", paired_entries(stored_labels(data), Order()))
    cost = Cost(time.perf_counter() - started, tracemalloc.get_traced_memory()[1], "")
    tracemalloc.stop()
    return cost


def go_on(data: Path, paused: RunFolder, out: RunFolder, steps: int = 1, *flags: str) -> Cost:
    """A whole launch: it verifies the curriculum, takes up a copy of the run, trains so many steps and saves."""
    shutil.rmtree(out.path, ignore_errors=True)
    shutil.copytree(paused.path, out.path)
    pause = f"--set=run.stop_after_step={max(out.checkpoint_steps(), default=0) + steps}"
    return python("-m", "cm6.train", "--config", _CONFIG, "--data", data, "--run-dir", out.path, pause, *flags)


def skip_to_the_end(data: Path, run: RunFolder) -> None:
    """Write the checkpoint that hours of training would leave, but for its weights."""
    with join_team(timedelta(minutes=1)) as team:
        training = Training(set_up(load_config(_CONFIG, [f"run.data={data}"]), team), read_json(run.identity))
        plan = training.setup.plan
        step = plan.steps - _STEPS_LEFT
        training.ledger.assume(plan.cursor(step))
        training.history = {name: [1.0] * step for name in training.history}
        write_checkpoint(run.checkpoint(step), training.checkpoint() or {})
    fit_losses(run, plan.cursor(step), weighted=False)


def stages(states: int, scratch: Path) -> tuple[dict[str, Cost], float]:
    """The costs, and the share of training's time that its saves hold it up."""
    data = curriculum_of(states)
    costs = {"the schedule alone": schedule(data, scratch), "audit": python("-m", "cm6", "audit", data)}
    new, early, late, out = (RunFolder(scratch / name) for name in ("new", "early", "late", "out"))
    new.path.mkdir()
    go_on(data, new, early)
    go_on(data, new, late)
    skip_to_the_end(data, late)
    launches = median_costs(3, *(partial(go_on, data, run, out) for run in (new, early, late)))
    costs |= zip(("start, a step and a save", "… from a resume at step 1", "… near the end"), launches, strict=True)
    saving = go_on(data, late, out, _STEPS_LEFT - 1, "--set=run.checkpoint_every=20")
    stall, write = (logged(out, f"speed/checkpoint_{part}_seconds") for part in ("stall", "write"))
    costs["a save: training waits"] = Cost(stall, saving.private_bytes, "")
    costs["a save: in the background"] = Cost(write, saving.private_bytes, "")
    config = load_config(_CONFIG)
    rows_between_saves = (config.run.checkpoint_every or 0) * config.train.lanes * config.train.micro_batch
    return costs, stall * logged(out, "speed/rows_per_second") / rows_between_saves


def main() -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        (small, _), (large, stall_share) = stages(TENTH_SIZE, Path(first)), stages(FULL_SIZE, Path(second))
    print(growth_table((TENTH_SIZE, FULL_SIZE), small, large))
    print(f"At full size, saves at {_CONFIG}.yaml's interval hold training up for {stall_share:.2%} of its time.")


if __name__ == "__main__":
    main()
