"""`cm6.play.export`, from before an export could be of any task."""

from pathlib import Path
from typing import Any

from cm6.chess.play.onnx import onnx_files
from cm6.store.export import write_export
from cm6.store.weights import load_weights


def export(path: Path, out: Path, onnx: bool) -> dict[str, Any]:
    weights = load_weights(path)
    return write_export(weights, out, onnx_files(weights) if onnx else {})
