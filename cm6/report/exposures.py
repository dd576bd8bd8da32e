"""Entries of a run's schedule as columns, for `Run.exposures` and `cm6 trace --csv`."""

from collections.abc import Iterator

import numpy as np

from cm6.store.losses import read_losses
from cm6.store.record import Record
from cm6.types import Array, Rows

NEVER = -1  # the step and the lane of an entry past the end of the plan

_CHUNK = 1 << 16


def exposure_columns(record: Record, entries: Array) -> Rows:
    """The loss is NaN where none is recorded."""
    planned = entries < record.plan.cursor(record.plan.steps)
    steps, lanes = (np.where(planned, column, NEVER) for column in record.plan.locate(entries))
    schedule, found = record.curriculum.schedule, read_losses(record.folder, entries)
    return {
        "step": steps,
        "lane": lanes,
        "state": schedule["record"][entries].astype(np.int64),
        "showing": schedule["ordinal"][entries].astype(np.int64),
        "loss": found.values["loss"],
    } | ({} if found.weights is None else {"weight": found.weights})


def csv_chunks(record: Record, entries: Array) -> Iterator[str]:
    """What isn't known is left empty."""
    yield ",".join(exposure_columns(record, entries[:0])) + "\n"
    for start in range(0, len(entries), _CHUNK):
        columns = exposure_columns(record, entries[start : start + _CHUNK]).values()
        texts = (
            np.where(np.isnan(column) if column.dtype.kind == "f" else column == NEVER, "", column.astype(str)).tolist()
            for column in columns
        )
        yield "".join(",".join(cells) + "\n" for cells in zip(*texts, strict=True))
