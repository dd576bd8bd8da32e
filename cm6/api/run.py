"""`cm6.Run`: a run or an export, for reading. Only what runs the task needs torch."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cm6.config.loading import load_config
from cm6.config.settings import Config
from cm6.data.items import Collate, Datasets
from cm6.errors import RunFailure, UserError
from cm6.files import read_json
from cm6.report.page import page_path
from cm6.report.showings import exposure_columns
from cm6.store.folder import EXPORT_WEIGHTS, RunFolder, export_record
from cm6.store.identity import Identity, stored_config
from cm6.store.lineage import past_of
from cm6.store.record import open_record
from cm6.types import Report, Rows

if TYPE_CHECKING:
    from cm6.blame.answer import Blame
    from cm6.model.trained import Trained
    from cm6.task import Task


class Run:
    def __init__(
        self,
        path: str | os.PathLike[str],
        data: Any = None,
        task: "type[Task] | str | None" = None,
        *,
        validation: Any = None,
        collate: Collate | None = None,
    ) -> None:
        """`data` is the curriculum if it has moved, or the dataset. `task` is the default for the methods."""
        self.path = Path(path).expanduser().absolute()
        self._folder, self._task = RunFolder(self.path), task
        self._datasets, self._collate = _datasets_of(data, validation, None if data is None else collate), collate
        self._data = None if data is None or self._datasets else Path(data).expanduser().absolute()
        self._exported = (self.path / EXPORT_WEIGHTS).is_file()
        if not self._exported:
            self._folder.read_status()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> Config:
        """The settings of the latest launch. An export knows only `model` and `train`."""
        return stored_config(self._identity) if self._exported else load_config(self._folder.config)

    @property
    def status(self) -> dict[str, Any] | None:
        """status.json. An export has none."""
        return None if self._exported else self._folder.read_status()

    @property
    def results(self) -> dict[str, Any] | None:
        """training_results.json, once the run has ended."""
        return self._folder.read_results() if self._folder.results.exists() else None

    @property
    def steps(self) -> list[int]:
        """Those that have a kept checkpoint."""
        return self._folder.checkpoint_steps()

    @property
    def earlier_training(self) -> list[dict[str, Any]]:
        """The parent of a fine-tune, its parent and so on. `exposures` has none of theirs."""
        return past_of(self.path, self._identity)["earlier_training"]

    @property
    def _identity(self) -> Identity:
        return export_record(self.path)["identity"] if self._exported else read_json(self._folder.identity)

    def exposures(self) -> Rows:
        """Step, lane, state, showing and loss of every committed entry, in the order of the schedule."""
        if self._exported:
            raise UserError(f"{self.path} is an export, which has only weights. Open the run that it came from.")
        record = open_record(self.path, self._data)
        return exposure_columns(record, record.exposed(np.arange(record.cursor)))

    def model(
        self,
        task: "type[Task] | str | None" = None,
        step: int | Literal["best"] | None = None,
        trust_code: bool = False,
    ) -> "Task":
        """The task on the CPU, in eval mode, with the latest weights or those of a kept checkpoint.

        A task that isn't built in must be given, unless `trust_code` lets the run's own config name the code to import.
        """
        return self._trained(task, step, trust_code).built()

    def evaluate(
        self,
        rows: Any = None,
        *,
        task: "type[Task] | str | None" = None,
        step: int | Literal["best"] | None = None,
        trust_code: bool = False,
    ) -> Report:
        """The loss and metrics with their intervals, on a dataset or arrays. By default, on the validation set."""
        from cm6.api.evaluation import evaluate

        trained = replace(self._trained(task, step, trust_code), device=self._device)
        datasets = self._datasets or (Datasets((), (), self._collate) if self._collate else None)
        report = self._call(evaluate, trained, rows, datasets=datasets, workers=self.config.run.workers)
        return report["scores"].get("all", {"states": 0})

    def verify(self, *, task: "type[Task] | str | None" = None, full: bool = False, trust_code: bool = False) -> Report:
        """What `cm6 verify --json` prints. Its `status` is PASS, CONSISTENT, FAIL or UNPROVEN."""
        from cm6.verify.chain import verify

        return self._call(verify, self.path, self._datasets or self._data, None, full, task or self._task, trust_code)

    def effect(
        self,
        branch: os.PathLike[str] | str | None = None,
        *trained_placebos: os.PathLike[str] | str,
        without: Any = None,
        rows: Any = None,
        control: Any = None,
        placebos: int = 4,
        from_step: int = 1,
        task: "type[Task] | str | None" = None,
        trust_code: bool = False,
    ) -> Report:
        """What `cm6 effect --json` prints: how the loss on the rows changes `without` some samples.

        It trains the reruns that it needs, unless it is given a branch that has been trained, with its placebos.
        """
        from cm6.api.blaming import about_rows
        from cm6.effect.comparing import compare_branches
        from cm6.effect.training import effect_without

        if (branch is None) == (without is None):
            raise UserError("Give effect either without=, the samples to exclude, or a branch that you have trained.")
        trained = self._trained(task, None, trust_code)
        question = partial(about_rows, trained=trained, rows=rows, control=control, required=False)
        if branch is None:
            return self._call(effect_without, trained, question, without, placebos, from_step, self._datasets)
        return self._call(
            compare_branches, trained, question, [*map(Path, (branch, *trained_placebos))], self._datasets
        )

    def diagnose(
        self,
        step: int | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        html: str | os.PathLike[str] | None = None,
        task: "type[Task] | str | None" = None,
        trust_code: bool = False,
    ) -> Report:
        """What `cm6 diagnose --json` prints: the `step` of a jump, its `cause`, and the `states` that are to blame."""
        from cm6.diagnose.command import diagnose

        path = page_path(Path(html).expanduser(), "html") if html else None
        trained, new = self._trained(task, None, trust_code), Path(out).expanduser() if out else None
        report, page = self._call(diagnose, trained, step, new, path, self._datasets)
        if path and page:
            self._call(page.write, path)
        return report

    def blame(
        self,
        rows: Any = None,
        *,
        control: Any = None,
        task: "type[Task] | str | None" = None,
        from_step: int = 1,
        check: int = 4,
        top: int | float | str | None = None,
        each: bool = False,
        html: str | os.PathLike[str] | None = None,
        disk: float = 20,
        trust_code: bool = False,
    ) -> "Blame":
        """For each `state`, a `forecast` of how much the loss on the rows would rise had it been withheld.

        The rows are by default the validation set. With a `control`, the loss on that is taken away from theirs.
        It raises RunFailure if reruns confirm neither the most helpful states nor the most harmful.
        """
        from cm6.api.blaming import about_rows
        from cm6.blame.answer import Options, answer
        from cm6.blame.listing import page_of, report_of

        trained = self._trained(task, None, trust_code)
        page = page_path(Path(html).expanduser(), "html") if html else None
        question = partial(about_rows, trained=trained, rows=rows, control=control, each=each)
        given = self._call(answer, trained, question, Options(from_step, check, top, disk, each), self._datasets)
        if page and given.context.world.leader:
            self._call(lambda: page_of(report_of(trained, given), given, with_samples=True).write(page))
        if given.status == "FAIL":
            failure = RunFailure(given.verdict)
            vars(failure).update(check=given.check, from_step=given.holds_from)
            raise failure
        return given.arrays(each)

    @property
    def _device(self) -> str:
        return "cpu" if self.config.run.device == "cpu" else "auto"

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        from cm6.api.callers_process import in_a_callers_process

        with in_a_callers_process(self._device):
            return function(*arguments, **keywords)

    def _trained(self, task: "type[Task] | str | None", step: int | str | None, trust_code: bool) -> "Trained":
        from cm6.model.trained import Trained

        if step not in (None, "best", *self.steps):
            raise UserError(
                f"{self.path} has no checkpoint of step {step}. It has the checkpoints of steps {self.steps}. To keep "
                "more in a new run, set run.keep_every."
            )
        kept = self._folder.checkpoint(step) if isinstance(step, int | np.integer) else self._folder.best
        return Trained(self.path if step is None else kept, task or self._task, trust_code, data=self._data)


def _datasets_of(data: Any, validation: Any, collate: Collate | None) -> Datasets | None:
    if data is None or isinstance(data, str | os.PathLike):  # Then torch isn't needed.
        return Datasets.of(data, validation, collate)
    from cm6.feed.data_loaders import datasets_of

    return datasets_of(data, validation, collate)
