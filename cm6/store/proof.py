"""The hashes that a run keeps for `cm6 verify` and for a resume: in each checkpoint, and in a note beside it."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from cm6.data.gather import Chains
from cm6.errors import UserError
from cm6.files import Guard, read_json, unguarded, write_json
from cm6.store.checkpoint import Checkpoint
from cm6.store.nested import content_hash
from cm6.tables import share_text

# What the step after a checkpoint gave in the process that saved it: a hash for the losses and for each part of the
# state, by what a message calls it.
Note = dict[str, str]


@dataclass
class Proof:
    content: Chains  # of the bytes fed, by lane
    losses: Chains
    circumstances: dict[str, str] | None = None  # These only explain a difference, and never make one.
    not_measured: tuple[str, ...] = ()  # by the cm6 that began the run
    seams: tuple[tuple[int, bool], ...] = ()  # each checkpoint that a launch took over from, and whether it had a note
    gained: dict[str, str] = field(default_factory=dict)  # fingerprints of what the task has come to hold
    constants: dict[str, str] = field(default_factory=dict)  # and of those that it was built with
    answer: str | None = None  # what the task gave in the checks before step 1
    item_names: tuple[str, ...] = ()  # of a dataset, as in its manifest
    items_compared: float = 1  # the share of them, at the launch that compared the fewest

    @classmethod
    def begun(cls, step: int, lanes: int) -> Self:
        return cls(Chains.begun(step, lanes), Chains.begun(step, 1))

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        stored = checkpoint["proof"]
        chains: dict[str, Any] = {name: Chains(**stored[name]) for name in ("content", "losses")}
        return cls(**stored | chains)

    def gaps_between_launches(self) -> list[str]:
        """What no launch could measure. It depends on kills and on speed, so the results don't list it."""
        gaps = [f"the seam after step {step}" for step, noted in self.seams if not noted]
        if self.items_compared < 1:
            gaps.append(f"changes to the dataset, beyond the {share_text(self.items_compared)} that was compared")
        return gaps


def note_of(checkpoint: Path) -> Path:
    return checkpoint.resolve().with_suffix(".next.json")


def write_note(checkpoint: Path, note: Note, guard: Guard = unguarded) -> None:
    write_json(note_of(checkpoint), {"next": note, "checksum": content_hash(note)}, guard)


def read_note(checkpoint: Path) -> Note | None:
    """None if a kill came first, or if it is damaged."""
    if not (path := note_of(checkpoint)).exists():
        return None
    try:
        stored = read_json(path)
    except UserError:
        stored = {}
    if stored.get("checksum") != content_hash(stored.get("next")):
        print(f"cm6: WARNING: {path} is damaged, and is ignored.", file=sys.stderr)
        return None
    return stored["next"]
