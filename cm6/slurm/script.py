"""`cm6 sbatch`: the batch script, for those who have installed cm6 and have no checkout."""

from pathlib import Path

from cm6.errors import UserError
from cm6.files import atomic_write
from cm6.types import Report

_SCRIPT = Path(__file__).with_name("train.sbatch")


def write_script(out: Path) -> Report:
    """A file that is there may have the user's own edits."""
    if out.exists() and (out.is_dir() or out.read_bytes() != _SCRIPT.read_bytes()):
        raise UserError(f"{out} exists already. Move it away, or name another file with --out.")
    with atomic_write(out) as file:
        file.write(_SCRIPT.read_bytes())
    return {"script": str(out)}


def render_script(report: Report) -> str:
    return (
        f"Wrote {report['script']}. Fit its #SBATCH lines to your cluster, and submit it from the environment that "
        f"has cm6:\n\n    sbatch {report['script']} my_script.py"
    )
