"""What the links of one verification share."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from cm6.config.loading import load_config
from cm6.config.settings import Config
from cm6.data.curriculum import Curriculum
from cm6.data.folder import open_curriculum
from cm6.data.plan import Plan
from cm6.data.withheld import withholding
from cm6.files import read_json
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, describe, differences, with_defaults
from cm6.store.record import withheld_by

Level = Literal["recomputed", "hashed", "not checked"]
Finding = tuple[Level, str]


class Broken(Exception):
    """A link doesn't hold."""


class CannotCheck(Exception):
    """The command lacks something, which says nothing against the run."""


@dataclass
class Evidence:
    folder: RunFolder
    data: Path | None
    export: Path | None
    full: bool
    steps: list[int] = field(default_factory=list)  # whose checkpoints are kept. A live run may drop one at any time
    newest: Checkpoint | None = None  # once the checkpoints have passed
    terminal: Checkpoint | None = None  # kept, or else recomputed
    recomputed_steps: int = 0

    @cached_property
    def identity(self) -> Identity:
        return read_json(self.folder.identity)

    @cached_property
    def config(self) -> Config:
        return load_config(self.folder.config)

    @cached_property
    def curriculum(self) -> Curriculum:
        assert self.data is not None
        return withholding(open_curriculum(self.data), withheld_by(self.folder, self.identity))

    @cached_property
    def plan(self) -> Plan:
        return Plan(len(self.curriculum.schedule), self.config.train)

    @cached_property
    def results(self) -> dict[str, Any] | None:
        return self.folder.read_results() if self.folder.results.exists() else None

    def checkpoint(self, step: int) -> Checkpoint | None:
        if self.newest and self.newest["step"] == step:
            return self.newest
        path = self.folder.checkpoint(step)
        try:
            checkpoint = read_checkpoint(path)
        except FileNotFoundError:
            return None
        self.require_identity(checkpoint["identity"], path.name)
        if checkpoint["step"] != step:
            raise Broken(f"{path.name} holds step {checkpoint['step']:,}")
        return checkpoint

    def require_identity(self, identity: Identity, file: str) -> None:
        if changes := differences(with_defaults(identity), with_defaults(self.identity)):
            raise Broken(f"{file} is another run's: {describe(changes, 'there', f'in {self.folder.identity.name}')}")
