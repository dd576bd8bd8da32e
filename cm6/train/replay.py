"""`cm6 replay`: recomputes the steps between two kept checkpoints, in one process, and compares the bytes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from cm6.config.loading import load_config
from cm6.data.withheld import ids_sha256
from cm6.errors import UserError
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, describe, differences, run_identity
from cm6.store.parting import first_differing_step, first_differing_value
from cm6.store.resume import check_identity
from cm6.train.setup import set_up
from cm6.train.team import join_team
from cm6.train.training import Training
from cm6.upgrades import corrections_text


def replay(
    path: Path, first: int | None = None, last: int | None = None, data: Path | None = None, trust_code: bool = False
) -> dict[str, Any]:
    """By default, from the last checkpoint but one to the last. Nothing is written."""
    folder = RunFolder(path)
    folder.read_status()
    first, last = _interval(folder, first, last)
    start, end = read_checkpoint(folder.checkpoint(first)), read_checkpoint(folder.checkpoint(last))
    if not ((model := load_config(folder.config).model).built_in or trust_code):
        raise UserError(
            f"A replay runs the code that the run names, {model.kind!r}. If you trust it, add --trust-code."
        )
    with rebuilt(folder, data, start["identity"]) as training:
        training.restore(start)
        training.run_to(last)
        again = training.setup.team.gather(training.checkpoint())[0]
        corrections = training.corrections(start["environment"]["cm6"])
    assert again is not None
    step, tensor = first_differing_step(end, again), first_differing_value(end, again)
    return {
        "status": "FAIL" if step or tensor else "PASS",
        "from_step": first,
        "to_step": last,
        "step": step,
        "tensor": tensor,
        "environment_changes": differences(end["environment"], again["environment"]),
        "corrections": corrections,
    }


@contextmanager
def rebuilt(
    folder: RunFolder, data: Path | None, identity: Identity, values: Mapping[str, Any] = {}
) -> Iterator[Training]:
    """The run as its seed makes it. This imports the task that its config names, unless `values` name another."""
    own = {"run.stage_dir": None, "train.without": folder.without if identity["train"].get("without") else None}
    config = load_config(folder.config, values={**own, **({"run.data": data} if data else {}), **values})
    with join_team(timedelta(minutes=config.run.timeout_minutes)) as team:
        setup = set_up(config, team)
        hashes = identity["train"]["init_from"], ids_sha256(setup.curriculum.withheld)
        check_identity(identity, run_identity(config, setup.curriculum.manifest, *hashes, setup.loaded), folder)
        yield Training(setup, identity)


def _interval(folder: RunFolder, first: int | None, last: int | None) -> tuple[int, int]:
    kept = folder.checkpoint_steps()
    if last is None:
        last = max(kept, default=0)
    if first is None:
        first = max((step for step in kept if step < last), default=last)
    if first not in kept or last not in kept or first >= last:
        raise UserError(
            f"A replay needs two kept checkpoints, the earlier one first. {folder.path} has steps {kept}; "
            "run.keep_last and run.keep_every decide which are kept."
        )
    return first, last


def render_replay(report: dict[str, Any]) -> str:
    interval = f"steps {report['from_step'] + 1:,} to {report['to_step']:,}"
    if report["status"] == "PASS":
        return f"PASS: {interval} give the same weights, optimizer state, random state and ledger again."
    sentences = [f"FAIL: {interval} give other bytes."]
    if report["step"]:
        sentences.append(f"The loss or the gradient norm first differs at step {report['step']:,}.")
    if report["tensor"]:
        sentences.append(f"The first value that differs at the end is {report['tensor']}.")
    if report["corrections"]:
        sentences.append(f"Note that {corrections_text(report['corrections'])}.")
    if report["environment_changes"]:
        sentences.append(f"Note that {describe(report['environment_changes'], 'in the run', 'here')}.")
    return " ".join(sentences)
