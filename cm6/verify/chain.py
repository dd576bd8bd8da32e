"""Checks the links in order, up to the first that breaks, since each rests on those before it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch

from cm6 import builtin
from cm6.data.items import Datasets
from cm6.errors import MissingExtra, RunFailure, UserError, explain
from cm6.files import sha256_file
from cm6.store.folder import ADAPTER_WEIGHTS, CONVERTED_RECORD, EXPORT_CONFIG, EXPORT_WEIGHTS, RunFolder, export_record
from cm6.store.lineage import lineage
from cm6.store.proof import Proof
from cm6.store.results import final_state_sha256
from cm6.store.weights import CONVERTED_FORMAT, load_weights
from cm6.tables import not_measured_text, printable, table
from cm6.task import Task
from cm6.upgrades import why_inexact
from cm6.verify import written
from cm6.verify.retraining import Retraining
from cm6.verify.written import Broken, CannotCheck, Evidence, Finding

_OF_AN_EDITED_FILE = (KeyError, TypeError, ValueError, AttributeError)


def verify(
    run: Path,
    data: Path | Datasets | None = None,
    export: Path | None = None,
    full: bool = False,
    task: type[Task] | str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Nothing is written. A mistake in the arguments raises UserError, and one in the files gives FAIL."""
    folder = RunFolder(run)
    if not (folder.status.exists() or folder.identity.exists()):
        folder.read_status()
    if export and not any((export / name).exists() for name in (EXPORT_CONFIG, EXPORT_WEIGHTS, CONVERTED_RECORD)):
        raise UserError(f"{export} is not an export. Name a folder from `cm6 export`.")
    path, datasets = (None, data) if isinstance(data, Datasets) else (data, None)
    evidence = Evidence(folder, path, datasets, export, full, folder.checkpoint_steps())
    links: list[dict[str, Any]] = []
    broken = None
    with ExitStack() as held:
        for name, link in _links(evidence, Retraining(evidence, held, task, trust_code)).items():
            try:
                level, detail = ("not checked", "") if broken else link()
            except MissingExtra:
                raise  # It is no fault of the run's.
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
        "status": "FAIL" if broken else _status(evidence),
        "first_broken": broken,
        "full": full,
        "links": links,
        "steps": steps,
        "recomputed_steps": evidence.recomputed_steps,
        "compared_by_value": evidence.compared_by_value,
        "largest_gap": evidence.largest_gap,
        "doubt": evidence.doubt,
        "inexact": last["inexact"] if last else None,
        "not_measured": [*Proof.of(last).not_measured, *Proof.of(last).gaps_between_launches()] if last else None,
    }


def _status(evidence: Evidence) -> str:
    if evidence.doubt or not evidence.recomputed_steps:
        return "UNPROVEN"
    return "CONSISTENT" if evidence.compared_by_value else "PASS"


def _links(evidence: Evidence, again: Retraining) -> dict[str, Callable[[], Finding]]:
    return {
        "settings": lambda: written.settings(evidence),
        "curriculum": lambda: written.curriculum(evidence),
        "earlier training": lambda: written.earlier_training(evidence),
        "step 0": again.step_zero,
        "checkpoints": lambda: written.checkpoints(evidence),
        "losses": lambda: written.losses(evidence),
        "replay": again.replay,
        "final weights": lambda: written.final_weights(evidence),
        "results": lambda: written.results(evidence),
        "export": lambda: _export(evidence, again),
    }


def _reason(error: Exception) -> str:
    if isinstance(error, _OF_AN_EDITED_FILE):
        return f"a file is not as cm6 writes it ({explain(error)})"
    return (str(error) if isinstance(error, Broken) else explain(error)).rstrip(".")


def _export(evidence: Evidence, again: Retraining) -> Finding:
    """One for transformers is compared with the run's weights once those are converted again."""
    if (path := evidence.export) is None:
        return "not checked", "name one with --export"
    record = export_record(path)
    converted = record.get("format") == CONVERTED_FORMAT
    if not converted and load_weights(path).sha256 != record["final_state_sha256"]:
        raise Broken(f"its weights don't have the hash in its {EXPORT_CONFIG}")
    evidence.require_identity(record["identity"], "the export")
    lineage(path, record["identity"])
    own = ADAPTER_WEIGHTS if record.get("adapter") else EXPORT_WEIGHTS
    files, step = record.get("files_sha256", {}) | {own: record["safetensors_sha256"]}, record["step"]
    for name, sha256 in files.items():
        if sha256_file(path / name) != sha256:
            raise Broken(f"{name} has changed since it was exported")
    level, tensors = again.weights_at(step)
    if isinstance(tensors, str):
        return level, tensors
    same = final_state_sha256(tensors) == record["final_state_sha256"]
    if same and converted:
        if (trained := again.trained(tensors, step)) is None:
            return "not checked", "to convert the weights would run the task's code: add --trust-code"
        stored = safetensors.torch.load_file(path / own)
        same = builtin.load(builtin.HF_HOLDS)(stored, trained, own == ADAPTER_WEIGHTS)
    if not same:
        raise Broken(f"it doesn't hold the run's weights of step {step:,}")
    unlisted = sorted({file.name for file in path.glob("[!.]*")} - {*files, EXPORT_CONFIG, CONVERTED_RECORD})
    return level, f"the weights of step {step:,}" + "".join(f"; not {name}" for name in unlisted)


def render_verification(report: dict[str, Any]) -> str:
    links, broken = report["links"], report["first_broken"]
    rows = [(link["link"], link["result"], "" if link["link"] == broken else link["detail"]) for link in links]
    details = {link["link"]: link["detail"] for link in links}
    lines = [f"The run is not exact: {why_inexact(report['inexact'])}."] if report["inexact"] else []
    if report["not_measured"]:
        lines.append(f"Not measured while it trained: {not_measured_text(report['not_measured'])}.")
    count = f"{report['recomputed_steps']:,}" + ("" if report["steps"] is None else f" of {report['steps']:,}")
    if broken:
        verdict = f"FAIL: the first broken link is {broken}: {details[broken]}. {count} steps were recomputed."
    elif report["status"] == "PASS":
        verdict = f"PASS: no link that was checked is broken, and {count} steps were recomputed."
        verdict += " --full recomputes them all." * (report["recomputed_steps"] < report["steps"])
    elif report["status"] == "CONSISTENT":
        verdict = (
            f"CONSISTENT: {report['compared_by_value']}, so no bitwise proof is possible here. {count} steps were "
            "recomputed, and agree with the record within rounding. The way from each checkpoint to the next is not "
            "checked."
        )
    elif report["doubt"]:
        verdict = f"UNPROVEN: {report['doubt']}. {count} steps were recomputed."
    else:
        verdict = f"UNPROVEN: the records agree, but {count} steps were recomputed: {details['replay']}."
    return "\n".join([table(rows, ("link", "result", "")), "", *lines, printable(verdict)])
