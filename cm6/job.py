"""What a batch job and the processes in it tell each other. Outside such a job, none of this does anything.

They talk through empty files in a folder on the job's first node. A file is safe even while Python is starting, and a
signal would kill torchrun. The processes on other nodes don't see the folder, and hear of a pause by the votes.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

FOLDER, SWEEP = "CM6_JOB_FOLDER", "CM6_SWEEP"  # environment variables

# The job asks for a "pause". Its processes answer that they have "paused" for it, and that they have "saved" new work.
Sign = Literal["pause", "paused", "saved"]


def has_sign(sign: Sign) -> bool:
    return FOLDER in os.environ and os.access(f"{os.environ[FOLDER]}/{sign}", os.F_OK)


def give_sign(sign: Sign) -> None:
    if FOLDER in os.environ:
        with suppress(FileNotFoundError):
            Path(os.environ[FOLDER], sign).touch()


def is_requeued() -> bool:
    """Then the script runs again from its start, though nobody has asked for that."""
    return FOLDER in os.environ and bool(int(os.environ.get("SLURM_RESTART_COUNT", 0)))


def swept_settings() -> tuple[list[str], str] | None:
    """In a task of a sweep: its settings as KEY=VALUE, and the name of its folder."""
    if SWEEP not in os.environ:
        return None
    settings, name = json.loads(os.environ[SWEEP])
    return settings, name
