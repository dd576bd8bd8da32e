"""A command's folder in a run, such as RUN/blame: its finished answers, and the unfinished work of one question."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cm6.distributed.world import World
from cm6.errors import UserError
from cm6.files import lock, remove_partial_files


@dataclass(frozen=True)
class WorkFolder:
    path: Path
    world: World

    @property
    def answers(self) -> Path:
        return self.path / "answers"

    def unfinished(self, key: str) -> Path:
        return self.path / f"unfinished-{key}"

    @contextmanager
    def at_work(self, key: str, say: Callable[[str], None], answer_bytes: float) -> Iterator[None]:
        """Round the long work on the question of that key. It clears away what another has left unfinished."""
        with self._locked(say):
            self.only("unfinished", key)
            self._trim_answers(answer_bytes)
            yield
            self.world.from_leader(lambda: shutil.rmtree(self.unfinished(key)))

    @contextmanager
    def _locked(self, say: Callable[[str], None]) -> Iterator[None]:
        """One command works here at a time, and another waits for its turn."""
        self.world.from_leader(self._make)
        with ExitStack() as held:
            file = held.enter_context((self.path / "lock").open("ab")) if self.world.leader else None
            if not self.world.from_leader(lambda: file and lock(file)):
                say(f"note: waiting for another command that is at work in {self.path}.")
                while not self.world.from_leader(lambda: file and lock(file)):
                    time.sleep(0.5)
            yield

    def _make(self) -> None:
        if not os.access(self.path if self.path.exists() else self.path.parent, os.W_OK):
            raise UserError(f"cm6 keeps its work in {self.path}, which you can't write. Ask about a copy of the run.")
        self.answers.mkdir(parents=True, exist_ok=True)

    def only(self, kind: str, key: str) -> Path:
        """The folder of that kind for this key. Those for other keys are deleted, and so are half-written files."""
        folder = self.path / f"{kind}-{key}"

        def clear() -> None:
            for other in set(self.path.glob(f"{kind}-{'[0-9a-f]' * len(key)}")) - {folder}:
                shutil.rmtree(other)
            folder.mkdir(exist_ok=True)
            remove_partial_files(folder)

        self.world.from_leader(clear)
        return folder

    def _trim_answers(self, most_bytes: float) -> None:
        """The oldest go first."""

        def trim() -> None:
            remove_partial_files(self.answers)
            total = 0
            for file in sorted(self.answers.iterdir(), key=lambda file: -file.stat().st_mtime):
                if (total := total + file.stat().st_size) > most_bytes:
                    file.unlink()

        self.world.from_leader(trim)

    def require_room(self, needed: float) -> None:
        """For so many bytes in all, of which some may be here already."""

        def check() -> None:
            here = sum(file.stat().st_size for file in self.path.glob("*-*/*"))
            if needed > (room := shutil.disk_usage(self.path).free + here):
                raise UserError(
                    f"blame would use {needed / 1e9:.2g} GB in {self.path}, where {room / 1e9:.2g} GB are free. Make "
                    "room, or lower --disk."
                )

        self.world.from_leader(check)
