"""A conversation as a template writes it, and what the template leaves out of it.

Templates drop in silence what they have no place for. So a conversation is rendered once more, with a label at the end
of each message, and whatever a message holds is looked for before its label. If something is missing, another form of
the same conversation may fare better.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from cm6.text.chat.conversations import Conversation
from cm6.text.chat.marks import MARKS
from cm6.text.chat.messages import REASONING, Message, is_trained, reasoning_of, unread
from cm6.text.chat.template import Refusal, Template, labelled, without_labels
from cm6.text.chat.tools import SPELLED, Call, as_json
from cm6.text.notes import Note

_WORD = re.compile(r"<[^<>\s]{1,40}>|(\w+)")  # A template may write a tag such as <think> in its own way.
_STAND_INS = {"developer": "system", "ipython": "tool"}
_BESIDE_WORDS = ("tool_calls", *REASONING)
# The fields of a message that are looked for, or that hold nothing for a model to read.
_ACCOUNTED = frozenset(("role", "content", "tool_call_id", *_BESIDE_WORDS, *MARKS))

_REASONING = Note("dropped", "an answer's reasoning")
_ARGUMENTS = Note("dropped", "the JSON of a call's `arguments`")


@dataclass(frozen=True)
class Draft:
    template: Template
    conversation: Conversation
    text: str
    labelled: list[Message]
    ends: dict[int, int]  # in the text, of the words of each message that shows
    is_clear: bool  # False if the labels changed more than their own places
    limits: list[int]  # for each message, where the words of the first later one end

    @classmethod
    def of(cls, template: Template, conversation: Conversation) -> "Draft":
        conversation = _with_calls(conversation, _without_spelling)
        text = template.render(conversation)
        marked = [labelled(message, number) for number, message in enumerate(conversation["messages"])]
        plain, ends = without_labels(template.render(conversation | {"messages": marked}))
        limits = [len(text)]
        for number in range(len(marked) - 1, 0, -1):
            limits.append(min(limits[-1], ends.get(number, limits[-1])))
        return cls(template, conversation, text, marked, ends, plain == text, limits[::-1])

    @cached_property
    def losses(self) -> list[Note]:
        """What is missing of the messages, once for each message."""
        found: list[Note] = []
        places, previous = [0, *sorted(self.ends.values())], 0
        for number, message in enumerate(self.conversation["messages"] if self.is_clear else ()):
            if (end := self.ends.get(number)) is None:
                found += _missing(message, self.text[previous : self.limits[number]], None)
                continue
            if not (message.keys().isdisjoint(_BESIDE_WORDS) and self.text.endswith(message["content"], 0, end)):
                start = places[max(0, bisect_left(places, end) - 1)]
                found += _missing(message, self.text[start : max(self.limits[number], end)], end - start)
            previous = end
        return found

    def unused(self) -> Iterator[Note]:
        """The tools, options and further fields of messages without which the text is the same."""
        conversation, options = self.conversation, self.conversation.get("options", {})
        if conversation.get("tools") and self._is_same(conversation | {"tools": None}):
            yield Note("dropped", "their `tools`")
        for name in (name for name, value in options.items() if value not in ("", [], {})):
            others = {key: value for key, value in options.items() if key != name}
            if not self.template.takes(name) or (
                name == "documents" and self._is_same(conversation | {"options": others})
            ):
                yield Note("dropped", "their `documents`" if name == "documents" else f"the option `{name}`")
        messages = conversation["messages"]
        for name in {name for message in messages for name in _further_fields(message)}:
            if not self.template.mentions(name) or self._is_same(conversation | {"messages": _without(messages, name)}):
                yield unread(name, "messages.")

    def _is_same(self, other: Conversation) -> bool:
        with suppress(Refusal):
            return self.template.render(other) == self.text
        return False


def _further_fields(message: Message) -> list[str]:
    """A tool's `name` is in its call too."""
    names = message.keys() - _ACCOUNTED - ({"name"} if message["role"] in ("tool", "ipython") else set())
    return [name for name in names if message[name] != ""]


def _without(messages: list[Message], name: str) -> list[Message]:
    return [{key: value for key, value in message.items() if key != name} for message in messages]


