"""The checks of a curriculum of named arrays."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.audit.files import Fault, NamedCheck, chunks, forbid, load_array, load_schedule, require_totals
from cm6.audit.mixing import check_mixing
from cm6.data.manifest import Manifest
from cm6.types import Array, Rows


def checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    arrays: Rows = {}

    def check_arrays() -> str:
        if not manifest.rows.arrays or manifest.unique_states < 1:
            raise Fault("the manifest lists no arrays or no states")
        for part, length in (("train", manifest.unique_states), ("val", manifest.validation_states)):
            for name, form in manifest.rows.arrays.items():
                file = f"{part}.{name}"
                arrays[file] = load_array(folder, manifest, file, form.dtype, length, *form.shape)
        load_schedule(folder, manifest)
        return "types and shapes agree with the manifest"

    yield "arrays", check_arrays
    yield "values", partial(_check_values, arrays)
    schedule = load_schedule(folder, manifest)
    yield "passes", partial(_check_passes, schedule, manifest)
    yield "mixing", partial(check_mixing, schedule, manifest)


def _check_values(arrays: Rows) -> str:
    for name, array in arrays.items():
        flat = array.reshape(-1)
        for part in chunks(len(flat) if array.dtype.kind in "fc" else 0):
            if len(places := np.flatnonzero(flat[part] != flat[part])):
                raise Fault(f"row {(part.start + places[0]) // array[0].size} of {name}.npy has NaN")
    return "no NaN"


def _check_passes(schedule: Array, manifest: Manifest) -> str:
    states, passes = manifest.unique_states, manifest.passes or 1
    if len(schedule) != round(passes * states):
        raise Fault(f"{len(schedule):,} entries are not {passes:g} passes over {states:,} states")
    for number, start in enumerate(range(0, len(schedule), states)):
        entries, seen = schedule[start : start + states], np.zeros(states, bool)
        for part in chunks(len(entries)):
            ids, showing, tie = (entries[name][part] for name in ("id", "showing", "tie"))
            forbid(ids >= states, "entry {} names a state that doesn't exist", start + part.start)
            forbid((showing != number) | (tie > 0), "entry {} has another pass's ordinal, or a tie", start + part.start)
            seen[ids] = True
        if seen.sum() < len(entries):
            raise Fault(f"pass {number} shows a state twice")
    require_totals(manifest, decision_exposures=len(schedule), prediction_targets=len(schedule))
    return f"{passes:g} over {states:,} states, each once in a pass"
