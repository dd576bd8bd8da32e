"""One turn of a conversation, in any of its usual forms, as the message that a chat template takes."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from cm6.errors import UserError
from cm6.text.chat.marks import EXCLUSIONS, marks_in
from cm6.text.chat.tools import as_json, call_of
from cm6.text.chat.values import decoded, is_blank
from cm6.text.notes import Note
from cm6.text.records import without_nan

Message = dict[str, Any]

REASONING = "reasoning_content", "thinking", "reasoning"  # The first is what most templates read.

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")

_TEXT_KEYS = "text", "value", "content", "thinking"  # of a part of a message
_MARKED_RANGES = "train_detail", "training_detail"  # axolotl's
_ACCENT = re.compile("[\u0300-\u036f]")
_GAP_WORDS = {"NaN", "nan", "<NA>", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}

# The names of fields that a model is probably meant to see, or that probably say what is trained.
_BEARING = re.compile(
    "^(input|context|history|system(_prompt)?|prompt|instruction"
    "|completion|response|output|chosen|messages|conversations?)$"
    "|^(image|video|audio|document|tool|function)s?(_urls?|_paths?)?$|reasoning$|think(ing)?$|thoughts?$"
    "|^(reasoning_effort|train_on.*)$|(^|_)mask$",
    re.IGNORECASE,
)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def reasoning_of(message: Message) -> str:
    return next((as_json(message[name]) for name in REASONING if message.get(name)), "")


def unread(name: str, prefix: str = "") -> Note:
    """The note on a field that is left out of the text."""
    return Note("left_aside" if _BEARING.search(name) else "unread", prefix + name)


def is_message(given: Any) -> bool:
    return isinstance(given, dict) and ("role" in given or "from" in given)


def message_of(given: Any, notes: set[Note]) -> Message:
    """An answer that is not to be trained gets the `weight` 0."""
    if not is_message(given):
        raise UserError(
            f'has {given!r:.60} for a message. Give an object such as {{"role": "user", "content": "..."}}.'
        )
    fields = {name: value for name, value in given.items() if without_nan(value) not in (None, [])}
    speaker, content = (fields.pop(a, fields.pop(b, "")) for a, b in (("role", "from"), ("content", "value")))
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise UserError(f"has the role {speaker!r:.40}. The roles are system, user, assistant and tool.")
    if speaker == "function_call":
        content, fields["tool_calls"] = "", content
    if calls := decoded(fields.pop("tool_calls", None) or fields.pop("function_call", None)):
        fields["tool_calls"] = [call_of(call, notes) for call in (calls if isinstance(calls, list) else [calls])]
    elif not {"content", "value"} & set(given):
        raise UserError(f"has a message with no content and no tool call: {given!r:.80}.")
    message = {"role": role} | _words(content, role) | fields
    notes.update(_odd_characters(message["content"]))
    if role == "assistant":
        return message if _is_to_be_trained(message, content, notes) else message | {"weight": 0}
    asked = (name for name, trained in marks_in(fields, notes).items() if trained)
    notes.update(Note("marked_other_role", name) for name in asked if name.lower() not in EXCLUSIONS)
    if role == "user" and not message["content"].strip():
        notes.add(Note("empty_prompt"))
    return message


def _odd_characters(text: str) -> Iterator[Note]:
    """Those that look like others, and come from copying. A user's text is never changed."""
    if text.isascii():
        return
    if _ACCENT.search(text) and not unicodedata.is_normalized("NFC", text):
        yield Note("as_written", "accents as separate characters")
    if text.count("\xa0") > text.count(" "):
        yield Note("as_written", "no-break spaces between most words")


def _is_to_be_trained(answer: Message, content: Any, notes: set[Note]) -> bool:
    """A part of a turn can't be left out alone, so a mark on one holds for the turn."""
    parts = [part for some in (content, *map(answer.get, _MARKED_RANGES)) if isinstance(some, list) for part in some]
    against = [Note("marked_turn", name) for name, trained in marks_in(answer, notes).items() if not trained]
    for part in (part for part in parts if isinstance(part, dict)):
        against += [Note("marked_part", name) for name, trained in marks_in(part, notes).items() if not trained]
    if not (against or answer["content"].strip() or "tool_calls" in answer):
        against.append(Note("empty_answer"))
    if not against and answer["content"] in _GAP_WORDS:
        notes.add(Note("gap_as_word", answer["content"]))
    notes.update(against)
    return not against


def _words(content: Any, role: str) -> dict[str, str]:
    """The message's `content`, and any reasoning that its parts have."""
    if not isinstance(content, list | dict):
        return {"content": as_json(content)}
    parts = list(map(_part, content)) if isinstance(content, list) else [None]
    if None in parts:
        if role != "tool":
            raise UserError(f"has a message that is not all text: {content!r:.80}.")
        return {"content": as_json(content)}
    words = {"content": ""}
    for field, text in filter(None, parts):
        words[field] = words.get(field, "") + text
    return words


def _part(part: Any) -> tuple[str, str] | None:
    """The message's field that it belongs to, and its text. None for such as a picture."""
    if not isinstance(part, dict):
        return None
    kind, texts = part.get("type"), [part[key] for key in _TEXT_KEYS if key in part]
    text = next((as_json(text) for text in texts if not is_blank(without_nan(text))), "")
    if texts and kind in REASONING:
        return REASONING[0], text
    return ("content", text) if (texts and kind == "text") or part.get("text") is not None else None
