"""What TensorBoard shows of a run. docs/monitoring.md lists the tags."""

import textwrap
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary

from cm6.data.curriculum import Charts, Curriculum
from cm6.data.plan import WITHHELD
from cm6.store.events import EventFile
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures
from cm6.types import Array

Scalars = dict[str, float]
Scores = dict[str, dict[str, float]]  # states, the loss and the metrics, for each part of a set that has any states

_FEW_TIMES = 3  # Up to this many showings, each count of them has a line even where no state has it.


def layout(curriculum: Curriculum, measures: tuple[str, ...], mfu: bool) -> Charts:
    """The Custom Scalars page, with only the charts that this run will fill."""
    own = curriculum.charts(measures)
    learning = {measure.capitalize(): f"(train|validation)/{measure}$" for measure in measures}
    learning |= own.pop("Learning", {})
    learning["States by times seen"] = "seen/"
    learning["Exposures and unique states"] = "exposure/(decision_exposures|unique_states_seen)"
    speed = {
        "Rows a second": "speed/rows_per_second",
        "Share of time waiting for data": "speed/data_wait",
        "Checkpoint seconds": "speed/checkpoint",
    }
    return {
        "Learning": learning,
        **own,
        "Optimizer": {"Learning rate": "train/.*learning_rate", "Gradient norm": "train/gradient_norm"},
        "Speed": speed | ({"MFU": "speed/mfu"} if mfu else {}),
    }


class Dashboard:
    def __init__(self, folder: Path, first_step: int, sections: Charts, texts: dict[str, str]) -> None:
        """Earlier launches' events from `first_step` on describe steps that will be done again, so they go."""
        page = {
            section: {title: ["Multiline", [f"^{pattern}"]] for title, pattern in charts.items()}
            for section, charts in sections.items()
        }
        # As code blocks, so that nothing in a user's path is read as Markdown.
        blocks = (summary.text(tag, textwrap.indent(text, "    ")) for tag, text in texts.items())
        opening = [Event(step=first_step, summary=one) for one in (summary.custom_scalars(page), *blocks)]
        self._file = EventFile(folder, first_step, opening)

    def add(self, step: int, scalars: Scalars) -> None:
        """One event for them all costs a fraction of one for each."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._file.add(Event(step=step, summary=Summary(value=values)))


def ledger_scalars(ledger: Ledger, by_cell: bool) -> Scalars:
    scalars: Scalars = {f"exposure/{name}": value for name, value in ledger.totals().items()}
    by_times = enumerate(ledger.states_by_times_seen.tolist())
    scalars |= {f"seen/{times}_times": states for times, states in by_times if states or times <= _FEW_TIMES}
    for cell, counts in ledger.breakdown().items() if by_cell else ():
        scalars |= {f"cell_{name}/{cell}": value for name, value in counts.items()}
    return scalars


def slice_scalars(exposures: Exposures, curriculum: Curriculum, theory: Array | None) -> Scalars:
    """A slice with no exposure since the last report has no point."""
    if not (fed := exposures.ids != WITHHELD).any():
        return {}
    ids, found = exposures.ids[fed], exposures.rows[fed]
    showings = curriculum.schedule["ordinal"][exposures.start : exposures.start + len(fed)][fed]
    scalars = {} if theory is None else {"schedule/theory_share": float(theory[ids].mean())}
    for name, rows in curriculum.slices(ids, showings).items():
        if found.counted[rows].any():
            scalars |= {f"{measure}/{name}": mean for measure, mean in found[rows].means().items()}
    return scalars


def score_scalars(group: str, scores: Scores) -> Scalars:
    return {
        f"{group}/{name}" + ("" if part == "all" else f"_{part}"): value
        for part, score in scores.items()
        for name, value in score.items()
        if name != "states"
    }
