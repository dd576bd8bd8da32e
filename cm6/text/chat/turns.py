"""Conversations through a tokenizer's chat template, with a mark on the tokens that the assistant says.

Few templates tell which those are, and many write a turn otherwise once another follows it. So they are found from a
draft's labels. A turn begins where the template would have prompted for it after the label before, and ends with the
first closing token after its own.
"""

import datetime
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from os.path import commonprefix
from typing import Any, Self

import numpy as np

from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.text.chat.conversations import Conversation
from cm6.text.chat.drafts import Draft, best_draft, has_calls
from cm6.text.chat.messages import Message, is_trained
from cm6.text.chat.template import LABEL, Template, without_labels
from cm6.text.notes import Note
from cm6.types import Array

_FEW = 8  # messages. After more, a turn is found from a rendering of its neighbours alone.
_WITH_OFFSETS = dict.fromkeys(
    ("add_special_tokens", "return_attention_mask", "return_token_type_ids", "verbose"), False
)
_WITH_OFFSETS["return_offsets_mapping"] = True


@dataclass(frozen=True)
class Encoded:
    draft: Draft
    tokens: Array
    trained: Array  # a flag for each token
    notes: set[Note]


class Chat:
    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        """It takes one of transformers. `date`, such as 2025-01-31, is what the template gets for today's."""
        if tokenizer is None or not tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template. Use the tokenizer of an instruct model.")
        try:
            day = datetime.date.fromisoformat(str(date)) if date else datetime.date.today()
        except ValueError as error:
            raise UserError(f"--date takes a day such as 2025-01-31, not {date!r:.40}.") from error
        self.template = Template(tokenizer, datetime.datetime.combine(day, datetime.time()))
        self.date = day.isoformat() if self.template.reads_date else None
        self._tokenizer = tokenizer
        self._added = {added.content: token for token, added in tokenizer.added_tokens_decoder.items()}
        spellings = sorted(filter(str.strip, self._added), key=len, reverse=True)
        self._any_added = re.compile("|".join([*map(re.escape, spellings), "(?!)"]))

    @classmethod
    def as_trained(cls, tokenizer: Any, rows: RowFormat) -> Self:
        """With the date of the model's curriculum, if that has one."""
        return cls(tokenizer, rows.tokenizer.template_date if rows.tokenizer else None)

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        return self.template.render({"messages": messages, "tools": tools}, prompting)

    def tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, conversation: Conversation) -> tuple[str, Array, Array]:
        """Its text, its tokens, and flags for those that are trained."""
        found = self.encoded(conversation)
        assert found
        return found.draft.text, found.tokens, found.trained

    def encoded(self, conversation: Conversation, most: float = float("inf")) -> Encoded | None:
        """None if it has more tokens than the `most`."""
        if len(conversation["messages"]) > most:
            return None
        draft, notes = best_draft(self.template, conversation)
        found = self._tokenizer(draft.text, **_WITH_OFFSETS)
        if len(found["input_ids"]) > most:
            return None
        offsets, trained = found["offset_mapping"], np.zeros(len(found["input_ids"]), bool)
        for start, stop in self._spans(draft):
            trained[bisect_right(offsets, start, key=_reach) : bisect_left(offsets, stop, key=itemgetter(0))] = True
        trained[:1] = False  # Nothing predicts it.
        return Encoded(draft, np.array(found["input_ids"], np.int64), trained, notes.union(draft.unused()))

    @cached_property
    def closers(self) -> dict[str, int]:
        """The tokens that end an assistant's turn, by their spellings."""
        turns = [{"role": role, "content": LABEL.format(n)} for n, role in enumerate(2 * ["user", "assistant"])]
        after = (self.render(turns[:count]).partition(LABEL.format(1))[2].strip() for count in (2, 4))
        last, earlier = (self._any_added.findall(text) if self._any_added.match(text) else [] for text in after)
        if not (last and earlier):
            raise UserError("The chat template ends the assistant's turn with no token, so a model could never stop.")
        shared = set(commonprefix([last, earlier])) & {self._tokenizer.eos_token}
        return {spelling: self._added[spelling] for spelling in shared or (last[0], earlier[0])}

    def _spans(self, draft: Draft) -> list[tuple[int, int]]:
        """To render all that comes before each answer takes the square of their number.

        So the opening and the turns since the last answer stand for it, unless the last answer shows that they can't,
        as when a template numbers the turns.
        """
        messages = draft.labelled
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        since = dict(zip(answers[1:], answers, strict=False))

        def nearby(number: int) -> tuple[int, int] | None:
            if number <= _FEW or number not in since:
                return None
            with suppress(UserError):
                return self._span(draft, number, messages[: answers[0]] + messages[since[number] : number])
            return None

        spans, trusted = [], None
        for number in reversed([number for number in answers if is_trained(messages[number])]):
            span = (nearby(number) if trusted else None) or self._span(draft, number, messages[:number])
            trusted = span == nearby(number) if trusted is None else trusted
            spans.append(span)
        return spans

    def _span(self, draft: Draft, number: int, before: list[Message]) -> tuple[int, int]:
        """Of the answer with that number. `before` are labelled messages that lead to it."""
        text, message = draft.text, draft.conversation["messages"][number]
        start = self._start(draft, before) if before else _first(text, message, draft.ends)
        after, limit = max(start, draft.ends.get(number, start)), draft.limits[number]

        def stops_at(closers: Iterable[str]) -> list[int]:
            return [at + len(closer) for closer in closers if (at := text.find(closer, after, limit)) >= 0]

        if not (stops := stops_at(self.closers)) and message.get("tool_calls"):  # A call may have a token of its own.
            stops = stops_at(self._any_added.findall(_rendered(draft, [*before, message])[0])[-1:])
        if not draft.is_clear or start < 0 or not stops:
            raise UserError(f"The chat template doesn't show where message {number + 1} begins and ends.")
        if not has_calls(text[start : stops[0]], message):
            raise UserError(
                f"The chat template drops a tool call of message {number + 1}. Use a template that supports tools."
            )
        return start, stops[0]

    def _start(self, draft: Draft, before: list[Message]) -> int:
        """A prompt may end with words, such as `<think>`, that a finished turn lacks. -1 if more than that differs."""
        prompt, own_ends = _rendered(draft, before, prompting=True)
        if (known := max((number for number in own_ends if number in draft.ends), default=None)) is None:
            return -1
        at, tail = draft.ends[known], prompt[own_ends[known] :]
        if (same := len(commonprefix([tail, draft.text[at : at + len(tail)]]))) < len(tail):
            unprompted = _rendered(draft, before)[0]
            if len(prompt) - len(tail) + same < len(commonprefix([prompt, unprompted])):
                return -1
        return at + same


def _reach(offsets: tuple[int, int]) -> int:
    """Where a token ends. One with no characters counts where it stands."""
    return max(offsets[1], offsets[0] + 1)


def _rendered(draft: Draft, messages: list[Message], prompting: bool = False) -> tuple[str, dict[int, int]]:
    """Other messages with the draft's tools and options."""
    return without_labels(draft.template.render(draft.conversation | {"messages": messages}, prompting))


def _first(text: str, greeting: Message, ends: dict[int, int]) -> int:
    """No prompt leads to a first message, so it begins with its words."""
    return text.rfind(greeting["content"].strip(), 0, ends.get(0, 0))
