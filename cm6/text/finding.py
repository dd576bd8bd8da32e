"""Where a curriculum has some text and which steps fed it, for `cm6 trace` and for `cm6 eval --documents`.

The search looks at the tokens' bytes, so it can't matter how a string was tokenized.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cm6.data.curriculum import Curriculum
from cm6.errors import UserError, needing_extra
from cm6.parallel import Workers, core_count
from cm6.report.trace import Found, ask_ancestors
from cm6.store.record import Record
from cm6.tables import table
from cm6.text.chat.dates import Dated
from cm6.text.codec import Codec
from cm6.text.sequences import Sequences
from cm6.text.token_files import Shard, open_shard
from cm6.text.windows import FILES, Corpus, Windows, curriculums_codec, require_text
from cm6.types import Array, Report

with needing_extra("text"):
    import pyarrow
    from ahocorasick_rs import BytesAhoCorasick

_TOKENS = 1 << 19
_PROBE = 64  # bytes from the middle of a string that are looked for. Its start and end are more often boilerplate.
_MOST_THREADS = 8

_MOST_PLACES = 100  # that are listed. All are counted
_SIDES = "training", "validation"

_NEVER = np.iinfo(np.int64).max
_NOWHERE = b"\xfd"  # No stream of UTF-8 has this byte.
_CHUNK = 1 << 20
_MOST_DAYS = 20  # that are tried, of those that a curriculum with no date of its own mentions

Meeting = dict[str, Any]


@dataclass(frozen=True)
class Sought:
    text: str
    is_chat: bool = False  # Then it is as its template wrote it.
    dated: Dated | None = None  # if that depends on the date

    def spellings(self, codec: Codec, days: Collection[str]) -> set[bytes]:
        """As a curriculum from any of those days would have it."""
        if not self.is_chat:
            return {codec.spelled(self.text.strip() or self.text, "A document") or _NOWHERE}
        texts = {self.text, *(map(self.dated.on, days) if self.dated else ())}
        return {codec.spelled_with_specials(text) or _NOWHERE for text in texts}


@dataclass(frozen=True)
class Matches:
    """Some stretches of one stream, in order of their starts."""

    leaf: Windows | Sequences
    first_state: int  # the id of the leaf's first state in the whole curriculum
    side: int  # 0 for training, 1 for validation
    spans: Array  # of each, its first token and the one past its last
    strings: Array  # of each, which string it is

    def states(self) -> tuple[Array, Array]:
        """Of each, the ids from and before which a state has some of it."""
        first, stop = self.leaf.states_with(*self.spans.T)
        return self.first_state + first, self.first_state + stop


def search(curriculum: Curriculum, codec: Codec, strings: Sequence[bytes]) -> Iterator[Matches]:
    """The strings are from `codec.spelled`, and none is empty."""
    finder, threads = _Finder(codec, strings), min(core_count(), _MOST_THREADS)
    streams = [
        (leaf, first, side, open_shard(Path(leaf.folder, f"{name}.npy"), None))
        for first, leaf in curriculum.leaves()
        if isinstance(leaf, Windows | Sequences)
        for side, name in enumerate(FILES)
    ]
    total = sum(shard.length for *_, shard in streams)
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(desc="search", total=total, unit=" tokens", unit_scale=True, disable=None, delay=2, leave=False) as bar,
    ):
        for leaf, first, side, shard in streams:
            starts = range(0, shard.length, finder.size)
            answers = Workers(pool, threads).run(partial(finder.find, shard, start) for start in starts)
            for start, (spans, which) in zip(starts, answers, strict=True):
                bar.update(min(finder.size, shard.length - start))
                if len(spans):
                    yield Matches(leaf, first, side, spans, which)


class _Finder:
    def __init__(self, codec: Codec, strings: Sequence[bytes]) -> None:
        self._strings, self._spellings = strings, pyarrow.array(codec.spellings(), pyarrow.large_binary())
        self._offsets = [max(0, len(string) - _PROBE) // 2 for string in strings]
        probes = [string[at : at + _PROBE] for string, at in zip(strings, self._offsets, strict=True)]
        self._probes = BytesAhoCorasick(probes)
        self._overlap = max(map(len, strings), default=0)  # No token is shorter than a byte.
        self.size = max(_TOKENS, self._overlap)

    def find(self, shard: Shard, start: int) -> tuple[Array, Array]:
        """The matches that start in one chunk. Plain reads, so that the pages of a map don't count as memory."""
        count = min(self.size + self._overlap, shard.length - start)
        offset = shard.offset + start * shard.dtype.itemsize
        _, edges, spelled = self._spellings.take(np.fromfile(shard.path, shard.dtype, count, offset=offset)).buffers()
        text, found = spelled.to_pybytes(), []
        for which, place, _ in self._probes.find_matches_as_indexes(text, overlapping=True):
            first, string = place - self._offsets[which], self._strings[which]
            if first >= 0 and text.startswith(string, first):
                found.append((first, first + len(string) - 1, which))
        table = np.array(sorted(found), np.int64).reshape(-1, 3)
        spans = np.frombuffer(edges, np.int64, count + 1).searchsorted(table[:, :2], "right") - [1, 0]
        own = spans[:, 0] < self.size
        return start + spans[own], table[own, 2]


