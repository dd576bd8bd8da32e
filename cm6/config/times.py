"""Durations and points in time, as people write them."""

import re
from datetime import datetime

_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,6}):([0-5]\d):([0-5]\d)")
_UNITS = re.compile("".join(rf"(?:(\d{{1,8}}(?:\.\d+)?) ?{unit} ?)?" for unit in "dhms"))
_SECONDS = (86400, 3600, 60, 1)


def duration_seconds(text: str) -> float | None:
    """The length of a duration, or None if `text` isn't one.

    A bare number and `1:30` are not durations: SLURM reads them as minutes, and other programs as seconds or hours.

    >>> [duration_seconds(text) for text in ("1:30:00", "2-00:00:00", "1h30m", "45s", "90", "1:30")]
    [5400.0, 172800.0, 5400.0, 45.0, None, None]
    """
    match = _CLOCK.fullmatch(text) or _UNITS.fullmatch(text)
    if not text or match is None:
        return None
    return sum(float(amount or 0) * seconds for amount, seconds in zip(match.groups(), _SECONDS, strict=True))


def deadline_time(text: str, now: float) -> float:
    """The Unix time that a deadline setting means for a run that starts `now`."""
    seconds = duration_seconds(text)
    if seconds is not None:
        return now + seconds
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", text):
        return datetime.fromisoformat(text).timestamp()
    raise ValueError("expected a duration, such as 1:30:00, 2-00:00:00 or 90m, or a time, such as 2027-01-31T18:00")


def same_deadline(first: str | None, second: str | None) -> bool:
    """Do two settings mean the same, as 1:30:00 and 90m do?"""
    if first is None or second is None:
        return first == second
    return deadline_time(first, now=0) == deadline_time(second, now=0)
