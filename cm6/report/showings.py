"""Entries of a run's schedule as columns, and in plain values: the state, and what the run made of it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.withheld import meanings
from cm6.store.losses import read_losses
from cm6.store.record import Record
from cm6.tables import Table
from cm6.types import Array, Rows

NEVER = -1  # the step and the lane of an entry past the end of the plan

_CHUNK = 1 << 16

Showing = dict[str, Any]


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


def csv_chunks(record: Record, entries: Array, unshown: Array, is_a_list: bool) -> Iterator[str]:
    """What isn't known is left empty. The `unshown` states come last: a longer schedule may show them.

    A list says in each line what its id means, so that no other curriculum takes it.
    """
    names = [*exposure_columns(record, entries[:0]), *["curriculum"] * is_a_list]

    def lines(columns: Rows) -> str:
        if is_a_list:
            columns = columns | {"curriculum": meanings(record.curriculum, columns["state"])}
        own = (columns.get(name, np.full(len(columns["state"]), NEVER)) for name in names)
        texts = (
            np.where(np.isnan(column) if column.dtype.kind == "f" else column == NEVER, "", column.astype(str)).tolist()
            for column in own
        )
        return "".join(",".join(cells) + "\n" for cells in zip(*texts, strict=True))

    yield ",".join(names) + "\n"
    for start in range(0, len(entries), _CHUNK):
        yield lines(exposure_columns(record, entries[start : start + _CHUNK]))
    yield lines({"state": unshown})


def describe_entries(record: Record, entries: Array) -> list[Showing]:
    """An entry past the end of the plan has no step or lane, and one that is still to come has no loss."""
    columns = entries, record.curriculum.schedule["tie"][entries], *exposure_columns(record, entries).values()
    withheld = record.curriculum.is_withheld(columns[4], entries)
    passes = record.curriculum.passes_of(*columns[4:6])
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [
        record.curriculum.describe(state, tie)
        | {
            "state": state,
            "entry": entry,
            "step": None if step == NEVER else step,
            "lane": None if lane == NEVER else lane,
            "showing": showing,
            "tie": tie,
            "loss": None if math.isnan(loss) else loss,
            "committed": entry < record.cursor and not withheld[index],
        }
        | ({"withheld": True} if withheld[index] else {})
        | ({} if passes is None else {"pass": int(passes[index])})
        for index, (entry, tie, step, lane, state, showing, loss, *_) in enumerate(rows)
    ]


def origin_text(showing: Showing) -> str:
    return ", ".join(value if key == "file" else f"{key} {value}" for key, value in showing["origin"].items())


def showings_table(showings: list[Showing], kind: type[Curriculum]) -> Table:
    """Ids have no thousands separators, so that they can be pasted into --state."""
    rows = [
        {
            key: "never" if at[key] is None else str(at[key])
            for key in ("step", "lane", "state", "part", "pass", "showing")
            if key in at
        }
        | kind.columns(at)
        | {"loss": "" if at["loss"] is None else f"{at['loss']:.4f}"}
        | {"committed": "withheld" if "withheld" in at else "yes" if at["committed"] else "no"}
        | {"origin": origin_text(at)}
        for at in showings
    ]
    return Table([name for row in rows[:1] for name in row], [list(row.values()) for row in rows])
