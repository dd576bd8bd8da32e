"""Where the built-in tasks and kinds of rows live. The engine knows them only by these names, and imports on use."""

import importlib
from typing import Any

TASKS = {
    "board": "cm6.chess.model.board:BoardTask",
    "causal": "cm6.text.causal:CausalTask",
    "hf": "cm6.text.hf:HuggingFace",
}
SHAPED = "board", "causal"  # These take model.width and the like, and every other task takes model.options.
# Their defaults for train.*, where those differ from the ones of a user's task.
DEFAULTS: dict[str, dict[str, Any]] = {
    **{kind: {"optimizer": "batched_muon", "precision": "auto"} for kind in SHAPED},
    "hf": {"micro_batch": 4, "lr": 5e-5, "beta2": 0.999, "precision": "auto"},
}
HF_CONVERSION = "cm6.text.hf_export:converted"

# By the manifest's layout: its subclass of Curriculum, and the function that gives its audit's checks.
LAYOUTS = {
    "arrays": ("cm6.data.arrays:Arrays", "cm6.audit.arrays:checks"),
    "tokens": ("cm6.text.windows:Windows", "cm6.text.audit:checks"),
    "text": ("cm6.text.corpus:Corpus", "cm6.text.audit:corpus_checks"),
    "rows": ("cm6.chess.decisions:Wide", "cm6.chess.audit.checks:checks"),
    "cm6-chess-v1": ("cm6.chess.decisions:Wide", "cm6.chess.audit.checks:checks"),
    "cm6-chess-v2": ("cm6.chess.packed:Packed", "cm6.chess.audit.checks:checks"),
}
ALIKE = {"cm6-chess-v1", "cm6-chess-v2"}  # A model of either can train on from the other.


def load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)
