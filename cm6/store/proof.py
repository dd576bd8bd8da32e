"""What a checkpoint holds so that exactness can be measured. docs/proof.md says what each part shows."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from cm6.data.content import Chains


@dataclass
class Proof:
    content: Chains  # of the bytes fed, by lane
    losses: Chains
    circumstances: dict[str, str] | None = None  # These only explain a difference, and never make one.
    not_measured: tuple[str, ...] = ()  # by the cm6 that began the run
    seams: tuple[tuple[int, bool], ...] = ()  # each checkpoint that a launch took over from, and whether it had a note
    gained: dict[str, str] = field(default_factory=dict)  # fingerprints of what the task has come to hold
    constants: dict[str, str] = field(default_factory=dict)  # and of those that it was built with

    @classmethod
    def begun(cls, step: int, lanes: int) -> Self:
        return cls(Chains.begun(step, lanes), Chains.begun(step, 1))

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        stored = checkpoint["proof"]
        return cls(**stored | {name: Chains(**stored[name]) for name in ("content", "losses")})

    def unmeasured_seams(self) -> list[str]:
        return [f"the seam after step {step}" for step, noted in self.seams if not noted]

    def stored(self) -> dict[str, Any]:
        return asdict(self)
