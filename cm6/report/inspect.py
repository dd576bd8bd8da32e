"""`cm6 inspect`: what a curriculum holds, or what a run has seen and learned."""

import math
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from cm6.data.breakdown import scheduled_breakdown
from cm6.data.curriculum import Curriculum, entries_of, theory_windows
from cm6.data.folder import open_curriculum
from cm6.data.manifest import MANIFEST
from cm6.errors import UserError
from cm6.report.earlier import described
from cm6.report.showings import describe_entries
from cm6.store.folder import RunFolder
from cm6.store.lineage import lineage, pretrained_sha256
from cm6.store.losses import read_losses
from cm6.store.record import Record, open_record
from cm6.types import Array

_CURVE_POINTS = 200
_HARDEST = 12


def inspect(path: Path, data: Path | None = None) -> dict[str, Any]:
    if (path / MANIFEST).exists():
        curriculum = open_curriculum(path)
        manifest = curriculum.manifest.model_dump(exclude={"dependencies"})
        contents = {"breakdown": scheduled_breakdown(curriculum), "theory_windows": _windows(curriculum)}
        return {"type": "curriculum"} | manifest | contents
    folder, report = RunFolder(path), run_summary(path)
    try:
        record = open_record(path, data)
    except UserError as error:
        if data:
            raise
        return report | {"note": f"Some parts are left out. {error}"}
    # A live run may have saved again since its checkpoint was read.
    return report | _from_curriculum(Record(folder, record.curriculum, record.plan, report["steps"]))


def run_summary(path: Path) -> dict[str, Any]:
    """All that needs no curriculum."""
    folder = RunFolder(path)
    if (path / MANIFEST).exists():
        raise UserError(f"{path} is a curriculum, and only runs go side by side. Inspect it on its own.")
    if not folder.status.exists():
        raise UserError(f"{path} is neither a curriculum nor a run: it has no {MANIFEST} or {folder.status.name}.")
    report: dict[str, Any] = {"type": "run", "live": folder.is_live(), "status": folder.read_status()}
    report |= _from_checkpoint(folder)
    ancestors = lineage(path, report["identity"])
    pretrained = pretrained_sha256(report["identity"], ancestors)
    return report | {"earlier_training": described(ancestors), "pretrained_sha256": pretrained}


def _from_checkpoint(folder: RunFolder) -> dict[str, Any]:
    # Only a run needs torch.
    from cm6.store.results import summary
    from cm6.store.resume import NoSoundCheckpoint, newest_sound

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
    curves = {"train": [{"step": int(at[-1]) + 1, "loss": float(losses[at].mean())} for at in stretches if len(at)]}
    for name in ("validations", "probes"):
        curves[name] = [{"step": step} | scores for step, scores in sorted(metrics[name].items()) if scores]
    return summary(checkpoint) | results | {"curves": curves}


def _from_curriculum(record: Record) -> dict[str, Any]:
    windows = _windows(record.curriculum)
    for window in windows:
        if steps := record.plan.steps_of(range(window["first_entry"], window["last_entry"] + 1)):
            window.update(first_step=steps[0], last_step=steps[-1])
    stages = record.curriculum.manifest.preparation.get("stages")
    return ({"preparation": {"stages": stages}} if stages else {}) | {
        "planned_steps": record.plan.steps,
        "baselines": record.curriculum.manifest.preparation.get("baselines", {}),
        "theory_windows": windows,
        "loss_by_showing": {name: _loss_by_showing(record, states) for name, states in record.curriculum.repeated()},
        "hardest": _hardest(record),
    }


def _windows(curriculum: Curriculum) -> list[dict[str, int]]:
    windows = theory_windows(curriculum).items()
    return [{"showing": showing, "first_entry": at[0], "last_entry": at[-1]} for showing, at in windows]


def _loss_by_showing(record: Record, states: Array) -> list[float | None]:
    entries = np.concatenate(list(entries_of(record.curriculum, states)))
    entries = entries[entries < record.cursor]
    found, showings = read_losses(record.folder, entries), record.curriculum.schedule["ordinal"][entries]
    passes = record.curriculum.passes_of(record.curriculum.schedule["record"][entries].astype(np.int64), showings)
    showings = showings if passes is None else passes
    losses, weights = found.values["loss"], np.ones(len(found)) if found.weights is None else found.weights
    known = ~np.isnan(losses + weights)
    most = record.curriculum.most_showings if passes is None else _most_passes(record)
    totals, counts = (np.bincount(showings[known], part[known], most).tolist() for part in (losses * weights, weights))
    return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def _most_passes(record: Record) -> int:
    stages = record.curriculum.manifest.preparation["stages"]
    return max(math.ceil(sum(stage[name]["passes"] for stage in stages) - 1e-9) for name in stages[0])


def _hardest(record: Record) -> list[dict[str, Any]]:
    """From the later half of the run, because at first everything is hard."""
    entries = np.arange(record.cursor // 2, record.cursor)
    losses = read_losses(record.folder, entries).values["loss"]
    hardest = np.argsort(-losses, kind="stable")[:_HARDEST]
    return describe_entries(record, entries[hardest[~np.isnan(losses[hardest])]])
