"""Nested values as files hold them. An error's message, here and where these are used, follows a record's place."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from cm6.errors import UserError
from cm6.text.records import mended


def is_blank(value: Any) -> bool:
    """0 and False are values."""
    return value is None or value in ("", [], {})


def decoded(value: Any) -> Any:
    """A table holds a nested value as JSON, or from pandas as Python prints it. Some programs encode JSON twice.

    >>> decoded("[{'a': None}]"), decoded(json.dumps('{"a": 1}')), decoded("[1")
    ([{'a': None}], {'a': 1}, '[1')
    """
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return decoded(mended(json.loads(value), value))
    if value.lstrip().startswith(("[", "{")):
        unreadable = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            return mended(json.loads(json.dumps(ast.literal_eval(value.strip()))), value)
    return value


def listed(value: Any, name: str) -> list[Any]:
    """The library `datasets` may turn a list of dicts into a dict of lists.

    >>> listed({"a": [1, 2], "b": [3, 4]}, "messages")
    [{'a': 1, 'b': 3}, {'a': 2, 'b': 4}]
    """
    found = decoded(value) or []
    if isinstance(found, dict) and all(isinstance(column, list) for column in found.values()):
        with suppress(ValueError):
            return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]
    if not isinstance(found, list):
        raise UserError(f"has {value!r:.60} for its {name}. Give a list, or a string that holds a JSON list.")
    return found
