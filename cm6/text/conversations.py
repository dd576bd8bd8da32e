"""A record in any of the usual forms of chat data, as the `messages` and `tools` that a chat template takes."""

import json
from contextlib import suppress
from typing import Any

from cm6.errors import UserError

Message = dict[str, Any]
Conversation = dict[str, Any]

_LISTS = "messages", "conversations", "conversation"
_PAIRS = ("prompt", "completion"), ("instruction", "output"), ("instruction", "response")
FIELDS = {*_LISTS, *(name for pair in _PAIRS for name in pair), "input", "context", "system", "history", "tools"}

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")


def is_conversation(fields: dict[str, Any]) -> bool:
    return any(name in fields for name in _LISTS) or any(set(pair) <= set(fields) for pair in _PAIRS)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def conversation_in(fields: dict[str, Any], pair: tuple[str, ...] = ()) -> Conversation | None:
    """None if it has no answer to train on. An error's message goes on from the record's place."""
    lists = [] if pair else [fields[name] for name in _LISTS if fields.get(name)]
    pair = pair or next((one for one in _PAIRS if set(one) <= set(fields)), ())
    if lists or not pair:
        messages = [_message(one) for found in lists[:1] for one in _listed(found, "messages")]
    else:
        prompt, completion = (fields[name] for name in pair)
        if pair[0] == "instruction" and isinstance(prompt, str):
            prompt = "\n\n".join(str(part) for part in (prompt, fields.get("input") or fields.get("context")) if part)
        history = [turn for one in _listed(fields.get("history"), "history") for turn in _exchange(one)]
        messages = [
            *history,
            *(one | {"weight": 0} for one in _turns(prompt, "user")),
            *_turns(completion, "assistant"),
        ]
    if fields.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": fields["system"]}))
    if not any(is_trained(one) and (one["content"] or one.get("tool_calls")) for one in messages):
        return None
    return {"messages": messages, "tools": list(map(_decoded, _listed(fields.get("tools"), "tools"))) or None}


def _exchange(texts: Any) -> list[Message]:
    if not (isinstance(texts, list) and len(texts) == 2):
        raise UserError("has a history that is no list of pairs, each a prompt and its answer.")
    return _turns(texts[0], "user") + _turns(texts[1], "assistant")


def _turns(value: Any, role: str) -> list[Message]:
    return list(map(_message, value if isinstance(value, list) else [{"role": role, "content": value}]))


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or not {"role", "from"} & set(given):
        raise UserError(f'has {given!r:.60} for a message. Give such as {{"role": "user", "content": "..."}}.')
    message = {name: value for name, value in given.items() if value not in (None, [])}
    speaker, content = (message.pop(a, message.pop(b, "")) for a, b in (("role", "from"), ("content", "value")))
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise UserError(f"has the role {speaker!r:.40}. The roles are system, user, assistant and tool.")
    if speaker == "function_call":
        content, message["tool_calls"] = "", _decoded(content)
    if calls := _decoded(message.pop("tool_calls", None) or message.pop("function_call", None)):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    elif not {"content", "value"} & set(given):
        raise UserError(f"has a message with no content and no tool call: {given!r:.80}.")
    return {"role": role, "content": _text(content, role)} | message


def _text(content: Any, role: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(str(part["text"]) for part in content)
    if isinstance(content, list | dict) and role != "tool":
        raise UserError(f"has a message that is not all text: {content!r:.80}.")
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _call(given: Any) -> dict[str, Any]:
    """Templates take the arguments as a dict, where OpenAI's form has them as JSON."""
    call = given if isinstance(given, dict) and "function" in given else {"type": "function", "function": given}
    if not isinstance(function := call["function"], dict) or "name" not in function:
        raise UserError(f"has a tool call with no name: {given!r:.80}.")
    return call | {"function": function | {"arguments": _decoded(function.get("arguments", {}))}}


def _listed(value: Any, name: str) -> list[Any]:
    if not isinstance(found := _decoded(value) or [], list):
        raise UserError(f"has {value!r:.60} for its {name}. Give a list, or one in JSON.")
    return found


def _decoded(value: Any) -> Any:
    """A table may hold a nested value as JSON."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value
