"""A record in any of the usual forms of chat data, as the `messages`, `tools` and `options` of a chat template.

Each field of a record is either read or noted. So is each mark that says what is not to be trained.
"""

import json
from typing import Any

from cm6.errors import UserError
from cm6.text.chat.marks import MARKS, marks_in
from cm6.text.chat.messages import REASONING, Message, is_message, is_trained, message_of, unread
from cm6.text.chat.tools import SPELLED, remove_padding, tools_of
from cm6.text.chat.values import decoded, is_blank, listed
from cm6.text.notes import Note
from cm6.text.records import without_nan

Conversation = dict[str, Any]

_LISTS = "messages", "conversations", "conversation"
_PAIRS = ("prompt", "completion"), ("instruction", "output"), ("instruction", "response")
_ANSWERS = "chosen", "completion", "response", "output"  # of a list of messages that ends with no answer
_SYSTEMS = "system", "system_prompt"
_OPTIONS = "chat_template_kwargs"
_OTHERS = "prompt", "instruction", "input", "context", "history", "tools", "functions", "documents"

FIELDS = frozenset((*_LISTS, *_ANSWERS, *_SYSTEMS, _OPTIONS, *_OTHERS, *MARKS))
# Of these it only matters whether a record has them.
SENSED = frozenset(("image", "images", "video", "videos", "audio", "audios", *REASONING))
NO_ANSWER = Note("no_answer")


def is_conversation(fields: dict[str, Any]) -> bool:
    return any(name in fields for name in _LISTS) or any(set(pair) <= set(fields) for pair in _PAIRS)


def conversation_in(fields: dict[str, Any], pair: tuple[str, ...] = ()) -> tuple[Conversation | None, set[Note]]:
    """None if it has no answer to train on. An error's message goes on from the record's place."""
    record = _Record(fields)
    messages = record.with_system(record.turns(pair))
    if against := record.marks_against(messages):
        return None, {Note("marked_record", against)}
    if not any(map(is_trained, messages)):
        marks = sorted(note.subject for note in record.notes if note.kind in ("marked_turn", "marked_part"))
        return None, {Note("marked_record", marks[0]) if marks else NO_ANSWER}
    tools = tools_of(record.take("tools"), record.take_objects("functions"))
    if (calls := [call for message in messages for call in message.get("tool_calls", ())]) or tools:
        remove_padding(tools, calls, record.notes)
    conversation: Conversation = {"messages": messages, "tools": tools or None}
    if options := record.options():
        conversation["options"] = options
    return conversation, record.notes | record.left_over(messages)


def comparable(text: str) -> str:
    """Of a conversation in JSON, what its repeats share, however they spell the arguments of a call."""
    if SPELLED not in text:
        return text
    return json.dumps(json.loads(text, object_pairs_hook=lambda items: {k: v for k, v in items if k != SPELLED}))


