"""`cm6 trace`: which states a step saw, and which steps saw some states, in a run and in earlier training."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.data.curriculum import entries_of
from cm6.data.opening import curriculum_class
from cm6.data.plan import EMPTY
from cm6.errors import UserError, whole
from cm6.report.showings import csv_chunks, describe_entries, showings_table
from cm6.store.folder import RunFolder
from cm6.store.lineage import Ancestor, lineage, past_of
from cm6.store.record import Record, find_curriculum, open_record
from cm6.tables import printable
from cm6.types import Array

_MOST_SHOWINGS = 100_000


@dataclass(frozen=True)
class Found:
    """What a query has found in a run."""

    states: Array
    report: dict[str, Any] = field(default_factory=dict)  # what else it has to say
    text: str = ""
    nothing: str = "It is not in the schedule."
    listed: bool = True  # Do the showings follow the text?
    mistake: str = ""  # what it means that there is none, unless an ancestor may have some


Query = Callable[[Record], Found]


def trace(
    run: Path,
    data: Path | None,
    csv: bool,
    step: tuple[int, int] | None = None,
    state: int | None = None,
    query: Query | None = None,
) -> tuple[dict[str, Any], str | Iterator[str]]:
    record = open_record(run, data)
    if state is not None:
        query = partial(_by_id, whole("--state", state, record.curriculum.states - 1), record.identity["curriculum"])
    found, past = query(record) if query else Found(np.empty(0, int)), past_of(run, record.identity)
    if found.mistake and not past["earlier_training"]:
        raise UserError(found.mistake)
    if step is not None:
        entries = _of_steps(record, *step, most=math.inf if csv else _MOST_SHOWINGS)
    elif query or csv:
        entries = _entries(record, found) if query else record.exposed(np.arange(record.cursor))
    else:
        raise UserError("Say what to trace, such as with --step or --state, or list all with --csv. See --help.")
    if csv:
        if notes := past_notes(past):
            print(f"cm6: note: the list covers only this run. {' '.join(' '.join(notes).split())}", file=sys.stderr)
        unshown = np.setdiff1d(found.states, record.curriculum.schedule["record"][entries].astype(np.int64))
        if not len(entries) + len(unshown):
            print(f"cm6: note: the list is empty. {found.nothing}", file=sys.stderr)
        return {}, csv_chunks(record, entries, unshown, is_a_list=bool(query or step))
    report, text = _answer(record, found, entries, found.nothing)
    past = ask_ancestors(record, partial(_in_ancestor, query)) if query else past
    return report | past, "\n\n".join([text, *past_notes(past)])


def _of_steps(record: Record, first: int, last: int, most: float) -> Array:
    """By step and lane."""
    plan = record.plan
    steps = range(whole("--step", first, plan.steps, least=1), whole("--step", last, plan.steps, least=1) + 1)
    if len(steps) > 1 and (count := plan.cursor(last) - plan.cursor(first - 1)) > most:
        raise UserError(f"Those steps have {count:,} samples. To list more than {most:,}, use --csv.")
    entries = np.concatenate([plan.entries(span).ravel() for span in plan.spans(steps)])
    return entries[entries != EMPTY]


def _by_id(state: int, curriculum: dict[str, Any], record: Record) -> Found:
    if record.identity["curriculum"] != curriculum:
        raise UserError("It was on another curriculum, where the id means another sample.")
    return Found(np.array([state]))


def _entries(record: Record, found: Found) -> Array:
    wanted = np.zeros(record.curriculum.states, bool)
    wanted[found.states] = True
    return np.concatenate(list(entries_of(record.curriculum, wanted)))


def _in_ancestor(query: Query, ancestor: Record) -> tuple[dict[str, Any], str]:
    entries = _entries(ancestor, found := query(ancestor))
    return _answer(ancestor, found, entries[entries < ancestor.cursor], "Those steps didn't train on it.")


def _answer(record: Record, found: Found, entries: Array, nothing: str) -> tuple[dict[str, Any], str]:
    if not found.listed:
        return found.report, found.text
    if found.text and len(entries) > _MOST_SHOWINGS:
        raise UserError(
            f"Those samples are in the schedule {len(entries):,} times. To list more than {_MOST_SHOWINGS:,}, use "
            "--csv."
        )
    showings = describe_entries(record, entries)
    committed, states = sum(one["committed"] for one in showings), {one["state"] for one in showings}
    excluded = sum("withheld" in one for one in showings)
    listed = (
        f"{showings_table(showings, curriculum_class(record.curriculum.manifest.rows.layout))}\n\n"
        f"{len(states):,} sample(s) in {len(showings):,} place(s) of the schedule"
        + (f"; {excluded:,} excluded" if excluded else "")
        + f"; {committed:,} committed as of step {record.step:,}.\n"
        "A place is committed once it has been trained on and a checkpoint holds its step."
    )
    report = {"committed_step": record.step, "cursor": record.cursor, "showings": showings}
    return report | found.report, f"{found.text}\n\n{listed if showings else nothing}".lstrip("\n")


def earlier_text(ancestor: dict[str, Any]) -> str:
    """Of one that `described` gave."""
    steps = "an unknown number of" if ancestor["step"] is None else f"{ancestor['step']:,}"
    place = f"{'in' if ancestor['found'] else 'last seen in'} {ancestor['path']}" if ancestor["path"] else "somewhere"
    return printable(f"{steps} steps {place}")


def pretrained_text(sha256: str) -> str:
    return f"pretrained weights (sha256 {sha256:.12}), whose training data cm6 can't see"


def past_notes(report: dict[str, Any]) -> list[str]:
    """For a report that holds `past_of` a model, and perhaps what its ancestors have answered."""
    notes = [
        f"Before that, the model had {earlier_text(one)}.\n{one.get('text', 'It is not included above.')}"
        for one in report["earlier_training"]
    ]
    if sha256 := report["pretrained_sha256"]:
        notes.append(f"The model began from {pretrained_text(sha256)}. It may have seen this there.")
    return notes


def ask_ancestors(record: Record, ask: Callable[[Record], tuple[dict[str, Any], str]]) -> dict[str, Any]:
    """The model's past, with each ancestor's answer as of the step whose weights it gave. `ask` may refuse."""
    past = past_of(record.folder.path, record.identity)
    for ancestor, part in zip(lineage(record.folder.path, record.identity), past["earlier_training"], strict=True):
        try:
            part["answer"], part["text"] = ask(_record_of(ancestor, record))
        except UserError as error:
            part["answer"] = None
            part["text"] = printable(f"It was NOT checked, so the model may have seen this there. {error}")
    return past


def _record_of(ancestor: Ancestor, child: Record) -> Record:
    """On the child's curriculum, even one that is gone can answer, though without its losses."""
    found, identity = ancestor.found, ancestor.identity
    if identity is None or ancestor.step is None:
        raise UserError("Nothing more is known of it.")
    curriculum = child.curriculum
    if identity["curriculum"]["sha256"] != curriculum.manifest.hashes():
        if not (found and RunFolder(found).config.is_file()):
            raise UserError("It was on another curriculum, which only its run folder can name.")
        curriculum = find_curriculum(found, identity, None)
    return Record.of(RunFolder(found or Path(os.devnull)), identity, curriculum, ancestor.step)
