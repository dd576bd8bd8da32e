"""A run's checkpoints together: which is the newest sound one, and how one from elsewhere joins them."""

import sys
from pathlib import Path

from cm6.errors import UserError
from cm6.files import read_json, sha256_file, sync, write_json
from cm6.store.checkpoint import Checkpoint, DamagedCheckpoint, DamagedFrozenWeights, read_checkpoint, write_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.proof import note_of, read_note, write_note


class NoSoundCheckpoint(UserError):
    """There are checkpoints, and all of them are damaged."""


def newest_sound(folder: RunFolder, set_aside: bool = False) -> Checkpoint | None:
    """None if there are no checkpoints. Damaged ones move only once a sound one is found, so a refusal repeats."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for step in reversed(folder.checkpoint_steps()):
        path = folder.checkpoint(step)
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        for bad, why in damaged.items():
            moved = f" It is set aside as {bad.rename(bad.with_suffix('.pt.damaged')).name}." if set_aside else ""
            print(f"cm6: WARNING: {why}{moved} Using {path.name} instead.", file=sys.stderr)
        return checkpoint
    if shared := [error for error in damaged.values() if isinstance(error, DamagedFrozenWeights)]:
        raise NoSoundCheckpoint(str(shared[0]))
    if damaged:
        raise NoSoundCheckpoint(
            f"{folder.path} has no undamaged checkpoint. Restore one from a copy, or start again in another "
            "--run-dir.\n" + "\n".join(map(str, damaged.values()))
        )
    return None


def was_resumed_from(folder: RunFolder, named: Path) -> bool:
    """Has the run gone on from this file already, and can it carry on? The file may have been deleted since."""
    if not folder.resumed_from.exists():
        return False
    record, name = read_json(folder.resumed_from), _name_from(folder, named)
    # The folder's own checkpoints are written again, and a file elsewhere may be replaced by another.
    by_content = name.is_absolute() and named.is_file()
    same = record["sha256"] == sha256_file(named) if by_content else record["path"] == str(name)
    try:
        return same and (folder.results.exists() or newest_sound(folder) is not None)
    except NoSoundCheckpoint:
        return False


def _name_from(folder: RunFolder, path: Path) -> Path:
    """Relative for a file inside the run, so that the run can move."""
    path, run = path.resolve(), folder.path.resolve()
    return path.relative_to(run) if path.is_relative_to(run) else path


def adopt(folder: RunFolder, named: Path, checkpoint: Checkpoint) -> None:
    """Make the checkpoint that --resume names the folder's newest. Later ones are set aside, and not deleted."""
    record = {"path": str(_name_from(folder, named)), "sha256": sha256_file(named)}
    path, note = folder.checkpoint(checkpoint["step"]), read_note(named)
    note_of(path).unlink(missing_ok=True)
    write_checkpoint(path, checkpoint, folder.guard)
    if note:
        write_note(path, note, folder.guard)
    for step in folder.checkpoint_steps():
        if step > checkpoint["step"]:
            folder.checkpoint(step).replace(folder.checkpoint(step).with_suffix(".pt.superseded"))
    sync(folder.checkpoint(0).parent)
    write_json(folder.resumed_from, record, folder.guard)
