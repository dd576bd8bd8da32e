"""Runs the checks, and stamps the manifest with the verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cm6.chess.audit import legality as chess_rows
from cm6.chess.audit import order, structure
from cm6.chess.audit.structure import Arrays, Caution, Fault
from cm6.data.manifest import READY, Manifest, read_manifest, write_manifest
from cm6.files import sha256_file
from cm6.text import audit as windows

REVIEWER = "the cm6 audit program; no person"
FAILED = "audit_failed"

_WINDOW_CHECKS = {"tokens": windows.check_tokens, "windows": windows.check_windows}
_DECISION_CHECKS = {
    "labels": structure.check_labels,
    "rows": structure.check_rows,
    "ties": structure.check_ties,
    "balance": structure.check_balance,
    "showings": order.check_showings,
    "spacing": order.check_spacing,
    "summary": structure.check_summary,
}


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


def audit(folder: Path, full: bool = False, workers: int | None = None) -> Verdict:
    """Check up to the first fault, since each check relies on those before it."""
    manifest = read_manifest(folder)
    verdict = Verdict([])
    for name, check in _checks(folder, manifest, full, workers):
        try:
            verdict.checks.append(Check(name, True, check()))
        except Caution as caution:
            verdict.checks.append(Check(name, True, str(caution), warning=True))
        except Fault as fault:
            verdict.checks.append(Check(name, False, str(fault)))
            break
    stamp = (
        {"readiness": FAILED, "reviewer": None} if verdict.problems() else {"readiness": READY, "reviewer": REVIEWER}
    )
    if (stamped := manifest.model_copy(update=stamp)) != manifest:
        write_manifest(folder, stamped)
    return verdict


def _checks(
    folder: Path, manifest: Manifest, full: bool, workers: int | None
) -> Iterator[tuple[str, Callable[[], str]]]:
    arrays: Arrays = {}

    own_chess = manifest.rows.layout == chess_rows.LAYOUT

    def check_arrays() -> str:
        arrays.update((windows.load_streams if manifest.rows.block_size else structure.load_arrays)(folder, manifest))
        return "types and lengths agree with the manifest"

    yield "hashes", partial(_check_hashes, folder, manifest)
    yield "arrays", check_arrays
    checks = _WINDOW_CHECKS if manifest.rows.block_size else _DECISION_CHECKS
    yield from ((name, partial(check, arrays, manifest)) for name, check in checks.items())
    yield "mixing", partial(order.check_mixing, arrays, manifest, by_game=own_chess)
    if own_chess:
        yield "contexts", partial(chess_rows.check_contexts, arrays, manifest)
        yield "legality", partial(chess_rows.check_legality, arrays, manifest, full, workers)


def _check_hashes(folder: Path, manifest: Manifest) -> str:
    for name, expected in manifest.hashes().items():
        if not (folder / name).is_file():
            raise Fault(f"{name} is missing")
        if sha256_file(folder / name) != expected:
            raise Fault(f"the sha256 of {name} differs from the manifest's")
    return f"{len(manifest.hashes())} files"
