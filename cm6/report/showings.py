"""Entries of a run's schedule in plain values: the state as its kind describes it, and what the run made of it."""

import math
from collections.abc import Callable
from typing import Any

from cm6.report.exposures import NEVER, exposure_columns
from cm6.store.record import Record
from cm6.tables import table
from cm6.types import Array

Showing = dict[str, Any]


def describe_entries(record: Record, entries: Array) -> list[Showing]:
    """An entry past the end of the plan has no step or lane, and one that is still to come has no loss."""
    columns = entries, record.curriculum.schedule["tie"][entries], *exposure_columns(record, entries).values()
    withheld, passes = record.curriculum.is_withheld(columns[4]), record.curriculum.passes_of(*columns[4:6])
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


def _showing_text(showing: Showing) -> str:
    kind = showing.get("kind")
    return kind if kind == "ordinary" else f"{kind or ''} {showing['showing']}".strip()


def _number(key: str) -> Callable[[Showing], str]:
    """Ids have no thousands separators, so that they can be pasted into --state."""
    return lambda showing: "never" if showing[key] is None else str(showing[key])


# Each column's text, which is None where the kind of rows has no such thing.
_COLUMNS: dict[str, Callable[[Showing], str | None]] = {
    **{key: _number(key) for key in ("step", "lane", "state")},
    "part": lambda at: at.get("part"),
    "pass": lambda at: str(at["pass"]) if "pass" in at else None,
    "showing": _showing_text,
    "tie": lambda at: at.get("kind") and str(at["tie"]),
    "ties": lambda at: at.get("kind") and str(len(at["ties"])),
    "target": lambda at: at.get("target") and at["target"][:40].replace("\n", "\\n"),
    "values": lambda at: at.get("values", "")[:60] or None,
    "loss": lambda at: "" if at["loss"] is None else f"{at['loss']:.4f}",
    "committed": lambda at: "withheld" if "withheld" in at else "yes" if at["committed"] else "no",
    "FEN": lambda at: at.get("fen"),
    "origin": origin_text,
}


def showing_cells(showings: list[Showing], names: tuple[str, ...]) -> tuple[list[str], list[list[str]]]:
    """A header and rows, with those of the named columns that apply."""
    header = [name for name in names if showings and _COLUMNS[name](showings[0]) is not None]
    return header, [[_COLUMNS[name](showing) or "" for name in header] for showing in showings]


def showings_table(showings: list[Showing]) -> str:
    header, rows = showing_cells(showings, tuple(_COLUMNS))
    return table(rows, header)
