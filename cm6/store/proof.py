"""What a checkpoint holds so that exactness can be measured. docs/proof.md says what each part shows."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from cm6.data.content import Chains

# One is too few: an output layer that starts at zero hides the rest of the model from the first.
FIRST_STEPS = 3


@dataclass
class Proof:
    content: Chains  # of the bytes fed, by lane
    losses: Chains
    first_steps: str | None = None  # the hash of the weights and the optimizers after FIRST_STEPS, or after all so far
    circumstances: dict[str, str] | None = None  # These only explain a difference, and never make one.
    not_measured: tuple[str, ...] = ()

    @classmethod
    def begun(cls, step: int, lanes: int) -> Self:
        return cls(Chains.begun(step, lanes), Chains.begun(step, 1))

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        stored = checkpoint["proof"]
        return cls(**stored | {name: Chains(**stored[name]) for name in ("content", "losses")})

    def lacks(self, *measurements: str) -> None:
        self.not_measured = tuple(sorted({*self.not_measured, *measurements}))

    def stored(self) -> dict[str, Any]:
        return asdict(self)
