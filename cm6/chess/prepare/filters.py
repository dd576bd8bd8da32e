"""Which games and moves of a source the user wants. This loads no chess library, since the command line needs it."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from cm6.chess.prepare.limits import check_limits
from cm6.chess.readers.clocks import TimeControl, read_time_control
from cm6.errors import UserError

# Lichess's classes, by the seconds that 40 moves may take.
_SPEEDS = {"ultrabullet": 30, "bullet": 180, "blitz": 480, "rapid": 1500, "classical": 21600}
SPEEDS = (*_SPEEDS, "correspondence")
_DATE = re.compile(r"([0-9]{4})(?:[./-](?:([0-9]{1,2})|\?+)(?:[./-](?:([0-9]{1,2})|\?+))?)?")


@dataclass(frozen=True)
class Filters:
    min_rating: int | None = None
    max_rating: int | None = None
    time_control: Sequence[str] = ()
    no_bots: bool = False
    player: Sequence[str] = ()
    skip_plies: int = 0
    min_clock: int = 0
    since: str | None = None  # a day, as 2024-06-30
    before: str | None = None

    def __post_init__(self) -> None:
        check_limits(self)
        if self.max_rating is not None and (self.min_rating or 0) > self.max_rating:
            raise UserError("--min-rating is above --max-rating, so no game could pass. Swap them.")
        for name in ("since", "before"):
            if (day := getattr(self, name)) is not None:
                try:
                    object.__setattr__(self, name, date.fromisoformat(re.sub("[./]", "-", str(day))).isoformat())
                except ValueError:
                    raise UserError(f"--{name} takes a day such as 2024-06-30, not {day!r:.40}.") from None
        if self.since and self.before and self.since >= self.before:
            raise UserError("--since is not earlier than --before, so no game could pass. Swap them.")
        for wanted in self.time_control:
            if wanted.lower() not in SPEEDS and not read_time_control(wanted):
                raise UserError(f"--time-control takes {', '.join(SPEEDS)} or seconds such as 180+2, not {wanted!r}.")

    def in_use(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value != getattr(Filters, name) and value != []}
        return {name: value if isinstance(value, int | str) else list(value) for name, value in given.items()}

    def refusal(
        self, tags: Mapping[str, str], ratings: tuple[int, int], control: TimeControl | None
    ) -> tuple[str, str] | None:
        """The reason to skip a game, and its detail. An unknown rating is negative.

        `control` is the time control as the tag and the game's clocks give it together.
        """
        if self.player and not any(self.wanted_sides(tags)):
            return "player", f"the players are {tags.get('white', '?')[:40]!r} and {tags.get('black', '?')[:40]!r}"
        if self.no_bots and (
            "BOT" in (tags.get("whitetitle"), tags.get("blacktitle"))
            or "program" in (tags.get("whitetype"), tags.get("blacktype"))
        ):
            return "bot", "a player is marked as a program"
        if (self.min_rating, self.max_rating) != (None, None) and (
            min(ratings) < (self.min_rating or 0) or (self.max_rating is not None and max(ratings) > self.max_rating)
        ):
            return "rating", "the ratings are " + " and ".join(str(elo) if elo >= 0 else "unknown" for elo in ratings)
        if self.since or self.before:
            day = tags["utcdate"] if tags.get("utcdate", "")[:1].isdigit() else tags.get("date", "?")
            if not self._wants_day(day):
                return "date", f"the date is {day[:40]!r}"
        given = tags.get("timecontrol", "?").strip()
        if self.time_control and not self._wants_time_control(given, control):
            return "time_control", f"the time control is {given[:40]!r}, which is {_speed(given, control) or 'unknown'}"
        return None

    def wanted_sides(self, tags: Mapping[str, str]) -> tuple[bool, bool]:
        """Whether White's moves are wanted, and Black's."""
        if not self.player:
            return True, True
        names = set(map(_comparable, self.player))
        return _comparable(tags.get("white", "")) in names, _comparable(tags.get("black", "")) in names

    def _wants_day(self, given: str) -> bool:
        """A date such as 2019.??.?? passes if every day that it may be does."""
        if not (parts := _DATE.fullmatch(given.strip())):
            return False
        year, month, day = parts.groups()
        first, last = f"{year}-{month or 1:0>2}-{day or 1:0>2}", f"{year}-{month or 12:0>2}-{day or 31:0>2}"
        return (self.since or first) <= first and (not self.before or last < self.before)

    def _wants_time_control(self, given: str, control: TimeControl | None) -> bool:
        """A tag in minutes goes both by what it says and by what it means."""
        names = {read_time_control(given), control, _speed(given, control)} - {None}
        return any((read_time_control(wanted) or wanted.lower()) in names for wanted in self.time_control)


def _comparable(name: str) -> str:
    """Without case, and with one form for each accent and space."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def speed_of(time_control: str) -> str | None:
    """The class of a TimeControl tag, from its first period.

    >>> [speed_of(tag) for tag in ("60", "120+1", "180+0", "600+5", "40/5400+30:1800+30", "1/86400", "-", "?")]
    ['bullet', 'bullet', 'blitz', 'rapid', 'classical', 'correspondence', 'correspondence', None]
    """
    return _speed(time_control, read_time_control(time_control))


def _speed(tag: str, control: TimeControl | None) -> str | None:
    if control is None:
        return "correspondence" if tag == "-" else None
    seconds = max(1, 40 / (control.moves or 40)) * control.seconds + 40 * control.increment
    return next((speed for speed, limit in _SPEEDS.items() if seconds < limit), "correspondence")
