"""Runs the checks, and stamps the manifest with the verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cm6 import builtin
from cm6.audit import mix
from cm6.audit.files import Caution, Fault, NamedCheck
from cm6.data.manifest import READY, Manifest, files_of, read_manifest, write_manifest
from cm6.errors import UserError
from cm6.files import sha256_file

REVIEWER = "the cm6 audit program; no person"
FAILED = "audit_failed"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    warning: bool = False


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]

    def problems(self) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in self.checks if not check.passed]


def examine(folder: Path, manifest: Manifest, full: bool = False, workers: int | None = None) -> Verdict:
    """Check up to the first fault, since each check relies on those before it. Nothing is written."""
    verdict = Verdict([])
    for name, check in _checks(folder, manifest, full, workers):
        try:
            verdict.checks.append(Check(name, True, check()))
        except Caution as caution:
            verdict.checks.append(Check(name, True, str(caution), warning=True))
        except Fault as fault:
            verdict.checks.append(Check(name, False, str(fault)))
            break
    return verdict


def audit(folder: Path, full: bool = False, workers: int | None = None) -> Verdict:
    manifest = read_manifest(folder)
    verdict = examine(folder, manifest, full, workers)
    stamp = (
        {"readiness": FAILED, "reviewer": None} if verdict.problems() else {"readiness": READY, "reviewer": REVIEWER}
    )
    if (stamped := manifest.model_copy(update=stamp)) != manifest:
        write_manifest(folder, stamped)
    return verdict


def _checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield "hashes", partial(_check_hashes, folder, manifest)
    if manifest.parts:
        yield from mix.checks(folder, manifest, lambda path, part: examine(path, part, full, workers).problems())
        return
    yield from builtin.load(builtin.LAYOUTS[manifest.rows.layout][1])(folder, manifest, full, workers)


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
