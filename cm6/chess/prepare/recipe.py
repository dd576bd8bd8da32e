"""What `cm6 prepare chess` is asked to make, with its filters and limits. This loads no chess library."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from pathlib import Path
from typing import Any

from cm6.chess.context import SERIALIZED_SLOTS, SOURCES
from cm6.chess.readers.clocks import TimeControl, read_time_control
from cm6.chess.schedule import DEFAULT_SEED, Order
from cm6.data.passes import check_passes
from cm6.errors import UserError, whole
from cm6.hashing import mix
from cm6.mix import MOST_PARTS
from cm6.reading import check_encoding
from cm6.types import Array

LIMITS = {  # All lie far above real use.
    "max_states": 10**11,
    "max_slots": 10**15,
    "max_theory_slots": 10**15,
    "random_endgames": 10**8,
    "validation_states": 10**8,
    "workers": 512,
    "min_rating": 10**5,
    "max_rating": 10**5,
    "skip_plies": 10**5,
    "min_clock": 10**7,
    "games": 10**7,
    "seed": 2**63 - 1,
}

# Lichess's classes, by the seconds that 40 moves may take.
_SPEEDS = {"ultrabullet": 30, "bullet": 180, "blitz": 480, "rapid": 1500, "classical": 21600}
SPEEDS = (*_SPEEDS, "correspondence")
_DATE = re.compile(r"([0-9]{4})(?:[./-](?:([0-9]{1,2})|\?+)(?:[./-](?:([0-9]{1,2})|\?+))?)?")

READERS = ("compiled", "python-chess")
LAYOUTS = ("v1", "v2")


def within_limit(name: str, value: float) -> int:
    return whole(f"--{name.replace('_', '-')}", value, LIMITS[name])


def check_limits(settings: object) -> None:
    """Check the fields of a frozen dataclass that have a limit, and make each an int: 5e5 is a float."""
    for name, value in vars(settings).items():
        if name in LIMITS and value is not None:
            object.__setattr__(settings, name, within_limit(name, value))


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


def _speed(tag: str, control: TimeControl | None) -> str | None:
    """The class of a TimeControl tag, from its first period.

    >>> [_speed(tag, read_time_control(tag)) for tag in ("120+1", "180+0", "600+5", "40/5400+30:1800+30", "-", "?")]
    ['bullet', 'blitz', 'rapid', 'classical', 'correspondence', None]
    """
    if control is None:
        return "correspondence" if tag == "-" else None
    seconds = max(1, 40 / (control.moves or 40)) * control.seconds + 40 * control.increment
    return next((speed for speed, limit in _SPEEDS.items() if seconds < limit), "correspondence")


@dataclass(frozen=True)
class Recipe:
    source0: Sequence[Path]
    source1: Sequence[Path] = ()
    book: Sequence[Path] = ()
    syzygy: Path | None = None
    filters: tuple[Filters, Filters] = (Filters(), Filters())  # for the files of each source
    reader: str = READERS[0]  # It changes only the speed.
    seed: int = DEFAULT_SEED
    theory_layout: str = "windows"
    shuffle: str = "affine"
    max_states: int | None = None
    theory_share: float = 0.1
    random_endgames: int = 20_000
    validation_share: float = 0.02
    validation_states: int = 20_000
    max_slots: int = 2_000_000_000
    max_theory_slots: int = 200_000_000
    encoding: str = "utf-8"  # of the games and the books
    layout: str = LAYOUTS[0]
    test_share: float = 0.0
    shard: tuple[int, int] | None = None  # which, from 1, and of how many
    passes: float = 1

    def __post_init__(self) -> None:
        check_limits(self)
        check_encoding(self.encoding)
        check_passes(self.passes)
        if self.shard and self.passes != 1:
            raise UserError("A shard always holds one epoch. Give --passes to `cm6 join` instead.")
        for name in ("theory_share", "validation_share", "test_share"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 0 and less than 1.")
        if self.validation_share + self.test_share >= 1:
            raise UserError("--validation-share and --test-share leave no game to train on. Lower one of them.")
        if self.reader not in READERS or self.layout not in LAYOUTS:
            raise UserError(f"--reader must be one of {READERS}, and --layout one of {LAYOUTS}.")
        if self.source1 and not self.source0 and self.layout == "v1":
            raise UserError("--source1 on its own needs --layout v2. Add that, or give --source0.")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1] <= MOST_PARTS:
            raise UserError(f"--shard takes I/N, with I from 1 to N and N at most {MOST_PARTS}.")
        Order(self.seed, self.theory_layout, self.shuffle).check()
        if self.state_limit < SOURCES:
            raise UserError("--max-states and --max-slots must leave room for one position from each source.")
        if self.state_limit * SERIALIZED_SLOTS > self.max_slots:
            raise UserError(
                f"--max-states {self.state_limit:,} is over the limit of {self.max_slots // SERIALIZED_SLOTS:,} "
                f"positions ({self.max_slots:,} slots). Lower --max-states, raise --max-slots, or use more shards."
            )

    @property
    def part(self) -> tuple[int, int]:
        """As `shard`. Without one, it is the first of one."""
        return self.shard or (1, 1)

    @property
    def compiled(self) -> bool:
        return self.reader != "python-chess"

    @property
    def deals(self) -> bool:
        """Whether the games of one source are dealt to both, since the layout needs two."""
        return self.layout == "v1" and not self.source1

    @property
    def sources(self) -> Sequence[int]:
        """Those that get states."""
        return range(SOURCES) if self.deals or (self.source0 and self.source1) else [int(bool(self.source1))]

    @property
    def state_limit(self) -> int:
        return self.max_slots // SERIALIZED_SLOTS if self.max_states is None else self.own_share(self.max_states)

    def own_share(self, total: int) -> int:
        """Of a number that is for all the shards together."""
        number, count = self.part
        return total * number // count - total * (number - 1) // count

    def shard_of(self, hashes: Array) -> Array:
        """For each of these games, or other things."""
        return 1 + mix(hashes, 1) % self.part[1]

    def theory_limit(self, pairs: int) -> int:
        """The most theory states that may go with this many ordinary states from each source."""
        share = Fraction(str(self.theory_share))
        beside_the_pairs = len(self.sources) * pairs * share / (1 - share)
        return min(int(beside_the_pairs), int(self.state_limit * share), self.max_theory_slots // SERIALIZED_SLOTS)

    def pair_limit(self, theory: int) -> int:
        """The most ordinary states from each source that may go with this many theory states."""
        return (self.state_limit - theory) // len(self.sources)
