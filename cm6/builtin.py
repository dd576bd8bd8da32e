"""Where the built-in tasks and kinds of rows live. The engine knows them only by these names, and imports on use."""

import importlib
from typing import Any, NamedTuple

TASKS = {
    "board": "cm6.chess.model.board:BoardTask",
    "causal": "cm6.text.causal:CausalTask",
    "hf": "cm6.text.hf:HuggingFace",
}
# The settings of those that take model.width and the like. Every other task takes model.options.
SHAPES = {"board": "cm6.chess.model.shape:BoardShape", "causal": "cm6.config.settings:Shape"}
# Their defaults for train.*, where those differ from the ones of a user's task.
DEFAULTS: dict[str, dict[str, Any]] = {
    **{kind: {"optimizer": "batched_muon", "precision": "auto"} for kind in SHAPES},
    "hf": {"micro_batch": 4, "lr": 5e-5, "beta2": 0.999, "precision": "auto"},
}
HF_HOLDS = "cm6.text.hf_export:holds"
HF_PARAMETER_COUNT = "cm6.text.hf_models:parameter_count"
COMMANDS = "cm6.text.commands:add_commands", "cm6.chess.commands:add_commands"


class Layout(NamedTuple):
    curriculum: str  # its subclass of Curriculum
    checks: str  # the function that gives its audit's
    slots: tuple[int, int, int] | None = None  # if they are fixed: a row's inputs and targets, and a target's classes
    fields: tuple[str, ...] = ()  # of the manifest, that only it has


_DECISIONS = Layout(
    "cm6.chess.decisions:Wide",
    "cm6.chess.audit.structure:checks",
    slots=(122, 3, 69),
    fields=("theory_layout", "theory_states", "ordinary_positions_per_source"),
)
LAYOUTS = {
    "arrays": Layout("cm6.data.arrays:Arrays", "cm6.audit.checking:array_checks"),
    "dataset": Layout("cm6.data.items:Items", "cm6.audit.checking:dataset_checks", fields=("item_names",)),
    "tokens": Layout("cm6.text.windows:Windows", "cm6.text.audit:checks"),
    "text": Layout("cm6.text.windows:Corpus", "cm6.text.audit:corpus_checks"),
    "sequences": Layout("cm6.text.sequences:Sequences", "cm6.text.audit:sequence_checks"),
    "rows": _DECISIONS,
    "cm6-chess-v1": _DECISIONS,
    "cm6-chess-v2": _DECISIONS._replace(curriculum="cm6.chess.decisions:Packed"),
}
ALIKE = {"cm6-chess-v1", "cm6-chess-v2"}, {"text", "sequences"}  # A model of either can train on from the other.


def load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)
