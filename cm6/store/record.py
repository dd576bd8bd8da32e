"""A run as others read it, without torch: its curriculum, its plan, how far it has committed, and its ancestors."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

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
from cm6.store.folder import EXPORT_WEIGHTS, RunFolder, export_record, home_of
from cm6.store.identity import Identity, understood
from cm6.types import Array

if TYPE_CHECKING:
    from cm6.store.weights import Weights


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
        return Plan(len(self.curriculum.schedule), self.settings)


@dataclass(frozen=True)
class Record(Course):
    folder: RunFolder
    step: int  # of the newest intact checkpoint. Later steps would be done again after a kill

    @classmethod
    def of(cls, folder: RunFolder, identity: Identity, curriculum: Curriculum, step: int) -> Self:
        first = understood(TrainSettings, identity["train"]).first_withheld_entry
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
        raise UserError(f"{folder.without} is missing, or is not the list of the states that the run withholds.")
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
        raise UserError(f"{data} is not the curriculum that {path} trained on. Name that one with --data DIR.")
    return curriculum


class Ancestor(BaseModel):
    """Where its child has no lineage.json, only the hash may be known."""

    final_state_sha256: str
    path: str | None = None  # of its run or export, where it was last seen
    step: int | None = None
    identity: Identity | None = None

    def is_at(self, path: Path) -> bool:
        with suppress(OSError, UserError):
            if (path / EXPORT_WEIGHTS).is_file():
                return export_record(path).get("final_state_sha256") == self.final_state_sha256
            return read_json(RunFolder(path).identity) == self.identity
        return False

    @property
    def found(self) -> Path | None:
        return Path(self.path) if self.path and self.is_at(Path(self.path)) else None

    def described(self) -> dict[str, Any]:
        return self.model_dump(exclude={"identity"}) | {"found": bool(self.found)}


def lineage_from(parent: "Weights") -> list[Ancestor]:
    """For a child of these weights."""
    home = home_of(parent.path)
    first = Ancestor(final_state_sha256=parent.sha256, path=str(home), step=parent.step, identity=parent.identity)
    return [first, *lineage(home, parent.identity)]


def stored(ancestors: Sequence[Ancestor], home: Path) -> dict[str, Any]:
    """With the child's own place, so that a family which moves together is found again."""
    return {"written_in": str(home.resolve()), "ancestors": [ancestor.model_dump() for ancestor in ancestors]}


def lineage(path: Path, identity: Identity) -> list[Ancestor]:
    """Of a run, a checkpoint or an export with this identity, nearest first. The identity says whether there is any."""
    if not (sha256 := identity["train"]["init_from"]):
        return []
    home = home_of(path)
    record = None
    if (home / EXPORT_WEIGHTS).is_file():
        record = export_record(home).get("lineage")
    elif RunFolder(home).lineage.is_file():
        record = read_json(RunFolder(home).lineage)
    if record is None:
        return _from_config(RunFolder(home), sha256)
    ancestors = [understood(Ancestor, fields) for fields in record.get("ancestors", ())]
    named = [sha256, *(ancestor.identity and ancestor.identity["train"]["init_from"] for ancestor in ancestors)]
    if named != [*(ancestor.final_state_sha256 for ancestor in ancestors), None]:
        raise UserError(f"The lineage in {home} is another run's, or has been edited. Restore it, or remove it.")
    for ancestor in ancestors:
        if ancestor.path and not ancestor.found:
            moved = (home / os.path.relpath(ancestor.path, record["written_in"])).resolve()
            ancestor.path = str(moved) if ancestor.is_at(moved) else ancestor.path
    return ancestors


def pretrained_sha256(identity: Identity, ancestors: Sequence[Ancestor]) -> str | None:
    """Of the weights from outside cm6 with which the first of these runs began."""
    first = ancestors[-1].identity if ancestors else identity
    loaded = (first or {}).get("loaded", {})
    return loaded.get("weights_sha256") or loaded.get("reloaded_sha256")


def _from_config(folder: RunFolder, sha256: str) -> list[Ancestor]:
    """With no lineage.json, there is only the path that the latest launch was given."""
    from cm6.store.weights import load_weights

    place = load_config(folder.config).train.init_from if folder.config.is_file() else None
    with suppress(OSError, UserError):
        if place and home_of(place) != folder.path and (parent := load_weights(place)).sha256 == sha256:
            return lineage_from(parent)
    return [Ancestor(final_state_sha256=sha256, path=str(place) if place else None)]


def past_of(path: Path, identity: Identity) -> dict[str, Any]:
    """For a report, so that none takes one run for the whole of a model's training."""
    ancestors = lineage(path, identity)
    described = list(map(Ancestor.described, ancestors))
    return {"earlier_training": described, "pretrained_sha256": pretrained_sha256(identity, ancestors)}
