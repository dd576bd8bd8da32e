"""The last step of every kind of `prepare`."""

import sys
from pathlib import Path

from cm6.audit.review import audit
from cm6.errors import RunFailure, UserError


def pass_audit(folder: Path, users_own: bool = False, workers: int | None = None) -> None:
    """If the rows or their order are the user's own, a fault that the audit finds is theirs to mend."""
    verdict = audit(folder, workers=workers)
    if problems := "; ".join(verdict.problems()):
        if users_own:
            raise UserError(f"The input fails the audit, at {problems}. Mend that, and prepare it again.")
        raise RunFailure(f"The new curriculum failed its audit, which is a fault in cm6: {problems}")
    for check in verdict.checks:
        if check.warning:
            print(f"cm6: WARNING: {check.detail}.", file=sys.stderr)
