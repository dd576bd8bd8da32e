"""`cm6 inspect`: what a curriculum holds, or what a run has seen and learned."""

from pathlib import Path
from typing import Any

from cm6.config.loading import load_config
from cm6.curriculum.breakdown import Breakdown, scheduled_breakdown
from cm6.curriculum.folder import open_curriculum
from cm6.curriculum.manifest import MANIFEST, read_manifest
from cm6.errors import UserError
from cm6.files import read_json
from cm6.rows import KINDS, PHASES
from cm6.run.folder import RunFolder
from cm6.tables import Cell, table

_COUNTS = ("unique_states", "decision_exposures", "prediction_targets")


def inspect(path: Path) -> dict[str, Any]:
    if (path / MANIFEST).exists():
        curriculum = open_curriculum(path)
        manifest = curriculum.manifest.model_dump(exclude={"dependencies"})
        return {"type": "curriculum"} | manifest | {"breakdown": scheduled_breakdown(curriculum)}
    folder = RunFolder(path)
    if not folder.status.exists():
        raise UserError(f"{path} is neither a curriculum nor a run: it has no {MANIFEST} or {folder.status.name}.")
    record = read_json(folder.results) if folder.results.exists() else _from_checkpoint(folder)
    return {"type": "run", "status": folder.read_status(), "baselines": _baselines(folder, record)} | record


def _from_checkpoint(folder: RunFolder) -> dict[str, Any]:
    # Only a run that is still under way needs torch.
    from cm6.run.results import summary
    from cm6.run.resume import newest_sound

    checkpoint = newest_sound(folder)
    if checkpoint is None:
        raise UserError(f"{folder.path} has no checkpoint yet. Its status.json says how far it is.")
    return summary(checkpoint)


def _baselines(folder: RunFolder, record: dict[str, Any]) -> dict[str, float]:
    """They are in the curriculum, so they are left out once that has moved."""
    try:
        data = load_config(folder.config).run.data
        manifest = read_manifest(data) if data else None
    except UserError:
        return {}
    same = manifest is not None and manifest.hashes() == record["identity"]["curriculum"]["sha256"]
    return manifest.preparation.get("baselines", {}) if manifest and same else {}


def render_inspection(report: dict[str, Any]) -> str:
    if report["type"] == "curriculum":
        keys = ("readiness", "seed", "theory_layout", "schedule_entries", "schedule_sha256", "validation_states")
        facts = table((key, f"{report[key]}") for key in keys)
        return f"{facts}\n\n{_breakdown_table(report['breakdown'])}"
    status, exposures = report["status"], report["exposures"]
    entries = exposures["cursor"] + exposures["entries_not_trained"]
    facts = table(
        [
            ("state", f"{status['state']}: {status['reason']}"),
            ("committed", f"step {report['steps']:,}, cursor {exposures['cursor']:,} of {entries:,}"),
            ("order_hash", exposures["order_hash"]),
            ("exact", "yes" if report["exact"] else f"no: its {' and '.join(report['inexact'])} changed"),
        ]
    )
    return "\n\n".join(filter(None, [facts, _breakdown_table(report["breakdown"]), _scores_table(report)]))


def _breakdown_table(breakdown: Breakdown) -> str:
    rows: list[tuple[Cell, ...]] = []
    for cell, counts in sorted(breakdown.items()):
        _, phase, kind = map(int, cell.split("/"))
        rows.append((cell, f"{PHASES[phase]}, {KINDS[kind]}", *(counts[name] for name in _COUNTS)))
    rows.append(("all", "", *(sum(counts[name] for counts in breakdown.values()) for name in _COUNTS)))
    return table(rows, ("source/phase/kind", "", *(name.replace("_", " ") for name in _COUNTS)))


def _scores_table(report: dict[str, Any]) -> str:
    rows: list[tuple[Cell, ...]] = []
    if recent := report["metrics"]["train"]:
        rows.append(("training, last steps", "", f"{recent['loss']:.4f}", f"{recent['accuracy']:6.1%}"))
    if validation := report["metrics"]["validation"]:
        for part, score in sorted(validation.items()):
            name = f"validation, {part.replace('_', ' ')}"
            rows.append((name, score["states"], f"{score['loss']:.4f}", f"{score['accuracy']:6.1%}"))
        for name, accuracy in report["baselines"].items():
            rows.append((f"baseline: {name.replace('_', ' ')}", validation["all"]["states"], "", f"{accuracy:6.1%}"))
    return table(rows, ("", "states", "loss", "accuracy")) if rows else ""
