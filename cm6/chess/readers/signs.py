"""Sets of bytes, and runs of them in a text, for compiled code."""

import string

import numpy as np

from cm6.chess.readers.compiled import inlined
from cm6.types import Array

NEWLINE, SPACE, QUOTE, PERCENT, DASH, SEMICOLON = b'\n "%-;'
BRACKET, END_BRACKET, BRACE, END_BRACE = b"[]{}"


def any_of(signs: str) -> Array:
    return np.isin(np.arange(256), list(signs.encode()))


DIGITS, NEWLINES, NO_BRACES = any_of(string.digits), any_of("\n"), ~any_of("{}")


@inlined
def past(signs: Array, text: Array, at: int, stop: int) -> int:
    """The end of the run of these signs that begins `at`."""
    while at < stop and signs[text[at]]:
        at += 1
    return at
