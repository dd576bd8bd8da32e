"""Finds where two runs, or two checkpoints, differ first."""

from typing import Any

from cm6.files import sha256_file
from cm6.store.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint
from cm6.store.checkpoint_folder import NoSoundCheckpoint, newest_sound
from cm6.store.folder import RunFolder
from cm6.store.identity import describe, differences, with_defaults
from cm6.store.nested import content_hash, leaves
from cm6.store.tensor_files import Spread
from cm6.upgrades import comparable_means, recounted_measures, without_measures


def find_parting(first: RunFolder, second: RunFolder) -> dict[str, Any]:
    """The likeliest cause first: an altered file, a setting, and only then a step and a tensor."""
    first_results, second_results = first.read_results(), second.read_results()
    for run, results in ((first, first_results), (second, second_results)):
        if sha256_file(run.final_state) != results["final_state_sha256"]:
            return {"summary": f"{run.final_state} has changed since its run wrote it."}
    if settings := differences(with_defaults(first_results["identity"]), with_defaults(second_results["identity"])):
        return {"settings": settings, "summary": f"{describe(settings, 'in the first', 'in the second')}."}

    parting: dict[str, Any] = {"step": None, "tensor": None, "checkpoint_step": None}
    sentences = ["the settings and the data are the same."]
    try:
        newest = newest_sound(first), newest_sound(second)
    except NoSoundCheckpoint:
        newest = None, None
    if newest[0] and newest[1]:
        if changes := differences(newest[0]["environment"], newest[1]["environment"]):
            sentences.append(f"But {describe(changes, 'in the first', 'in the second')}.")
        if step := first_differing_step(newest[0], newest[1]):
            parting["step"] = step
            sentences.append(f"The loss or the gradient norm first differs at step {step:,}.")
    for step in sorted(set(first.checkpoint_steps()) & set(second.checkpoint_steps())):
        try:
            tensor = first_differing_value(*(read_checkpoint(run.checkpoint(step)) for run in (first, second)))
        except DamagedCheckpoint:
            continue
        if tensor:
            parting |= {"step": parting["step"] or step, "tensor": tensor, "checkpoint_step": step}
            sentences.append(f"The first kept checkpoints that differ are those of step {step:,}, in {tensor}.")
            break
    else:
        changes = differences(first_results, second_results)
        detail = describe(changes, "in the first", "in the second") or "only in how the file is written"
        sentences.append(f"The results differ: {detail}.")
    return parting | {"summary": " ".join(sentences)}


def first_differing_step(first: Checkpoint, second: Checkpoint) -> int | None:
    """Every step's loss and gradient norm are kept, so this is exact however few checkpoints are."""
    steps = [without_measures(one["metrics"]["steps"], recounted_measures(first, second)) for one in (first, second)]
    shared = [name for name in steps[0] if name in steps[1]]  # A loss of a task's own step may begin at any time.
    columns = ([comparable_means(by_measure[name].tolist()) for name in shared] for by_measure in steps)
    histories = (zip(*rows, strict=True) for rows in columns)
    return next((step for step, (one, other) in enumerate(zip(*histories, strict=False), 1) if one != other), None)


def first_differing_value(first: Checkpoint, second: Checkpoint) -> str | None:
    """The name of the first value that differs, among those that training decides. The second may have shards."""
    for key in ("model", "buffers", "optimizer", "schedulers", "task_state", "rank_rng", "exposures"):
        if first.get(key) is None or second.get(key) is None:  # not recorded
            continue
        one, other = (dict(leaves(checkpoint.get(key), key)) for checkpoint in (first, second))
        for name in one | other:
            left, right = one.get(name), other.get(name)
            if isinstance(right, Spread) and left is not None:
                left, right = right.same_rows_of(left), right.own
            if content_hash(left) != content_hash(right):
                return name
    return None
