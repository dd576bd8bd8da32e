"""Conversations or whole documents as states. Each is one sequence of tokens, with a mark on those that are trained."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from cm6.data.curriculum import Curriculum, Grouping, OutOfRange
from cm6.data.manifest import ArrayFormat, Manifest
from cm6.text.codec import Codec
from cm6.text.windows import SIDES, Documents, codec_in
from cm6.types import Array, Rows

LAYOUT = "sequences"
UNTRAINED = -100  # in `y`
EXTRAS = {"length": ArrayFormat(dtype="int64", shape=())}

# A state's own tokens start where those of the one before it end. `targets` counts the trained ones.
SEQUENCE = np.dtype([("end", "<u8"), ("targets", "<u4")])


@dataclass(frozen=True)
class Sequences(Curriculum):
    """A document's first token is never trained. So a state that opens with a trained one goes on from the last."""

    arrays: Rows
    sides: tuple[Documents, ...]

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return tuple(side + name for side in SIDES for name in ("tokens", "trained", "sequences", "documents", "names"))

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, schedule: Array, stored: Rows) -> Self:
        return cls(folder, manifest, schedule, stored, Documents.of(stored, manifest))

    def _span(self, state: int, side: str = "") -> tuple[int, int]:
        ends = self.arrays[f"{side}sequences"]["end"]
        return int(ends[state - 1]) if state else 0, int(ends[state])

    def _rows(self, ids: Array, side: str = "") -> Rows:
        """`x` is filled up with 0. The rest of a document is led in by the start token and the token before it."""
        tokens, trained, form = self.arrays[f"{side}tokens"], self.arrays[f"{side}trained"], self.manifest.rows
        x, y = np.zeros((len(ids), form.inputs), tokens.dtype), np.full((len(ids), form.inputs), UNTRAINED, np.int32)
        opening = [] if form.tokenizer is None or form.tokenizer.start_token is None else [form.tokenizer.start_token]
        lengths = np.empty(len(ids), np.int64)
        for row, state in enumerate(ids.tolist()):
            start, stop = self._span(state, side)
            lead = [*opening, tokens[start - 1]] if trained[start] else []
            lengths[row] = length = len(lead) + stop - start
            x[row, : len(lead)], x[row, len(lead) : length] = lead, tokens[start:stop]
            places = len(lead) + np.flatnonzero(trained[start:stop])
            y[row, places - 1] = x[row, places]
        return {"x": x, "y": y, "length": lengths}

    def rows(self, ids: Array, ties: Array) -> Rows:
        OutOfRange.check("tie", ties > 0)
        return self._rows(ids)

    def blank(self, state: int = 0) -> Rows:
        x = np.zeros(self.manifest.rows.inputs, self.arrays["tokens"].dtype)
        return {"x": x, "y": np.full(len(x), UNTRAINED, np.int32), "length": np.array(1)}

    def validation(self) -> Rows:
        return self._validation

    @cached_property
    def _validation(self) -> Rows:
        return self._rows(np.arange(self.manifest.validation_states), SIDES[1])

    @property
    def split_by_user(self) -> bool:
        return False

    def target_counts(self, ids: Array) -> Array:
        return self.arrays["sequences"]["targets"][ids]

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        return self.sides[0].by_file(lambda ids: self.arrays["sequences"]["end"][ids].astype(np.int64) - 1)

    def groups(self, ids: Array) -> Array:
        return self.sides[0].indexes_of(self.arrays["sequences"]["end"][ids].astype(np.int64) - 1)

    def states_with(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """As that of windows. A document's next state has the last token of this one too."""
        ends, trained = self.arrays["sequences"]["end"].astype(np.int64), self.arrays["trained"]
        led_in = (stops < len(trained)) & trained.take(stops, mode="clip")
        return ends.searchsorted(starts, "right"), ends.searchsorted(stops - 1 + led_in, "right") + 1

    def place_of(self, token: int, side: int = 0) -> dict[str, Any]:
        return self.sides[side].place_of(token)

    @cached_property
    def _codec(self) -> Codec:
        return codec_in(self.folder, self.manifest.rows)

    def sketch(self, state: int, tie: int) -> str:
        """Only what is trained, since a conversation may open with a long prompt."""
        return self.describe(state, tie)["target"]

    def token_texts(self, tokens: list[int]) -> list[str]:
        return self._codec.pieces(tokens)

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        """`text` has what is trained in ⟦ and ⟧."""
        start, stop = self._span(state)
        tokens, trained = (self.arrays[name][start:stop] for name in ("tokens", "trained"))
        runs = np.split(np.arange(len(tokens)), 1 + np.flatnonzero(np.diff(trained)))
        texts = [(self._codec.decode(tokens[run].tolist()), trained[run[0]]) for run in runs]
        is_document = trained[1:].all()  # Its first word would lack a piece.
        return {
            "text": "".join(f"⟦{text}⟧" if marked else text for text, marked in texts),
            "target": "".join(text for text, marked in texts if marked or is_document),
            "origin": self.place_of(start),
        }

    @staticmethod
    def columns(showing: dict[str, Any]) -> dict[str, str]:
        return {"target": showing["target"][:40].replace("\n", "\\n")}
