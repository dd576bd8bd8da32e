"""`cm6 trace --document` and `--text`: where a curriculum has some text, and the windows that hold it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.errors import UserError
from cm6.tables import table
from cm6.text.codec import curriculums_codec, require_text
from cm6.text.corpus import Corpus
from cm6.text.search import Matches, search
from cm6.types import Array

_MOST_PLACES = 100  # that are listed. All are counted
_SIDES = "training", "validation"


def states_of_document(curriculum: Curriculum, name: str) -> tuple[Array, dict[str, Any]]:
    """Their ids, and a report of the places."""
    if curriculum.manifest.rows.tokenizer is None:
        raise UserError("--document needs a curriculum from `cm6 prepare text`. On this one, use --step or --state.")
    return _gathered(curriculum, _named(curriculum, name))


def states_of_text(curriculum: Curriculum, text: str) -> tuple[Array, dict[str, Any]]:
    require_text(curriculum.manifest.rows, "--text")
    codec = curriculums_codec(curriculum)
    if codec.unknown is not None and codec.unknown in codec.encode(text, "--text"):
        raise UserError("The tokenizer has no token for a part of --text, so any such part would match. Leave it out.")
    if not (spelled := codec.spelled(text, "--text")):
        raise UserError("--text is empty, or the tokenizer drops all of it. Give a string to look for.")
    return _gathered(curriculum, search(curriculum, codec, [spelled]))


def _named(curriculum: Curriculum, name: str) -> Iterator[Matches]:
    for first, leaf in curriculum.leaves():
        assert isinstance(leaf, Corpus)
        for side, documents in enumerate(leaf.sides):
            if len(spans := documents.named(name)):
                yield Matches(leaf, first, side, spans, np.zeros(len(spans), int))


def _gathered(curriculum: Curriculum, found: Iterable[Matches]) -> tuple[Array, dict[str, Any]]:
    edges, counts = np.zeros(curriculum.states + 1, np.int32), dict.fromkeys(_SIDES, 0)
    places: list[dict[str, Any]] = []
    for matches in found:
        counts[side := _SIDES[matches.side]] += len(matches.spans)
        places += [
            {"side": side} | matches.leaf.place_of(start, matches.side) | {"tokens": stop - start}
            for start, stop in matches.spans[: _MOST_PLACES - len(places)].tolist()
        ]
        if side == "training":
            for ids, change in zip(matches.windows(), (1, -1), strict=True):
                np.add.at(edges, ids, np.int32(change))
    return np.flatnonzero(edges.cumsum(dtype=np.int32)), {"occurrences": counts, "places": places}


def render_places(report: dict[str, Any]) -> str:
    counts, places = report["occurrences"], report["places"]
    if not places:
        return "The curriculum doesn't have it."
    header = list(dict.fromkeys(key for place in places for key in place))
    listed = table(([place.get(key, "") for key in header] for place in places), header)
    some = f" The first {len(places)} are listed." * (sum(counts.values()) > len(places))
    totals = f"It occurs {counts['training']:,} time(s) in training and {counts['validation']:,} in validation."
    return f"{listed}\n\n{totals}{some}"
