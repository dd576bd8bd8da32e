"""`cm6 export`: the weights as safetensors with their config, and the model as ONNX."""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cm6.chess.play.policy import joint_log_probs, row_format, trained_model
from cm6.chess.rows import CONTEXT_SLOTS, TARGETS
from cm6.errors import UserError
from cm6.files import atomic_folder, json_text, sha256_file
from cm6.nn.interface import Model
from cm6.store.weights import EXPORT_CONFIG, EXPORT_FORMAT, EXPORT_WEIGHTS, load_weights


class _MoveScorer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, context: Tensor, moves: Tensor) -> Tensor:
        return joint_log_probs(self.model.read(context), moves)


def export(path: Path, out: Path, onnx: bool) -> dict[str, Any]:
    if onnx and not importlib.util.find_spec("onnxscript"):
        raise UserError("--onnx needs cm6's onnx extra. In cm6's checkout, run: pip install '.[onnx]'")
    weights = load_weights(path)
    if onnx and row_format(weights).block_size:
        raise UserError("--onnx exports a scorer of moves, and this model is for token windows. Leave the flag out.")
    with atomic_folder(out) as folder:
        (folder / EXPORT_WEIGHTS).write_bytes(safetensors.torch.save(weights.tensors))
        config = {
            "format": EXPORT_FORMAT,
            "identity": weights.identity,
            "step": weights.step,
            "final_state_sha256": weights.sha256,
            "safetensors_sha256": sha256_file(folder / EXPORT_WEIGHTS),
        }
        (folder / EXPORT_CONFIG).write_text(json_text(config))
        if onnx:
            (folder / "model.onnx").write_bytes(_onnx_bytes(trained_model(weights)))
    return {"step": weights.step, "files": sorted(file.name for file in out.iterdir())}


def _onnx_bytes(model: Model) -> bytes:
    example = torch.zeros(2, CONTEXT_SLOTS, dtype=torch.int64), torch.zeros(2, 5, TARGETS, dtype=torch.int64)
    positions, moves = torch.export.Dim("positions"), torch.export.Dim("moves")
    # The exporter remarks on libraries and names that have nothing to do with this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _MoveScorer(model).eval(),
            example,
            output_names=["log_probs"],
            dynamic_shapes=({0: positions}, {0: positions, 1: moves}),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto.SerializeToString()
