"""What TensorBoard shows of a run. docs/monitoring.md lists the tags."""

import textwrap
from pathlib import Path

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from cm6.chess.rows import KINDS, ORDINARY, PHASES, SHOWINGS, SOURCES
from cm6.data.folder import Curriculum
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures
from cm6.torch_private import add_summary
from cm6.train.validation import Scores

Scalars = dict[str, float]

# The Custom Scalars page: sections, their charts, and a pattern for the tags of each chart's lines.
_LAYOUT = {
    "Learning": {
        "Loss": "(train|validation)/loss$",
        "Accuracy": "(train|validation)/accuracy$",
        "Theory probe: accuracy": "probe/accuracy",
        "Theory windows: share of entries": "schedule/theory_share",
        "States by times seen": "seen/",
        "Exposures and unique states": "exposure/(decision_exposures|unique_states_seen)",
    },
    "Slices": {
        f"{measure.capitalize()} by {label}": f"{measure}/{label}_"
        for measure in ("loss", "accuracy")
        for label in ("source", "phase", "kind", "showing")
    },
    "Exposure in the 18 cells (source/phase/kind)": {
        name.replace("_", " ").capitalize(): f"cell_{name}/"
        for name in ("unique_states", "decision_exposures", "prediction_targets")
    },
    "Optimizer": {"Learning rate": "train/.*learning_rate", "Gradient norm": "train/gradient_norm"},
    "Speed": {
        "Rows a second": "speed/rows_per_second",
        "Share of time waiting for data": "speed/data_wait",
        "Checkpoint seconds": "speed/checkpoint",
        "MFU": "speed/mfu",
    },
}


class Dashboard:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Earlier launches' events from `first_step` on describe steps that will be done again, so they are purged."""
        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)
        self._first_step = first_step
        self._writer.add_custom_scalars(
            {
                section: {title: ["Multiline", [f"^{pattern}"]] for title, pattern in charts.items()}
                for section, charts in _LAYOUT.items()
            }
        )

    def add_text(self, tag: str, text: str) -> None:
        """As a code block, so that nothing in a user's path is read as Markdown."""
        self._writer.add_text(tag, textwrap.indent(text, "    "), self._first_step)

    def add(self, step: int, scalars: Scalars) -> None:
        """One event for them all costs a fraction of one for each."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        add_summary(self._writer, Summary(value=values), step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def ledger_scalars(ledger: Ledger) -> Scalars:
    scalars: Scalars = {f"exposure/{name}": value for name, value in ledger.totals().items()}
    scalars |= {f"seen/{times}_times": states for times, states in enumerate(ledger.states_by_times_seen.tolist())}
    for cell, counts in ledger.breakdown().items():
        scalars |= {f"cell_{name}/{cell}": value for name, value in counts.items()}
    return scalars


def slice_scalars(exposures: Exposures, curriculum: Curriculum) -> Scalars:
    """A slice with no exposure since the last report has no point. Showings are those of theory."""
    source, phase, kind = (labels[exposures.ids] for labels in (curriculum.source, curriculum.phase, curriculum.kind))
    showing = curriculum.schedule["ordinal"][exposures.start : exposures.start + len(kind)]
    slices = {f"source_{value}": source == value for value in range(SOURCES)}
    slices |= {f"phase_{name}": phase == value for value, name in enumerate(PHASES)}
    slices |= {f"kind_{name}": kind == value for value, name in enumerate(KINDS)}
    slices |= {f"showing_{value}": (showing == value) & (kind != ORDINARY) for value in range(SHOWINGS)}
    scalars = {"schedule/theory_share": float((kind != ORDINARY).mean())}
    for name, rows in slices.items():
        if rows.any():
            scalars[f"loss/{name}"] = float(exposures.loss[rows].mean())
            scalars[f"accuracy/{name}"] = float(exposures.correct[rows].mean())
    return scalars


def score_scalars(group: str, scores: Scores) -> Scalars:
    return {
        f"{group}/{name}" + ("" if part == "all" else f"_{part}"): score[name]
        for part, score in scores.items()
        for name in ("loss", "accuracy")
    }