def trace_document(record: Record, document: str) -> Found:
    if (curriculum := record.curriculum).manifest.rows.tokenizer is None:
        raise UserError(
            "--document needs a curriculum from `cm6 prepare text` or `chat`. For this run, use --step or --state."
        )
    found, like = _gathered(curriculum, _named(curriculum, document)), curriculum.describe(0, 0)["origin"]["document"]
    mistake = f"No document has the id {document!r:.80}. The first document's id is {like!r:.80}."
    return found if found.report["places"] else replace(found, mistake=mistake)


def trace_text(record: Record, text: str) -> Found:
    require_text((curriculum := record.curriculum).manifest.rows, "--text")
    codec = curriculums_codec(curriculum)
    if codec.unknown is not None and codec.unknown in codec.encode(text, "--text"):
        raise UserError("The tokenizer has no token for a part of --text, so any such part would match. Leave it out.")
    if not (spelled := codec.spelled(text, "--text")):
        raise UserError("--text is empty, or the tokenizer drops all of it. Give a string to look for.")
    return _gathered(curriculum, search(curriculum, codec, [spelled]))


def _named(curriculum: Curriculum, name: str) -> Iterator[Matches]:
    for first, leaf in curriculum.leaves():
        assert isinstance(leaf, Corpus | Sequences)
        for side, documents in enumerate(leaf.sides):
            if len(spans := documents.named(name)):
                yield Matches(leaf, first, side, spans, np.zeros(len(spans), int))


def _gathered(curriculum: Curriculum, found: Iterable[Matches]) -> Found:
    edges, counts = np.zeros(curriculum.states + 1, np.int32), dict.fromkeys(_SIDES, 0)
    places: list[dict[str, Any]] = []
    for matches in found:
        counts[side := _SIDES[matches.side]] += len(matches.spans)
        places += [
            {"side": side} | matches.leaf.place_of(start, matches.side) | {"tokens": stop - start}
            for start, stop in matches.spans[: _MOST_PLACES - len(places)].tolist()
        ]
        if side == "training":
            for ids, change in zip(matches.states(), (1, -1), strict=True):
                np.add.at(edges, ids, np.int32(change))
    states, report = np.flatnonzero(edges.cumsum(dtype=np.int32)), {"occurrences": counts, "places": places}
    why = ": it lies after the last whole window, or between two" if counts["training"] and not len(states) else ""
    return Found(states, report, _render_places(counts, places), f"No step trains on it{why}.")


def _render_places(counts: dict[str, int], places: list[dict[str, Any]]) -> str:
    if not places:
        return "The curriculum doesn't have it."
    header = list(dict.fromkeys(key for place in places for key in place))
    listed = table(([place.get(key, "") for key in header] for place in places), header)
    some = f" The first {len(places)} are listed." * (sum(counts.values()) > len(places))
    totals = f"It occurs {counts['training']:,} time(s) in training and {counts['validation']:,} in validation."
    return f"{listed}\n\n{totals}{some}"


