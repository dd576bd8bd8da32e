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

READERS = ("arrays", "python-chess")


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

    def __post_init__(self) -> None:
        check_limits(self)
        check_encoding(self.encoding)
        for name in ("theory_share", "validation_share"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 0 and less than 1.")
        if self.reader not in READERS:
            raise UserError(f"--reader must be one of {READERS}.")
        Order(self.seed, self.theory_layout, self.shuffle).check()
        if self.state_limit < SOURCES:
            raise UserError("--max-states and --max-slots must leave room for one state from each source.")
        if self.state_limit * SERIALIZED_SLOTS > self.max_slots:
            raise UserError(
                f"--max-states {self.state_limit:,} is past the ceiling of {self.max_slots // SERIALIZED_SLOTS:,} "
                f"states ({self.max_slots:,} slots). Lower it, or raise --max-slots."
            )

    @property
    def state_limit(self) -> int:
        return self.max_slots // SERIALIZED_SLOTS if self.max_states is None else self.max_states

    def theory_limit(self, pairs: int) -> int:
        """The most theory states that may go with this many ordinary states from each source."""
        share = Fraction(str(self.theory_share))
        beside_the_pairs = SOURCES * pairs * share / (1 - share)
        return min(int(beside_the_pairs), int(self.state_limit * share), self.max_theory_slots // SERIALIZED_SLOTS)

    def pair_limit(self, theory: int) -> int:
        """The most ordinary states from each source that may go with this many theory states."""
        return (self.state_limit - theory) // SOURCES
