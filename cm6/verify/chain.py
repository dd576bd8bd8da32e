"""Checks the links in order, up to the first that breaks, since each rests on those before it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cm6.errors import RunFailure, UserError, explain
from cm6.store.folder import EXPORT_CONFIG, EXPORT_WEIGHTS, RunFolder
from cm6.store.proof import Proof
from cm6.tables import printable, table
from cm6.upgrades import why_inexact
from cm6.verify import records
from cm6.verify.evidence import Broken, CannotCheck, Evidence, Finding
from cm6.verify.export import check_export
from cm6.verify.recomputing import Recomputation

_OF_AN_EDITED_FILE = (KeyError, TypeError, ValueError, AttributeError)


def verify(
    path: Path,
    data: Path | None = None,
    export: Path | None = None,
    full: bool = False,
    task: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Nothing is written. A mistake in the arguments raises UserError, and one in the files gives FAIL."""
    folder = RunFolder(path)
    if not (folder.status.exists() or folder.identity.exists()):
        folder.read_status()
    if export and not any((export / name).exists() for name in (EXPORT_CONFIG, EXPORT_WEIGHTS)):
        raise UserError(f"{export} is no export. Name a folder from `cm6 export`.")
    evidence = Evidence(folder, data, export, full, folder.checkpoint_steps())
    links: list[dict[str, Any]] = []
    broken = None
    with ExitStack() as held:
        for name, link in _links(evidence, Recomputation(evidence, held, task, trust_code)).items():
            try:
                level, detail = ("not checked", "") if broken else link()
            except CannotCheck as error:
                raise UserError(str(error)) from error
            except (Broken, UserError, RunFailure, OSError, *_OF_AN_EDITED_FILE) as error:
                if isinstance(error, _OF_AN_EDITED_FILE) and name in ("step 0", "replay"):
                    raise  # It may be the task's own.
                links.append({"link": name, "result": "BROKEN", "detail": _reason(error)})
                broken = name
            else:
                links.append({"link": name, "result": level, "detail": detail})
    last = evidence.terminal or evidence.newest
    steps = last["step"] if last else evidence.results["steps"] if not broken and evidence.results else None
    return {
        "status": "FAIL" if broken else "PASS" if evidence.recomputed_steps else "UNPROVEN",
        "first_broken": broken,
        "full": full,
        "links": links,
        "steps": steps,
        "recomputed_steps": evidence.recomputed_steps,
        "inexact": last["inexact"] if last else None,
        "not_measured": [*Proof.of(last).not_measured, *Proof.of(last).unmeasured_seams()] if last else None,
    }


def _links(evidence: Evidence, again: Recomputation) -> dict[str, Callable[[], Finding]]:
    return {
        "settings": lambda: records.settings(evidence),
        "curriculum": lambda: records.curriculum(evidence),
        "earlier training": lambda: records.earlier_training(evidence),
        "step 0": again.step_zero,
        "checkpoints": lambda: records.checkpoints(evidence),
        "losses": lambda: records.losses(evidence),
        "replay": again.replay,
        "final weights": lambda: records.final_weights(evidence),
        "results": lambda: records.results(evidence),
        "export": lambda: check_export(evidence, again),
    }


def _reason(error: Exception) -> str:
    if isinstance(error, _OF_AN_EDITED_FILE):
        return f"a file is not as cm6 writes it ({explain(error)})"
    return (str(error) if isinstance(error, Broken) else explain(error)).rstrip(".")


def render_verification(report: dict[str, Any]) -> str:
    links, broken = report["links"], report["first_broken"]
    rows = [(link["link"], link["result"], "" if link["link"] == broken else link["detail"]) for link in links]
    details = {link["link"]: link["detail"] for link in links}
    lines = [f"The run is not exact: {why_inexact(report['inexact'])}."] if report["inexact"] else []
    if report["not_measured"]:
        lines.append(f"Not measured while it trained: {', '.join(report['not_measured'])}.")
    count = f"{report['recomputed_steps']:,}" + ("" if report["steps"] is None else f" of {report['steps']:,}")
    if broken:
        verdict = f"FAIL: the first broken link is {broken}: {details[broken]}. {count} steps were recomputed."
    elif report["status"] == "PASS":
        verdict = f"PASS: no link that was checked is broken, and {count} steps were recomputed."
        verdict += " --full recomputes them all." * (report["recomputed_steps"] < report["steps"])
    else:
        verdict = f"UNPROVEN: the records agree, but {count} steps were recomputed: {details['replay']}."
    return "\n".join([table(rows, ("link", "result", "")), "", *lines, printable(verdict)])
