"""A run as others read it, live or ended, without torch: its curriculum, its plan, and how far it has committed."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cm6.config.loading import load_config
from cm6.config.settings import TrainSettings
from cm6.data.curriculum import Curriculum
from cm6.data.folder import open_curriculum
from cm6.data.manifest import MANIFEST
from cm6.data.plan import Plan
from cm6.data.withheld import ids_sha256, read_ids, withholding
from cm6.errors import UserError
from cm6.files import read_json
from cm6.store.folder import RunFolder, home_of
from cm6.store.identity import Identity, understood
from cm6.types import Array


@dataclass(frozen=True)
class Record:
    folder: RunFolder
    curriculum: Curriculum
    plan: Plan
    step: int  # of the newest intact checkpoint. Later steps would be done again after a kill

    @property
    def cursor(self) -> int:
        return self.plan.cursor(self.step)

    def exposed(self, entries: Array) -> Array:
        """Those of them that are committed and not withheld."""
        entries = entries[entries < self.cursor]
        return entries[~self.curriculum.is_withheld(self.curriculum.schedule["record"][entries].astype(np.int64))]


def withheld_by(folder: RunFolder, identity: Identity) -> Array | None:
    """From the run's own copy of its list."""
    if not (sha256 := identity["train"].get("without")):
        return None
    if not folder.without.is_file() or ids_sha256(ids := read_ids(folder.without)) != sha256:
        raise UserError(f"{folder.without} is missing, or is not the list of the states that the run withholds.")
    return ids


def open_record(path: Path, data: Path | None = None) -> Record:
    folder = RunFolder(path)
    folder.read_status()
    identity = read_json(folder.identity)
    curriculum = withholding(find_curriculum(path, identity, data), withheld_by(folder, identity))
    plan = Plan(len(curriculum.schedule), understood(TrainSettings, identity["train"]))
    if folder.results.exists():
        return Record(folder, curriculum, plan, folder.read_results()["steps"])
    intact = (step for step in reversed(folder.checkpoint_steps()) if _is_intact(folder.checkpoint(step)))
    return Record(folder, curriculum, plan, next(intact, 0))


def _is_intact(checkpoint: Path) -> bool:
    """A checkpoint is a ZIP archive, whose CRCs show damage without torch."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except Exception:  # Damage can surface as nearly any type, and a live run may just have deleted the file.
        return False


def find_curriculum(path: Path, identity: Identity, data: Path | None) -> Curriculum:
    """The curriculum of a run or of a checkpoint in one. Its manifest must be the run's; its files are not hashed."""
    config = RunFolder(home_of(path)).config
    if data is None and config.is_file():
        data = load_config(config).run.data
    if data is None or not (data / MANIFEST).is_file():
        where = f"is not in {data}" if data else "is unknown"
        raise UserError(f"The curriculum of {path} {where}. Say where it is with --data DIR.")
    curriculum = open_curriculum(data)
    if curriculum.manifest.hashes() != identity["curriculum"]["sha256"]:
        raise UserError(f"{data} is not the curriculum that {path} trained on. Name that one with --data DIR.")
    return curriculum
