"""The earlier training of a fine-tuned model: its parent, that one's parent, and so on. Reading it needs no torch."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from cm6.config.loading import load_config
from cm6.errors import UserError
from cm6.files import read_json
from cm6.store.folder import EXPORT_WEIGHTS, RunFolder, export_record, home_of
from cm6.store.identity import Identity, understood

if TYPE_CHECKING:
    from cm6.store.weights import Weights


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
        raise UserError(
            f"The record of earlier training (the lineage) in {home} is another run's, or has been edited. Restore "
            "it, or remove it."
        )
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