class _Record:
    """Its fields are taken as they are read, so that it is known which are left."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.notes: set[Note] = set()
        self._names = set(fields)
        self._left = {name: value for name, value in fields.items() if not is_blank(value)}

    def take(self, *names: str) -> Any:
        """The first of those fields that has a value."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take_objects(self, name: str) -> list[dict[str, Any]]:
        """A field that is a list of dicts. Any other is left, since it may be a plain column of that name."""
        found = decoded(self._left.get(name))
        if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
            return []
        self.take(name)
        return found

    def turns(self, pair: tuple[str, ...]) -> list[Message]:
        given = None if pair else self.take(*_LISTS)
        pair = pair or next((one for one in _PAIRS if set(one) <= self._names), ())
        if given is None and pair:
            return self._exchange(*pair)
        messages = self._messages(listed(given, "messages"), "user")
        if messages and messages[-1]["role"] != "assistant" and (answer := self.take(*_ANSWERS)) is not None:
            return messages + self._answer(answer, messages, may_be_text=True)
        return messages

    def _exchange(self, prompt_name: str, answer_name: str) -> list[Message]:
        prompt = _turns_in(given := self.take(prompt_name)) or given
        if prompt_name == "instruction" and isinstance(prompt, str | None):
            parts = prompt, self.take("input", "context")
            prompt = "\n\n".join(str(part) for part in parts if part is not None)
        history = [turn for one in listed(self.take("history"), "history") for turn in self._earlier(one)]
        asked = [turn | {"weight": 0} for turn in self._messages(prompt, "user")]
        return history + asked + self._answer(self.take(answer_name), asked, may_be_text=not isinstance(prompt, list))

    def _earlier(self, texts: Any) -> list[Message]:
        if not (isinstance(texts, list) and len(texts) == 2):
            raise UserError("has a history that is not a list of pairs, each a prompt and its answer.")
        return self._messages(texts[0], "user") + self._messages(texts[1], "assistant")

    def _answer(self, given: Any, asked: list[Message], may_be_text: bool) -> list[Message]:
        """It may repeat what was asked. A model may also be taught to write a conversation in JSON, as its answer."""
        if (turns := _turns_in(given)) is None:
            return self._messages(given, "assistant")
        messages = self._messages(turns, "assistant")
        if _said(messages[: len(asked)]) == _said(asked):
            return messages[len(asked) :]
        if isinstance(given, str) and may_be_text and messages[0]["role"] != "assistant":
            return self._messages(given, "assistant")
        return messages

    def _messages(self, value: Any, role: str) -> list[Message]:
        given = value if isinstance(value, list) else [{"role": role, "content": without_nan(value)}]
        return [message_of(one, self.notes) for one in given]

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not messages or messages[0]["role"] == "system" or not (system := self.take(*_SYSTEMS)):
            return messages
        return [message_of({"role": "system", "content": system}, self.notes), *messages]

    def marks_against(self, messages: list[Message]) -> str | None:
        """The name of a mark that excludes the record. One with a value for each message is applied to those."""
        marks = {name: self.take(name) for name in sorted(MARKS.intersection(self._left))}
        for name, value in list(marks.items()):
            if isinstance(each := decoded(value), list) and len(each) == len(messages):
                del marks[name]
                for message, own in zip(messages, each, strict=True):
                    if is_trained(message) and False in marks_in({name: own}, self.notes).values():
                        message["weight"] = 0
                        self.notes.add(Note("marked_turn", name))
        return next((name for name, trained in marks_in(marks, self.notes).items() if not trained), None)

    def options(self) -> dict[str, Any]:
        """The keywords for the template."""
        if not isinstance(given := decoded(self.take(_OPTIONS)) or {}, dict):
            raise UserError(
                f"has {given!r:.60} for its {_OPTIONS}. Give an object, or a string that holds a JSON object."
            )
        options = {name: value for name, value in given.items() if value is not None}
        return options | ({"documents": documents} if (documents := self.take_objects("documents")) else {})

    def left_over(self, messages: list[Message]) -> set[Note]:
        """A field that only repeats what the messages say loses nothing."""
        return {
            Note("unread", name) if note.kind != "unread" and _repeats(value, messages) else note
            for name, value in self._left.items()
            if name and (note := unread(name))
        }


def _repeats(value: Any, messages: list[Message]) -> bool:
    turns = _turns_in(value) or [{"content": value}]
    texts = [turn.get("content", turn.get("value")) if isinstance(turn, dict) else None for turn in turns]
    said = "\n".join(message["content"] for message in messages)
    return all(isinstance(text, str) and text.strip() in said for text in texts)


def _turns_in(value: Any) -> list[Any] | None:
    """The messages that a prompt or an answer consists of, also in a table's cell. None for plain text."""
    if isinstance(value, str):
        found = decoded(value) if value.lstrip().startswith(("[", "{")) else None
        turns: list[Any] = found if isinstance(found, list) else [found]
        are_turns = all(is_message(turn) and {"content", "value", "tool_calls"} & set(turn) for turn in turns)
        return turns if turns and are_turns else None
    return [value] if is_message(value) else value if isinstance(value, list) else None


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]
