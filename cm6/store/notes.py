"""The note beside a checkpoint: what the step after it gave in the process that saved it."""

import sys
from pathlib import Path

from cm6.errors import UserError
from cm6.files import Guard, read_json, unguarded, write_json
from cm6.store.checkpoint import content_hash

Note = dict[str, str]  # a hash for the losses and for each part of the state, by what a message calls it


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
        print(f"cm6: WARNING: {path} is damaged, and is passed over.", file=sys.stderr)
        return None
    return stored["next"]
