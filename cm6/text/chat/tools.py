"""A record's tools and tool calls, in the form that chat templates take."""

import json
from typing import Any

from cm6.errors import UserError
from cm6.text.chat.values import decoded, listed
from cm6.text.notes import Note

Call = dict[str, Any]

# The key under which a call's function keeps its arguments as the file spelled them. No template is given it.
SPELLED = "cm6_spelled"

_NEVER_NULL = ("type", "enum", "items", "properties", "required")  # in a JSON schema
_VALUES = ("default", "const", "enum", "examples")  # A null in these keys of a schema may be meant.


def call_of(given: Any, notes: set[Note]) -> Call:
    """Most templates take the arguments as a dict, where OpenAI's form has them as JSON."""
    call = _wrapped(given)
    if not isinstance(function := call["function"], dict) or not isinstance(function.get("name"), str | int):
        raise UserError(f"has a tool call with no name: {given!r:.80}.")
    spelled = function.get("arguments")
    arguments = {} if spelled in (None, "") else decoded(spelled)
    function = function | {"arguments": arguments}
    if not isinstance(arguments, dict):
        notes.add(Note("odd_arguments"))
    elif isinstance(spelled, str) and spelled.lstrip().startswith("{"):
        function[SPELLED] = spelled
    return call | {"function": function}


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def tools_of(given: Any, functions: list[dict[str, Any]]) -> list[Any]:
    """`functions` are tools in OpenAI's earlier form."""
    tools = [] if given is None else list(map(decoded, listed(given, "tools")))
    return tools + [tool for tool in map(_wrapped, functions) if tool not in tools]


def _wrapped(given: Any) -> dict[str, Any]:
    return given if isinstance(given, dict) and "function" in given else {"type": "function", "function": given}


def remove_padding(tools: list[Any], calls: list[Call], notes: set[Note]) -> None:
    """JSON that has been through Arrow has a null for each key that only other rows have. Its schemas show that."""
    functions = [_dict(_dict(tool).get("function") or tool) for tool in tools]
    if padded := any(_is_padded(function.get("parameters")) for function in functions):
        notes.add(Note("padding"))
        for tool in tools:
            _unpad_schema(tool)
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    for function in (call["function"] for call in calls):
        may_be_padded = padded and SPELLED not in function  # Arrow pads no text.
        _settle_nulls(function["arguments"], schemas.get(str(function["name"])), may_be_padded, notes)


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_padded(schema: Any) -> bool:
    properties = _dict(_dict(schema).get("properties")).values()
    has_null = None in properties or any(_dict(schema).get(key, ...) is None for key in _NEVER_NULL)
    return has_null or any(map(_is_padded, (*properties, *filter(None, [_dict(schema).get("items")]))))


def _allows_null(schema: Any) -> bool:
    schema = _dict(schema)
    types, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    named = "null" in types if isinstance(types, list) else types == "null"
    return named or schema.get("nullable") is True or (isinstance(choices, list) and any(map(_allows_null, choices)))


def _unpad_schema(schema: Any) -> None:
    for item in schema if isinstance(schema, list) else ():
        _unpad_schema(item)
    for key, value in list(_dict(schema).items()):
        if value is None and not (key == "default" and _allows_null(schema)):
            del schema[key]
        elif key not in _VALUES or isinstance(value, dict):
            _unpad_schema(value)


def _settle_nulls(value: Any, schema: Any, padded: bool, notes: set[Note]) -> None:
    """A null that the schema allows or requires is meant. Another is padding if the record has that, or is noted."""
    schema = _dict(schema)
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    for item in value if isinstance(value, list) else ():
        _settle_nulls(item, schema.get("items"), padded, notes)
    for key, item in list(_dict(value).items()):
        own = _dict(schema.get("properties")).get(key)
        if item is not None:
            _settle_nulls(item, own, padded, notes)
        elif _allows_null(own) or key in required or _dict(own).get("default", ...) is None:
            continue
        elif padded:
            del value[key]
        else:
            notes.add(Note("null_argument"))
