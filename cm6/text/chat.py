"""Conversations through a tokenizer's chat template, with a mark on the tokens that the assistant says.

Few templates tell which those are, and many write a turn otherwise once another follows it. So a conversation is
rendered once more, with a label at the end of each message. A turn begins where the template would have prompted for
it after the label before, and ends with the first closing token after its own.
"""

import re
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np

from cm6.errors import UserError
from cm6.tables import printable
from cm6.text.conversations import Conversation, Message, is_trained
from cm6.types import Array

_LABEL = "cm6Label{}Here"
_LABELS = re.compile(_LABEL.format(r"(\d+)"))


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        """It takes one of transformers."""
        if tokenizer is None or not tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template. Take that of an instruct model.")
        self._tokenizer = tokenizer
        self._added = {added.content: token for token, added in tokenizer.added_tokens_decoder.items()}
        spellings = sorted(filter(str.strip, self._added), key=len, reverse=True)
        self._any_added = re.compile("|".join([*map(re.escape, spellings), "(?!)"]))

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompting)
        except Exception as error:  # A template may raise anything.
            raise UserError(f"The chat template refuses the conversation: {printable(str(error)):.300}") from error

    def tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, conversation: Conversation) -> tuple[str, Array, Array]:
        """Its text, its tokens, and flags for those that are trained."""
        text = self.render(messages := conversation["messages"], tools := conversation.get("tools"))
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(found["offset_mapping"], np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, stop in self._spans(text, messages, tools):
            trained |= ((stops > start) | (starts >= start)) & (starts < stop)
        trained[:1] = False  # Nothing predicts it.
        return text, np.array(found["input_ids"], np.int64), trained

    @cached_property
    def closers(self) -> dict[str, int]:
        """The tokens that end an assistant's turn, by their spellings."""
        turns = [{"role": role, "content": _LABEL.format(n)} for n, role in enumerate(2 * ["user", "assistant"])]
        after = (self.render(turns[:count]).partition(_LABEL.format(1))[2].strip() for count in (2, 4))
        last, earlier = (self._any_added.findall(text) if self._any_added.match(text) else [] for text in after)
        if not (last and earlier):
            raise UserError("The chat template ends the assistant's turn with no token, so a model could never stop.")
        shared = set(commonprefix([last, earlier])) & {self._tokenizer.eos_token}
        return {spelling: self._added[spelling] for spelling in shared or (last[0], earlier[0])}

    def _spans(self, text: str, messages: list[Message], tools: Any) -> list[tuple[int, int]]:
        labelled = [_labelled(message, number) for number, message in enumerate(messages)]
        plain, ends = _without_labels(self.render(labelled, tools))
        spans = []
        for number in (number for number, message in enumerate(messages) if is_trained(message)):
            limit = min((end for later, end in ends.items() if later > number), default=len(text))
            start = self._start(text, labelled[:number], tools, ends) if number else _first(text, messages[0], ends)
            closers = list(self.closers)
            if calls := messages[number].get("tool_calls", ()):  # A call may have a token of its own.
                closers += self._any_added.findall(self.render(messages[: number + 1], tools))[-1:]
            after = max(start, ends.get(number, start))
            stops = [at + len(closer) for closer in closers if (at := text.find(closer, after, limit)) >= 0]
            if plain != text or start < 0 or not stops:
                raise UserError(f"The chat template doesn't show where message {number + 1} begins and ends.")
            if any(str(call["function"]["name"]) not in text[start : stops[0]] for call in calls):
                raise UserError(f"The chat template drops a tool call of message {number + 1}. Use one that has tools.")
            spans.append((start, stops[0]))
        return spans

    def _start(self, text: str, before: list[Message], tools: Any, ends: dict[int, int]) -> int:
        """A prompt may end with words, such as `<think>`, that a finished turn lacks. -1 if more than that differs."""
        prompt, own_ends = _without_labels(self.render(before, tools, prompting=True))
        if not (known := set(own_ends) & set(ends)):
            return -1
        at, tail = ends[max(known)], prompt[own_ends[max(known)] :]
        if (same := len(commonprefix([tail, text[at : at + len(tail)]]))) < len(tail):
            unprompted = _without_labels(self.render(before, tools))[0]
            if len(prompt) - len(tail) + same < len(commonprefix([prompt, unprompted])):
                return -1
        return at + same


def _first(text: str, greeting: Message, ends: dict[int, int]) -> int:
    """No prompt leads to a first message, so it begins with its words."""
    return text.rfind(greeting["content"].strip(), 0, ends.get(0, 0))


def _labelled(message: Message, number: int) -> Message:
    """Before any spaces that a template may trim. An answer with no words has none, since templates test for that."""
    words = message["content"].rstrip()
    label = _LABEL.format(number) if words or message["role"] != "assistant" else ""
    return message | {"content": words + label + message["content"][len(words) :]}


def _without_labels(text: str) -> tuple[str, dict[int, int]]:
    """And where each stood, by its message.

    >>> _without_labels("ab" + _LABEL.format(7) + "c")
    ('abc', {7: 2})
    """
    pieces = _LABELS.split(text)
    places = np.cumsum(list(map(len, pieces[::2]))).tolist()
    return "".join(pieces[::2]), dict(zip(map(int, pieces[1::2]), places, strict=False))
