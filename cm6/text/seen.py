"""Whether a model's training had some texts, and from which step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cm6.report.earlier import Answer, pretrained_note, with_earlier_training
from cm6.store.lineage import lineage, pretrained_sha256
from cm6.store.record import Record
from cm6.store.weights import Weights
from cm6.text.codec import curriculums_codec, require_text
from cm6.text.search import search
from cm6.types import Array

_NEVER = np.iinfo(np.int64).max
_NOWHERE = b"\xfd"  # No stream of UTF-8 has this byte.
_CHUNK = 1 << 20

Meeting = dict[str, Any]


def meetings(texts: Sequence[str], record: Record | None, weights: Weights) -> tuple[list[Meeting], Answer]:
    """One for each text, and what is to be said of the model's past. Weights outside a run have no record."""
    if record is None:
        sha256 = pretrained_sha256(weights.identity, lineage(weights.path, weights.identity))
        notes = "Only a run's folder can say what it trained on." + (f" {pretrained_note(sha256)}" if sha256 else "")
        unknown = dict.fromkeys(("occurrences", "first_step", "seen_earlier"))
        return [unknown] * len(texts), ({"pretrained_sha256": sha256}, notes)
    past = with_earlier_training(record, ({}, ""), lambda ancestor: _in_ancestor(ancestor, texts))
    earlier = [one["answer"]["documents"] for one in past[0]["earlier_training"] if one["answer"]]
    found = zip(_in_run(record, texts), *earlier, strict=True)
    return [own | {"seen_earlier": any(one["first_step"] for one in before)} for own, *before in found], past


def was_seen(row: Meeting, step: int) -> bool | None:
    """An unknown token matches any other, so for a text with one only a no is sure."""
    seen = row["seen_earlier"] or (row["first_step"] or math.inf) <= step
    return None if row["occurrences"] is None or (seen and row["unknown_tokens"]) else seen


def _in_run(record: Record, texts: Sequence[str]) -> list[Meeting]:
    """How often the curriculum has each text whole, and the first committed step that fed any part of one of those."""
    require_text(record.curriculum.manifest.rows, "--documents")
    codec, steps = curriculums_codec(record.curriculum), _first_steps(record)
    counts, first = np.zeros((len(texts), 2), np.int64), np.full(len(texts), _NEVER)
    strings = [codec.spelled(text.strip() or text, "A document") or _NOWHERE for text in texts]
    for matches in search(record.curriculum, codec, strings):
        np.add.at(counts[:, matches.side], matches.strings, 1)
        if matches.side == 0:
            ranges = np.column_stack(matches.windows())
            earliest = np.minimum.reduceat(steps[: ranges.max() + 1], ranges.ravel())[::2]
            np.minimum.at(first, matches.strings, np.where(ranges[:, 0] < ranges[:, 1], earliest, _NEVER))
    return [
        {"occurrences": {"training": fed, "validation": held_out}, "first_step": None if step == _NEVER else step}
        for (fed, held_out), step in zip(counts.tolist(), first.tolist(), strict=True)
    ]


def _first_steps(record: Record) -> Array:
    """By state, with one more at the end."""
    steps, ids = np.full(record.curriculum.states + 1, _NEVER), record.curriculum.schedule["record"]
    for start in range(0, record.cursor, _CHUNK):
        entries = record.exposed(np.arange(start, start + _CHUNK))
        np.minimum.at(steps, ids[entries].astype(np.int64), record.plan.locate(entries)[0])
    return steps


def _in_ancestor(ancestor: Record, texts: Sequence[str]) -> Answer:
    met = _in_run(ancestor, texts)
    return {"documents": met}, f"Those steps fed {sum(bool(one['first_step']) for one in met):,} of the documents."