def _missing(message: Message, text: str, end: int | None) -> Iterator[Note]:
    """`text` runs from the end of the message before to that of the next. This one's words end at `end`."""
    role, words, own = message["role"], message["content"].strip(), text[:end]
    _, closing, answer = words.rpartition("</think>") if role == "assistant" else ("", "", words)
    if words and (end is None or not _has(own, [answer])):
        yield Note("dropped", f"words of a `{role}` message")
    # What isn't trained is the history, from which a template also drops the reasoning when the model is used.
    elif is_trained(message) and (closing or reasoning_of(message)) and not _has(own, [reasoning_of(message), words]):
        yield _REASONING
    if not (calls := message.get("tool_calls")):
        return
    if not has_calls(text, message):
        yield Note("dropped", "a tool call")
    elif any(_lacks_arguments(text, call["function"]["arguments"]) for call in calls):
        yield _ARGUMENTS


def has_calls(text: str, message: Message) -> bool:
    return _has(text, (str(call["function"]["name"]) for call in message.get("tool_calls") or ()))


def _lacks_arguments(text: str, arguments: object) -> bool:
    """A template that expects text writes a dict as Python prints it, and one that expects a dict quotes text."""
    if not isinstance(arguments, dict):
        return as_json(arguments) not in text
    is_printed = repr(arguments) in text and as_json(arguments) not in text
    return is_printed or not all(_has(text, [str(name)]) for name in arguments)


def _has(text: str, pieces: Iterable[str]) -> bool:
    r"""Whether their words are in the text, in order. A template may change the spaces, quotes and tags between them.

    >>> _has('"a\\nb" c', ["a\nb", "c"]), _has("<|thought|>a b", ["<think>a</think>b"]), _has("a", ["a", "a"])
    (True, True, False)
    """
    place = 0
    for piece in pieces:
        for word in [piece] if text.find(piece, place) >= 0 else _WORD.findall(piece):
            if (found := text.find(word, place)) < 0:
                return False
            place = found + len(word)
    return True


def _with_calls(conversation: Conversation, changed: Callable[[Call], Call]) -> Conversation:
    if not any("tool_calls" in message for message in conversation["messages"]):
        return conversation
    messages = [
        message | {"tool_calls": [call | {"function": changed(call["function"])} for call in message["tool_calls"]]}
        if message.get("tool_calls")
        else message
        for message in conversation["messages"]
    ]
    return conversation | {"messages": messages}


def _without_spelling(function: Call) -> Call:
    return {name: value for name, value in function.items() if name != SPELLED}


def _with_usual_roles(conversation: Conversation) -> Conversation:
    messages = [one | {"role": _STAND_INS.get(one["role"], one["role"])} for one in conversation["messages"]]
    return conversation | {"messages": messages}


def _with_arguments_as_text(conversation: Conversation) -> Conversation:
    return _with_calls(conversation, lambda one: one | {"arguments": one.get(SPELLED) or as_json(one["arguments"])})


def _up_to_last_answer(conversation: Conversation) -> Conversation:
    """No trained token comes after the others, so they teach nothing."""
    messages = conversation["messages"]
    last = max((number for number, message in enumerate(messages) if is_trained(message)), default=len(messages))
    return conversation | {"messages": messages[: last + 1]}


_RESPELLINGS: dict[Note, Callable[[Conversation], Conversation]] = {
    Note("respelled", "`system` for `developer`, or `tool` for `ipython`"): _with_usual_roles,
    Note("respelled", "a call's `arguments` as text"): _with_arguments_as_text,
}


def best_draft(template: Template, conversation: Conversation) -> tuple[Draft, set[Note]]:
    """Of the conversation as it is, unless the template refuses that or keeps more of another form."""
    best: tuple[Draft, Conversation, tuple[Note, ...]] | None = None
    refusals = []
    for notes, form in _forms(conversation):
        try:
            draft = Draft.of(template, form)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if best is None or (draft.is_clear and len(draft.losses) < len(best[0].losses)):
            best = draft, form, notes
        if not best[0].losses:
            break
    if best is None:
        raise refusals[0]
    draft, form, notes = best
    if (lost := draft.losses.count(_REASONING)) and (shorter := _up_to_last_answer(form)) != form:
        with suppress(Refusal):
            if (cut := Draft.of(template, shorter)).is_clear and cut.losses.count(_REASONING) < lost:
                draft, notes = cut, (*notes, Note("cut"))
    return draft, {*notes, *draft.losses}


def _forms(conversation: Conversation) -> Iterator[tuple[tuple[Note, ...], Conversation]]:
    """The conversation, and then each combination of the respellings that change it."""
    forms: list[tuple[tuple[Note, ...], Conversation]] = [((), conversation)]
    yield forms[0]
    for note, respelled in _RESPELLINGS.items():
        if respelled(conversation) != conversation:
            more = [((*notes, note), respelled(form)) for notes, form in forms]
            yield from more
            forms += more
