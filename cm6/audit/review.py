"""Runs the checks, and stamps the manifest with the verdict."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cm6 import builtin
from cm6.audit import repeats
from cm6.audit.checking import Caution, Fault, NamedCheck, require_totals
from cm6.data.manifest import READY, Manifest, files_of, read_manifest, write_manifest
from cm6.errors import RunFailure, UserError
from cm6.files import sha256_file
from cm6.tables import table

REVIEWER = "the cm6 audit program; no person"
FAILED = "audit_failed"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    warning: bool = False


def problems(checks: list[Check]) -> list[str]:
    return [f"{check.name}: {check.detail}" for check in checks if not check.passed]


def examine(folder: Path, manifest: Manifest, full: bool = False, workers: int | None = None) -> list[Check]:
    """Check up to the first fault, since each check relies on those before it. Nothing is written."""
    checks = []
    for name, check in _checks(folder, manifest, full, workers):
        try:
            checks.append(Check(name, True, check()))
        except Caution as caution:
            checks.append(Check(name, True, str(caution), warning=True))
        except Fault as fault:
            checks.append(Check(name, False, str(fault)))
            break
    return checks


def audit(folder: Path, full: bool = False, workers: int | None = None) -> list[Check]:
    manifest = read_manifest(folder)
    checks = examine(folder, manifest, full, workers)
    readiness, reviewer = (FAILED, None) if problems(checks) else (READY, REVIEWER)
    if (stamped := manifest.model_copy(update={"readiness": readiness, "reviewer": reviewer})) != manifest:
        write_manifest(folder, stamped)
    return checks


def _checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield "hashes", partial(_check_hashes, folder, manifest)
    if manifest.parts:
        yield from repeats.checks(folder, manifest, lambda path, part: problems(examine(path, part, full, workers)))
    else:
        yield from builtin.load(builtin.LAYOUTS[manifest.rows.layout].checks)(folder, manifest, full, workers)
    if manifest.passes is not None and manifest.rows.steps != "listed":
        yield "passes", partial(repeats.check_later_passes, folder, manifest)
    yield "totals", partial(_check_totals, manifest)


def _check_totals(manifest: Manifest) -> str:
    entries, rows = manifest.schedule_entries, manifest.rows
    require_totals(manifest, decision_exposures=entries, prediction_targets=rows.targets * entries)
    if rows.inputs:
        slots = (rows.inputs + 1) * manifest.unique_states
        require_totals(manifest, input_slots=rows.inputs * entries, unique_serialized_slots=slots)
    return f"{entries:,} entries"


def _check_hashes(folder: Path, manifest: Manifest) -> str:
    try:
        paths = files_of(folder, manifest)
    except UserError as error:
        raise Fault(str(error)) from error
    for name in ("schedule.bin", *(file.path for file in manifest.dependencies)):  # A part's are for its own audit.
        if not paths[name].is_file():
            raise Fault(f"{name} is missing")
        if sha256_file(paths[name]) != manifest.hashes()[name]:
            raise Fault(f"the sha256 of {name} differs from the manifest's")
    return f"{len(manifest.hashes())} files"


def pass_audit(folder: Path, users_own: bool = False, workers: int | None = None) -> None:
    """For `prepare`. If the rows or their order are the user's own, a fault in them is theirs to mend."""
    checks = audit(folder, workers=workers)
    if found := "; ".join(problems(checks)):
        if users_own:
            raise UserError(f"The input fails the audit, at {found}. Fix the input, and prepare it again.")
        raise RunFailure(f"The new curriculum failed its audit, which is a bug in cm6: {found}")
    for check in checks:
        if check.warning:
            print(f"cm6: WARNING: {check.detail}.", file=sys.stderr)


def audit_report(folder: Path, full: bool = False) -> dict[str, Any]:
    checks = audit(folder, full)
    return {"status": "FAIL" if problems(checks) else "PASS", "checks": list(map(asdict, checks))}


def render_audit(report: dict[str, Any]) -> str:
    rows = [
        (check["name"], "WARNING" if check["warning"] else "ok" if check["passed"] else "FAILED", check["detail"])
        for check in report["checks"]
    ]
    verdict = "ready for training" if report["status"] == "PASS" else "not ready. Restore it, or prepare it again"
    return f"{table(rows)}\n{report['status']}: the curriculum is {verdict}."
