"""`cm6 compare`: did two runs end with the same bytes, and if not, where did they part?"""

from pathlib import Path
from typing import Any

from cm6.errors import UserError
from cm6.files import sha256_file
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.upgrades import comparable_results


def compare(first: Path, second: Path) -> dict[str, Any]:
    runs = RunFolder(first), RunFolder(second)
    for run in runs:
        if not (run.final_state.is_file() and run.results.is_file()):
            raise UserError(
                f"{run.path} has no result files yet (its state is {run.read_status().get('state')}). "
                "Run its training command again to finish it."
            )
    hashes = {
        one.name: [sha256_file(one), sha256_file(other)]
        for one, other in zip(*((run.final_state, run.results) for run in runs), strict=True)
    }
    identical = all(one == other for one, other in hashes.values())
    if not identical and len(set(hashes[runs[0].final_state.name])) == 1:
        as_now = [comparable_results(run.read_results()) for run in runs]
        identical = as_now[0] == as_now[1] and runs[0].read_results() != runs[1].read_results()
    report = {"status": "PASS" if identical else "FAIL", "paired_byte_identical": identical, "sha256": hashes}
    if identical:
        return report
    from cm6.store.divergence import find_parting  # A PASS needs no torch.

    return report | {"parting": find_parting(*runs)}


def render_comparison(report: dict[str, Any]) -> str:
    rows = [(name, *(digest[:16] for digest in pair)) for name, pair in report["sha256"].items()]
    verdict = "the two runs are bitwise identical." if report["paired_byte_identical"] else report["parting"]["summary"]
    if report["paired_byte_identical"] and any(one != other for one, other in report["sha256"].values()):
        verdict = "the two runs are bitwise identical, except for how two versions of cm6 write the results."
    if not report["paired_byte_identical"] and len(set(report["sha256"]["final_state.npz"])) == 1:
        verdict += " The final weights themselves are bitwise identical."
    return f"{table(rows, ('sha256', 'first', 'second'))}\n{report['status']}: {verdict}"
