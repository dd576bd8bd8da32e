"""Runs the checks, and stamps the manifest with the verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cm6.audit import chess_rows, structure
from cm6.audit.structure import Arrays, Fault
from cm6.curriculum.manifest import READY, Manifest, read_manifest, write_manifest
from cm6.files import sha256_file

REVIEWER = "the cm6 audit program; no person"
FAILED = "audit_failed"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]

    def problems(self) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in self.checks if not check.passed]


def audit(folder: Path, full: bool = False) -> Verdict:
    """Check up to the first fault, since each check relies on those before it."""
    manifest = read_manifest(folder)
    verdict = Verdict([])
    for name, check in _checks(folder, manifest, full):
        try:
            verdict.checks.append(Check(name, True, check()))
        except Fault as fault:
            verdict.checks.append(Check(name, False, str(fault)))
            break
    stamp = (
        {"readiness": FAILED, "reviewer": None} if verdict.problems() else {"readiness": READY, "reviewer": REVIEWER}
    )
    if (stamped := manifest.model_copy(update=stamp)) != manifest:
        write_manifest(folder, stamped)
    return verdict


def _checks(folder: Path, manifest: Manifest, full: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    arrays: Arrays = {}

    def check_arrays() -> str:
        arrays.update(structure.load_arrays(folder, manifest))
        return "types and lengths agree with the manifest"

    yield "hashes", partial(_check_hashes, folder, manifest)
    yield "arrays", check_arrays
    yield "labels", partial(structure.check_labels, arrays, manifest)
    yield "rows", partial(structure.check_rows, arrays, manifest)
    yield "ties", partial(structure.check_ties, arrays, manifest)
    yield "balance", partial(structure.check_balance, arrays, manifest)
    yield "showings", partial(structure.check_showings, arrays, manifest)
    yield "spacing", partial(structure.check_spacing, arrays, manifest)
    yield "summary", partial(structure.check_summary, arrays, manifest)
    if manifest.rows.layout == chess_rows.LAYOUT:
        yield "contexts", partial(chess_rows.check_contexts, arrays, manifest)
        yield "legality", partial(chess_rows.check_legality, arrays, manifest, full)


def _check_hashes(folder: Path, manifest: Manifest) -> str:
    for name, expected in manifest.hashes().items():
        if not (folder / name).is_file():
            raise Fault(f"{name} is missing")
        if sha256_file(folder / name) != expected:
            raise Fault(f"the sha256 of {name} differs from the manifest's")
    return f"{len(manifest.hashes())} files"
