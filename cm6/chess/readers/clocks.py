"""The TimeControl tag and the clocks in comments. This loads no chess library, since the command line needs it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

_CLOCK_COMMAND = r"\[%\s*+(?i:clk)"
_ANY_CLOCK = re.compile(_CLOCK_COMMAND)
_CLOCK = re.compile(rf"{_CLOCK_COMMAND}\s*+(?:(\d{{1,4}}):)?(\d{{1,3}}+):(\d\d?+(?:[.,]\d+)?+)(?(1)|(?![:\d]))")

_NUMBER = r"\d{1,7}(?:[.,]\d+)?"
_MINUTES, _SECONDS = r"(?:minutes?|mins?|m|['\u2032\u2019])\.?", r"(?:seconds?|secs?|s|''|\\?\"|\u2033)\.?"
_TIME_CONTROL = re.compile(
    rf"""
    (?: (?P<moves>\d{{1,4}})/ | (?P<game>g/?) | \* )?
    (?: (?P<on_a_clock> \d{{1,3}} (?::[0-5]\d){{1,2}} (?![\d/]) )
      | (?P<base>{_NUMBER}) (?: (?P<hours>h|hours?) | (?P<minutes>{_MINUTES}) | (?P<seconds>{_SECONDS}) )?
    )
    (?P<each>/move)?
    (?: (?P<sign> [+|d] | ;d | ;?inc ) (?P<increment>{_NUMBER}) (?:{_SECONDS})? (?: [^\d:;=][^:;=]* )? )?
    (?P<later> :.* )?
    """,
    re.VERBOSE,
)


class TimeControl(NamedTuple):
    """Its first period, and the others as they are written."""

    seconds: float
    increment: float = 0
    moves: int | None = None  # None for the rest of the game
    later: str = ""


class Timing(NamedTuple):
    """What a game's TimeControl tag and its first clocks say together."""

    control: TimeControl | None
    has_clocks: bool
    doubts: tuple[tuple[str, str], ...] = ()  # each as a reason and a detail


def seconds_left(comment: str) -> float | None:
    """The comment's clock, as h:mm:ss or m:ss."""
    clock = _CLOCK.search(comment)
    return _seconds(clock) if clock else None


def names_a_clock(comment: str) -> bool:
    return bool(_ANY_CLOCK.search(comment))


def _seconds(clock: re.Match[str]) -> float:
    return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + _number(clock[3])


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def read_time_control(tag: str) -> TimeControl | None:
    """A number without a unit is seconds, as the PGN standard says.

    >>> [read_time_control(tag)[:2] for tag in ("40/7200:3600", "8.5+0.085", "90 min + 30 sec", "G/25;d5", "3|2")]
    [(7200.0, 0.0), (8.5, 0.085), (5400.0, 30.0), (1500.0, 5.0), (180.0, 2.0)]
    """
    return _read(tag)[0]


@lru_cache(maxsize=1024)
def _read(tag: str) -> tuple[TimeControl | None, bool]:
    """The time control, and whether it names no unit, so that it may be in minutes."""
    if len(tag) > 200 or not (parts := _TIME_CONTROL.fullmatch("".join(tag.lower().split()))):
        return None, False
    if parts["on_a_clock"]:
        fields = parts["on_a_clock"].split(":")
        seconds, bare = float(sum(60**place * int(field) for place, field in enumerate(fields[::-1]))), len(fields) == 2
    else:
        unit = 3600 if parts["hours"] else 60 if parts["minutes"] or parts["game"] or parts["sign"] == "|" else 1
        seconds, bare = unit * _number(parts["base"]), unit == 1 and not parts["seconds"]
    moves = 1 if parts["each"] else int(parts["moves"] or 0) or None
    return TimeControl(seconds, _number(parts["increment"] or "0"), moves, parts["later"] or ""), bare


def read_timing(tag: str, movetext: str) -> Timing:
    """Both may leave their unit open: 90+30 may be in minutes, and a clock of 1:30 in hours. Each checks the other."""
    control, bare = _read(tag)
    doubts = []
    if control is None and tag.strip() not in ("", "?", "-"):
        doubts.append(("time_control", f"{tag[:40]!r} is no time control that cm6 knows"))
    clocks = _CLOCK.finditer(movetext)
    if not (first := next(clocks, None)):
        if control and bare and _looks_like_minutes(control):
            doubts.append(("time_control_unit", f"{tag[:40]!r} may be in minutes, but is taken for seconds"))
        return Timing(control, False, tuple(doubts))

    if control and (left := _least_at_start(first, clocks, control)) is not None:
        if bare and 15 * control.seconds <= left <= 90 * control.seconds + control.increment:
            control = control._replace(seconds=60 * control.seconds)
        elif left > 2 * (control.seconds + control.increment) + 60:
            doubts.append(("time_control", f"{tag[:40]!r} doesn't fit the first clock, {first[0][:40]}]"))
            control = None
    if first[1] is None and first[3].isdigit() and _may_be_hours(_seconds(first), control):
        doubts.append(("clock", f"{first[0][:40]}] may be hours and minutes. Write h:mm:ss, or add a TimeControl tag"))
        return Timing(control, False, tuple(doubts))
    return Timing(control, True, tuple(doubts))


def _least_at_start(first: re.Match[str], others: Iterator[re.Match[str]], control: TimeControl) -> float | None:
    """The lower of the first two clocks, if both show more than the time control gives. One may be a handicap."""
    given = control.seconds + control.increment + 1
    if _seconds(first) <= given:
        return None
    left = min(map(_seconds, (first, *islice(others, 1))))
    return left if left > given else None


def _looks_like_minutes(control: TimeControl) -> bool:
    """Such as 3+2, 15+10, 90+30 and 40/120, but not the 15+0 and 120+1 of servers, or the 10+0.1 of engines."""
    if control.moves:
        return control.moves > 1 and 75 <= control.seconds <= 150
    fast = 0 < control.seconds < 15 or control.seconds in (20, 25)
    return control.increment.is_integer() and (fast or (0 < control.seconds <= 150 and control.increment >= 5))


def _may_be_hours(left: float, control: TimeControl | None) -> bool:
    """Whether a first clock of two fields could be h:mm, as the displays of tournament clocks have it."""
    return 60 * left <= (1.5 * control.seconds if control else 3 * 3600)
