"""What `cm6 prepare chess` is asked to make, and the arithmetic of its limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from cm6.chess.prepare.filters import Filters
from cm6.chess.prepare.limits import check_limits
from cm6.chess.readers.encodings import DEFAULT_ENCODING, check_encoding
from cm6.chess.rows import SERIALIZED_SLOTS, SOURCES
from cm6.chess.schedule import DEFAULT_SEED, Order
from cm6.errors import UserError
from cm6.hashing import mix
from cm6.mix.recipe import MOST_PARTS
from cm6.types import Array

READERS = ("compiled", "python-chess", "arrays")  # The last is an older name of the first.
LAYOUTS = ("v1", "v2")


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
    encoding: str = DEFAULT_ENCODING  # of the games and the books
    layout: str = LAYOUTS[0]
    test_share: float = 0.0
    shard: tuple[int, int] | None = None  # which, from 1, and of how many

    def __post_init__(self) -> None:
        check_limits(self)
        check_encoding(self.encoding)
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
            raise UserError("--max-states and --max-slots must leave room for one state from each source.")
        if self.state_limit * SERIALIZED_SLOTS > self.max_slots:
            raise UserError(
                f"--max-states {self.state_limit:,} is past the ceiling of {self.max_slots // SERIALIZED_SLOTS:,} "
                f"states ({self.max_slots:,} slots). Lower it, raise --max-slots, or use more shards."
            )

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
        number, count = self.shard or (1, 1)
        return total * number // count - total * (number - 1) // count

    def owns(self, hashes: Array) -> Array:
        """Which of these games, or other things, are this shard's."""
        number, count = self.shard or (1, 1)
        return mix(hashes, 1) % count == number - 1

    def theory_limit(self, pairs: int) -> int:
        """The most theory states that may go with this many ordinary states from each source."""
        share = Fraction(str(self.theory_share))
        beside_the_pairs = len(self.sources) * pairs * share / (1 - share)
        return min(int(beside_the_pairs), int(self.state_limit * share), self.max_theory_slots // SERIALIZED_SLOTS)

    def pair_limit(self, theory: int) -> int:
        """The most ordinary states from each source that may go with this many theory states."""
        return (self.state_limit - theory) // len(self.sources)