def meetings(texts: Sequence[Sought], record: Record | None) -> tuple[list[Meeting], Report]:
    """One for each text, and the model's past with its ancestors' answers. Weights outside a run have no record."""
    if record is None:
        return [dict.fromkeys(("occurrences", "first_step", "seen_earlier", "date_unknown"))] * len(texts), {}
    past = ask_ancestors(record, lambda ancestor: _in_ancestor(ancestor, texts))
    earlier = [one["answer"]["documents"] for one in past["earlier_training"] if one["answer"]]
    found = zip(_in_run(record, texts), *earlier, strict=True)
    return [_with_ancestors(own, before) for own, *before in found], past


def _with_ancestors(own: Meeting, before: list[Meeting]) -> Meeting:
    return own | {
        "seen_earlier": any(one["first_step"] for one in before),
        "date_unknown": any(one["date_unknown"] for one in (own, *before)),
    }


def was_seen(row: Meeting, step: int) -> bool | None:
    """An unknown token matches any other, so for a text with one only a no is sure. Of an unknown date, only a yes."""
    seen = row["seen_earlier"] or (row["first_step"] or math.inf) <= step
    return None if row["occurrences"] is None or row["unknown_tokens" if seen else "date_unknown"] else seen


def _in_run(record: Record, texts: Sequence[Sought]) -> list[Meeting]:
    """How often the curriculum has each text whole, and the first committed step that fed any part of one of those."""
    require_text(record.curriculum.manifest.rows, "--documents")
    codec, steps = curriculums_codec(record.curriculum), _first_steps(record)
    counts, first = np.zeros((len(texts), 2), np.int64), np.full(len(texts), _NEVER)
    days, are_all = _days_of(record.curriculum, codec, next((text.dated for text in texts if text.dated), None))
    spellings = [text.spellings(codec, days) for text in texts]
    owners = np.arange(len(texts)).repeat(list(map(len, spellings)))
    for matches in search(record.curriculum, codec, [string for own in spellings for string in own]):
        np.add.at(counts[:, matches.side], which := owners[matches.strings], 1)
        if matches.side == 0:
            ranges = np.column_stack(matches.states())
            earliest = np.minimum.reduceat(steps[: ranges.max() + 1], ranges.ravel())[::2]
            np.minimum.at(first, which, np.where(ranges[:, 0] < ranges[:, 1], earliest, _NEVER))
    return [
        {
            "occurrences": {"training": fed, "validation": held_out},
            "first_step": None if step == _NEVER else step,
            "date_unknown": text.dated is not None and not are_all,
        }
        for text, (fed, held_out), step in zip(texts, counts.tolist(), first.tolist(), strict=True)
    ]


def _days_of(curriculum: Curriculum, codec: Codec, dated: Dated | None) -> tuple[set[str], bool]:
    """The days that its chat template wrote, and whether those are sure to be all.

    Where a manifest doesn't say, they are among the dates in the text.
    """
    days, are_all = set[str](), True
    for _, leaf in curriculum.leaves() if dated else ():
        if (form := leaf.manifest.rows.tokenizer) and form.template_date:
            days.add(form.template_date)
        elif dated and "conversations" in leaf.manifest.preparation:
            candidates, counts = dated.spellings(), Counter[int]()
            for matches in search(leaf, codec, [codec.spelled(one, "A date") or _NOWHERE for one in candidates]):
                counts.update(matches.strings.tolist())
            listed = list(candidates.values())
            days.update(listed[index] for index, _ in counts.most_common(_MOST_DAYS))
            are_all &= bool(candidates) and len(counts) <= _MOST_DAYS
    return days, are_all


def _first_steps(record: Record) -> Array:
    """By state, with one more at the end."""
    steps, ids = np.full(record.curriculum.states + 1, _NEVER), record.curriculum.schedule["record"]
    for start in range(0, record.cursor, _CHUNK):
        entries = record.exposed(np.arange(start, start + _CHUNK))
        np.minimum.at(steps, ids[entries].astype(np.int64), record.plan.locate(entries)[0])
    return steps


def _in_ancestor(ancestor: Record, texts: Sequence[Sought]) -> tuple[Report, str]:
    met = _in_run(ancestor, texts)
    return {
        "documents": met
    }, f"Those steps trained on {sum(bool(one['first_step']) for one in met):,} of the documents."
