"""The import paths of cm6 0.1, for programs that were written against it. Nothing in cm6 uses them.

An old module is a stand-in that looks each name up in the modules that have taken its place.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = {
    "curriculum": "data",
    "evaluate": "chess.evaluate",
    "feed": "data",
    "model": "chess.model",
    "play": "chess.play",
    "prepare": "chess.prepare",
    "readers": "chess.readers",
    "run": "store",
    "step": "train",
}
# Those that didn't just go with their package.
_MODULES = {
    "audit.chess_rows": "chess.audit.legality",
    "audit.order": "chess.audit.order audit.mixing",
    "audit.structure": "chess.audit.structure audit.files",
    "audit.windows": "text.audit",
    "context": "chess.context",
    "curriculum.composite": "chess.prepare.composite",
    "curriculum.folder": "data.folder data.gate",
    "curriculum.places": "data.curriculum",
    "curriculum.schedule": "chess.schedule data.schedule",
    "curriculum.windows": "text.windows",
    "feed.prefetch": "train.prefetch",
    "model.causal": "text.causal",
    "model.interface": "nn.model",
    "model.loops": "nn.loops",
    "model.scorer": "moved.scorer",
    "model.trunk": "nn.trunk",
    "play.drawing": "nn.drawing",
    "play.export": "moved.export",
    "play.sample": "text.sample",
    "prepare.arrays": "chess.prepare.arrays data.sources",
    "prepare.chess": "chess.prepare.build",
    "prepare.finishing": "audit.finishing",
    "prepare.tokens": "text.prepare",
    "readers.encoder": "chess.readers.encoder chess.readers.decoder",
    "readers.lockstep": "chess.readers.replayer",
    "report.evaluation": "chess.evaluate.report",
    "report.overlap": "chess.overlap",
    "report.parting": "store.parting",
    "report.preparation": "chess.prepare.report report.curricula",
    "report.replay": "train.replay",
    "rows": "chess.rows",
}


def _successors(name: str) -> list[str]:
    old = name.removeprefix("cm6.") if name.startswith("cm6.") else ""
    package, _, module = old.partition(".")
    if old in _MODULES:
        return [f"cm6.{new}" for new in _MODULES[old].split()]
    return [f"cm6.{_PACKAGES[package]}.{module}".rstrip(".")] if package in _PACKAGES else []


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = name.removeprefix("cm6.") in _PACKAGES
        return ModuleSpec(name, self, is_package=package) if _successors(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if hasattr(module, "__path__"):
            return
        successors = [importlib.import_module(name) for name in _successors(module.__name__)]

        def look_up(name: str) -> Any:
            return getattr(next((new for new in successors if hasattr(new, name)), successors[0]), name)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_Finder())
