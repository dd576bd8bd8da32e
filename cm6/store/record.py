"""A run as others read it, without torch: its curriculum, its plan, and how far it has committed."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cm6.config.loading import load_config
from cm6.config.settings import TrainSettings
from cm6.data.curriculum import Curriculum
from cm6.data.gather import is_fed
from cm6.data.manifest import MANIFEST
from cm6.data.opening import open_curriculum
from cm6.data.plan import Plan
from cm6.data.withheld import check_meaning, ids_sha256, meanings, meanings_in, read_ids, withholding
from cm6.errors import UserError
from cm6.files import is_whole_archive, read_json
from cm6.store.folder import RunFolder, home_of
from cm6.store.identity import Identity, understood
from cm6.types import Array


@dataclass(frozen=True)
class Course:
    """All that decides a run's steps."""

    identity: Identity
    curriculum: Curriculum  # with what the run withholds

    @cached_property
    def settings(self) -> TrainSettings:
        return understood(TrainSettings, self.identity["train"])

    @cached_property
    def plan(self) -> Plan:
        return Plan.of(self.curriculum, self.settings)


@dataclass(frozen=True)
class Record(Course):
    folder: RunFolder
    step: int  # of the newest intact checkpoint. Later steps would be done again after a kill

    @classmethod
    def of(cls, folder: RunFolder, identity: Identity, curriculum: Curriculum, step: int) -> Self:
        course = Course(identity, curriculum)
        first = course.plan.cursor(course.settings.without_from - 1)
        return cls(identity, withholding(curriculum, withheld_by(folder, identity), first), folder, step)

    @property
    def cursor(self) -> int:
        return self.plan.cursor(self.step)

    def exposed(self, entries: Array) -> Array:
        """Those of them that are committed and not withheld."""
        entries = entries[entries < self.cursor]
        return entries[is_fed(self.curriculum, entries)]


def withheld_by(folder: RunFolder, identity: Identity) -> Array | None:
    """From the run's own copy of its list."""
    if not (sha256 := identity["train"].get("without")):
        return None
    if not folder.without.is_file() or ids_sha256(ids := read_ids(folder.without)) != sha256:
        raise UserError(f"{folder.without} is missing, or is not the list of the samples that the run excludes.")
    return ids


def read_list(path: Path, curriculum: Curriculum, made_for: Curriculum | None = None) -> Array:
    """Its ids, if they mean in `curriculum` what they were listed for. `made_for` is for a list that doesn't say."""
    ids, meant, run = read_ids(path), meanings_in(path), RunFolder(path.parent)
    if path == run.without and run.identity.is_file():
        with suppress(UserError):  # A run's list outlives its curriculum.
            made_for = find_curriculum(run.path, read_json(run.identity), None)
    check_meaning(curriculum, meant or (meanings(made_for, ids[ids < made_for.states]) if made_for else ()), path)
    return ids


def open_record(path: Path, data: Path | None = None) -> Record:
    folder = RunFolder(path)
    folder.read_status()
    identity = read_json(folder.identity)
    intact = (step for step in reversed(folder.checkpoint_steps()) if is_whole_archive(folder.checkpoint(step)))
    step = folder.read_results()["steps"] if folder.results.exists() else next(intact, 0)
    return Record.of(folder, identity, find_curriculum(path, identity, data), step)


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
        raise UserError(f"{data} is not the curriculum that {path} trained on. Name the right one with --data DIR.")
    return curriculum
