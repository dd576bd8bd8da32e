"""Finds the checkpoint to go on from, and refuses one that would not continue the same run."""

import sys
from pathlib import Path
from typing import Any

from packaging.version import Version

from cm6.config.values import same_deadline
from cm6.errors import UserError
from cm6.files import read_json, sha256_file, sync, write_json
from cm6.store import checkpoint as checkpoints
from cm6.store.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    DamagedFrozenWeights,
    note_of,
    read_checkpoint,
    read_note,
    write_checkpoint,
)
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, describe, differences, with_defaults
from cm6.upgrades import had_other_kernels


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
            f"{folder.path} has no sound checkpoint. Restore one from a copy, or start again in another --run-dir.\n"
            + "\n".join(map(str, damaged.values()))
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
        checkpoints.write_note(path, note, folder.guard)
    for step in folder.checkpoint_steps():
        if step > checkpoint["step"]:
            folder.checkpoint(step).replace(folder.checkpoint(step).with_suffix(".pt.superseded"))
    sync(folder.checkpoint(0).parent)
    write_json(folder.resumed_from, record, folder.guard)


def check_identity(saved: Identity, identity: Identity, folder: RunFolder) -> None:
    if changes := differences(with_defaults(saved), with_defaults(identity)):
        raise UserError(
            f"{folder.path} is another run: the identity differs. {describe(changes, 'in the run', 'now')}. "
            "Go back to the run's settings and data (one that you leave out is the run's), or choose another --run-dir."
        )


def check_resumable(
    checkpoint: Checkpoint, environment: dict[str, str], deadline: str | None, allow_inexact: bool
) -> list[str]:
    """Refuse, or return the parts of the environment that have ever changed under this run."""
    if not same_deadline(checkpoint["deadline_setting"], deadline):
        raise UserError(
            f"the deadline is fixed at the first launch, where run.deadline was {checkpoint['deadline_setting']}, "
            f"and now it is {deadline}. Set it back"
        )
    changes = differences(checkpoint["environment"], environment)
    written_by, inexact = Version(checkpoint["environment"]["cm6"]), set(checkpoint["inexact"])
    if written_by < Version(environment["cm6"]):
        del changes["cm6"]  # A later cm6 keeps an earlier one's arithmetic, but for what `upgrades` knows of.
        if had_other_kernels(checkpoint):
            inexact.add("cm6")
    if changes and not allow_inexact:
        raise UserError(
            f"the environment differs, so the result would not be exact. {describe(changes, 'in the run', 'now')}. "
            "Go back to the run's environment, or set run.allow_inexact=true"
        )
    lanes = checkpoint["identity"]["train"]["lanes"]
    _check_random_states(checkpoint["rank_rng"], lanes, checkpoint["environment"]["device"])
    return sorted({*inexact, *changes})


def _check_random_states(states: list[dict[str, Any]], lanes: int, device: str) -> None:
    if len(states) != lanes:
        raise UserError(f"rank_rng has {len(states)} entries for {lanes} lanes")
    for lane, state in enumerate(states):
        for name in ("python", "numpy", "torch", "cuda") if device.startswith("cuda") else ("python", "numpy", "torch"):
            if state.get(name) is None:
                raise UserError(f"rank_rng has no {name} state for lane {lane}")
