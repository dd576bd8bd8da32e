"""What records hold that bears on training and isn't trained as it stands, named and counted for a report."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from cm6.tables import printable

Kind = Literal[
    "marked_record",
    "marked_turn",
    "marked_part",
    "marked_other_role",
    "unclear_mark",
    "no_answer",
    "empty_answer",
    "empty_prompt",
    "gap_as_word",
    "as_written",
    "padding",
    "null_argument",
    "odd_arguments",
    "respelled",
    "cut",
    "dropped",
    "left_aside",
    "held_out_name",
    "in_validation",
    "unread",
]

_SENTENCES: dict[Kind, str] = {
    "marked_record": "were left out, since `{}` marks them as not to be trained",
    "marked_turn": "have an answer that isn't trained, since `{}` marks it so",
    "marked_part": "have an answer that isn't trained at all, since `{}` marks a part of it as not to be",
    "marked_other_role": "ask with `{}` that a turn be trained which isn't the assistant's. It isn't trained",
    "unclear_mark": "have a `{}` that is neither true nor false, and has no effect. To leave an answer out, give false",
    "no_answer": "were left out, since they have no answer, or an empty one",
    "empty_answer": "have an empty answer, which isn't trained",
    "empty_prompt": "have a user's turn with no text",
    "gap_as_word": "have the answer `{}`, which is trained as that word. If it stands for a gap, make it empty",
    "as_written": "have {}. They are trained as written, which most tokenizers encode otherwise than the usual form",
    "padding": "had nulls in their tools or calls, as Arrow adds for the keys of other rows. The nulls were removed",
    "null_argument": "have a null among the `arguments` of a call that no schema in `tools` allows. The null was kept",
    "odd_arguments": "have a call whose `arguments` are no JSON object. They were kept as they are",
    "respelled": "were given to the chat template with {}, since it takes no other form",
    "cut": "lost the turns after their last answer, since with those the chat template drops its reasoning",
    "dropped": "lose {}, which the chat template drops",
    "left_aside": "have `{}`, which isn't read, so the model doesn't see it",
    "held_out_name": "weren't kept out of training, though {} says that they are for validation or testing",
    "in_validation": "were left out of training, since the validation files have them too",
}
# The other kinds say that cm6 did what a record asks, or changed only its form.
_WARNINGS = set(_SENTENCES) - {"marked_record", "marked_turn", "empty_answer", "padding", "respelled", "cut"}

_MOST = 100  # different notes of one kind. Records may have any number of different fields.


class Note(NamedTuple):
    kind: Kind
    subject: str = ""  # such as a field's name


class Tally:
    """How many records have each note, and the id of the first."""

    def __init__(self) -> None:
        self._counts, self._kinds = Counter[Note](), Counter[Kind]()
        self._firsts: dict[Note, str] = {}

    def add(self, notes: Iterable[Note], record: str) -> None:
        """No note is given twice."""
        for note in sorted(notes):
            if note not in self._firsts and self._kinds[note.kind] < _MOST:
                self._firsts[note] = record
                self._kinds[note.kind] += 1
            if note in self._firsts:
                self._counts[note] += 1

    def count(self, kind: Kind) -> int:
        return sum(count for note, count in self._counts.items() if note.kind == kind)

    def notes(self, what: str) -> list[dict[str, Any]]:
        """`what` the records are, such as `conversation`."""
        return [self._described(note, what) for note in sorted(self._counts) if note.kind != "unread"]

    def unread_fields(self) -> dict[str, int]:
        """Those whose names don't suggest that they bear on training."""
        return {note.subject: count for note, count in sorted(self._counts.items()) if note.kind == "unread"}

    def _described(self, note: Note, what: str) -> dict[str, Any]:
        count, first, is_warning = self._counts[note], self._firsts[note], note.kind in _WARNINGS
        sentence = _SENTENCES[note.kind].format(note.subject[:200])
        text = printable(f"{'WARNING: ' * is_warning}{count:,} {what}(s) {sentence}. The first is {first!r:.80}.")
        return note._asdict() | {"count": count, "first": first, "warning": is_warning, "text": text}
