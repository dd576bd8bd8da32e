"""`cm6 inspect`: what a curriculum holds, what a run has seen and learned, or several runs side by side."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cm6.config.settings import flattened
from cm6.data.curriculum import Curriculum, entries_of, focus_windows
from cm6.data.manifest import MANIFEST
from cm6.data.opening import open_curriculum
from cm6.data.passes import content_of
from cm6.data.plan import Plan
from cm6.errors import UserError
from cm6.report.overview import is_killed, render_overview, training_curve
from cm6.report.page import Page, Points, heading, line_plot
from cm6.report.showings import describe_entries
from cm6.store.folder import RunFolder
from cm6.store.identity import with_defaults
from cm6.store.ledger import Ledger
from cm6.store.lineage import past_of
from cm6.store.losses import hardest_entries, read_losses
from cm6.store.record import Record, open_record
from cm6.tables import Table
from cm6.types import Array, Report

_CURVE_POINTS = 200
_HARDEST = 12


def inspect(folders: Sequence[Path], data: Path | None = None) -> Report:
    """Several runs go side by side."""
    path, *others = folders
    if not others and (inside := _runs_in(path)):
        return _side_by_side([{"run": one.name} | _run_summary(one) for one in inside])
    if others:
        return _side_by_side([{"run": str(one)} | _run_summary(one) for one in folders])
    if (path / MANIFEST).exists():
        curriculum = open_curriculum(path)
        manifest = curriculum.manifest.model_dump(exclude={"dependencies"})
        contents = _breakdowns(curriculum, len(curriculum.schedule)) | _windows(curriculum)
        return {"type": "curriculum"} | manifest | contents
    report = _run_summary(path)
    try:
        record = open_record(path, data)
    except UserError as error:
        if data:
            raise
        return report | {"note": f"Some parts are left out. {error}"}
    # A live run may have saved again since its checkpoint was read.
    return _from_curriculum(replace(record, step=report["steps"])) | report


def _runs_in(path: Path) -> list[Path]:
    """Those that have a checkpoint or results, as in a sweep, if the folder is no run or curriculum itself."""
    if (path / MANIFEST).exists() or RunFolder(path).status.exists():
        return []
    inside = (RunFolder(one) for one in sorted(path.glob("*/")))
    return [one.path for one in inside if one.status.exists() and (one.checkpoint_steps() or one.results.exists())]


def _run_summary(path: Path) -> Report:
    """All that needs no curriculum."""
    folder = RunFolder(path)
    if (path / MANIFEST).exists():
        raise UserError(f"{path} is a curriculum, and only runs can be shown side by side. Inspect it on its own.")
    if not folder.status.exists():
        raise UserError(f"{path} is neither a curriculum nor a run: it has no {MANIFEST} or {folder.status.name}.")
    report: Report = {"type": "run", "live": folder.is_live(), "status": folder.read_status()}
    report |= _from_checkpoint(folder)
    return report | past_of(path, report["identity"])


def _from_checkpoint(folder: RunFolder) -> Report:
    # Only a run needs torch.
    from cm6.store.checkpoint_folder import NoSoundCheckpoint, newest_sound
    from cm6.store.results import summary

    results, checkpoint = folder.read_results() if folder.results.exists() else {}, None
    with suppress(NoSoundCheckpoint) if results else nullcontext():
        checkpoint = newest_sound(folder)
    if checkpoint is None:
        if not results:
            raise UserError(f"{folder.path} has no checkpoint yet. Its status.json says how far it is.")
        return results | {"curves": {"train": [], "validations": [], "probes": []}}
    metrics = checkpoint["metrics"]
    losses = metrics["steps"]["loss"].numpy()
    stretches = np.array_split(np.flatnonzero(~np.isnan(losses)), _CURVE_POINTS)
    curves: dict[str, list[dict[str, Any]]] = {
        "train": [{"step": int(at[-1]) + 1, "loss": float(losses[at].mean())} for at in stretches if len(at)]
    }
    for name, by_step in (("validations", metrics["validations"]), ("probes", metrics["probes"])):
        curves[name] = [{"step": step, **scores} for step, scores in sorted(by_step.items()) if scores]
    return summary(checkpoint) | results | {"curves": curves}


def _from_curriculum(record: Record) -> Report:
    curriculum, preparation = record.curriculum, record.curriculum.manifest.preparation
    report = _windows(curriculum, record.plan) | {
        "planned_steps": record.plan.steps,
        "baselines": preparation.get("baselines", {}),
        "loss_by_showing": {name: _loss_by_showing(record, states) for name, states in curriculum.repeated()},
        "hardest": _hardest(record),
    }
    if curriculum.manifest.parts:
        report |= {"preparation": {"stages": preparation["stages"]}} | _breakdowns(curriculum, record.cursor)
    return report


def _breakdowns(curriculum: Curriculum, cursor: int) -> Report:
    ledger = Ledger(curriculum)
    ledger.assume(cursor)
    return dict(zip(("breakdown", "breakdown_of_kind"), ledger.breakdowns(), strict=False))


def _windows(curriculum: Curriculum, plan: Plan | None = None) -> Report:
    windows = []
    for showing, entries in focus_windows(curriculum).items():
        windows.append({"showing": showing, "first_entry": entries[0], "last_entry": entries[-1]})
        if steps := plan and plan.steps_of(entries):
            windows[-1].update(first_step=steps[0], last_step=steps[-1])
    return {f"{focus}_windows": windows} if (focus := curriculum.leaves()[0][1].focus) else {}


def _loss_by_showing(record: Record, states: Array) -> list[float | None]:
    entries = np.concatenate(list(entries_of(record.curriculum, states)))
    entries = entries[entries < record.cursor]
    found, showings = read_losses(record.folder, entries), record.curriculum.schedule["ordinal"][entries]
    passes = record.curriculum.passes_of(record.curriculum.schedule["record"][entries].astype(np.int64), showings)
    showings = showings if passes is None else passes
    losses, weights = found.values["loss"], np.ones(len(found)) if found.weights is None else found.weights
    known = ~np.isnan(losses + weights)
    most = record.curriculum.most_showings if passes is None else record.curriculum.pass_count
    totals, counts = (np.bincount(showings[known], part[known], most).tolist() for part in (losses * weights, weights))
    return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def _hardest(record: Record) -> list[dict[str, Any]]:
    """Only the later half of the run counts: at first, everything is hard."""
    later = range(record.cursor // 2, record.cursor)
    return describe_entries(record, hardest_entries(record.folder, record.curriculum, later, _HARDEST))


def render_inspection(report: Report, folders: Sequence[Path]) -> Page:
    return _render_runs(report) if report["type"] == "runs" else render_overview(report, folders[0].resolve().name)


def _side_by_side(runs: list[Report]) -> Report:
    settings = [_settings(run["identity"]) for run in runs]
    keys = dict.fromkeys(key for one in settings for key in one)
    differing = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    for run, own in zip(runs, settings, strict=True):
        run["settings"] = {key: own.get(key) for key in differing}
    return {"type": "runs", "differing": differing, "runs": runs}


def _settings(identity: dict[str, Any]) -> dict[str, Any]:
    full = with_defaults(identity)
    hashes = {f"train.{name}": sha256[:8] for name in ("init_from", "without") if (sha256 := full["train"][name])}
    hashes |= {"pretrained": sha256[:8]} if (sha256 := identity.get("loaded", {}).get("weights_sha256")) else {}
    data = content_of({f"file {name}": sha256 for name, sha256 in identity["curriculum"]["sha256"].items()})[:8]
    return {"curriculum": data} | flattened({name: full[name] for name in ("model", "train")}) | hashes


def _validations(run: Report) -> Points:
    last = run["metrics"]["validation"]
    points = [(at["step"], at["all"]["loss"]) for at in run["curves"]["validations"]]
    return points or ([(run["steps"], last["all"]["loss"])] if last else [])


def _overview(report: Report) -> Table:
    rows = []
    for run in report["runs"]:
        losses = [loss for _, loss in _validations(run)]
        state = ("killed" if is_killed(run) else run["status"]["state"]) + ("" if run["exact"] else ", not exact")
        figures = run["metrics"]["train"].get("loss"), losses[-1] if losses else None, min(losses, default=None)
        settings = ("none" if value is None else str(value) for value in run["settings"].values())
        rows.append((run["run"], *settings, state, run["steps"], *("" if f is None else f"{f:.4f}" for f in figures)))
    return Table(("run", *report["differing"], "state", "steps", "training loss", "validation", "its best"), rows)


def _render_runs(report: Report) -> Page:
    runs, steps = report["runs"], max(run["steps"] for run in report["runs"])
    curves = {"Training loss": training_curve, "Validation loss": _validations}
    plots = [line_plot(title, [(run["run"], curve(run)) for run in runs], steps) for title, curve in curves.items()]
    return Page(f"cm6: {len(runs)} runs", [_overview(report), heading("Learning"), *plots])
