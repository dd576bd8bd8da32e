"""`cm6 export --onnx`: the model as a scorer of moves."""

import importlib.util
import logging
import warnings

import torch
from torch import Tensor, nn

from cm6.chess.play.policy import joint_log_probs
from cm6.chess.rows import CONTEXT_SLOTS, TARGETS
from cm6.errors import UserError
from cm6.nn.model import Model
from cm6.nn.trained import trained_model
from cm6.store.weights import Weights


class _MoveScorer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, context: Tensor, moves: Tensor) -> tuple[Tensor, ...]:
        continuations, chances = self.model.judge(context)
        return joint_log_probs(continuations, moves), *([] if chances is None else [chances.exp()])


def onnx_files(weights: Weights) -> dict[str, bytes]:
    if not importlib.util.find_spec("onnxscript"):
        raise UserError("--onnx needs cm6's onnx extra. In cm6's checkout, run: pip install '.[onnx]'")
    if weights.rows.block_size or weights.rows.arrays:
        other = "arrays" if weights.rows.arrays else "token windows"
        raise UserError(f"--onnx exports a scorer of moves, and this model is for {other}. Leave the flag out.")
    return {"model.onnx": _onnx_bytes(trained_model(weights), bool(weights.model_settings.value_weight))}


def _onnx_bytes(model: Model, has_value: bool) -> bytes:
    example = torch.zeros(2, CONTEXT_SLOTS, dtype=torch.int64), torch.zeros(2, 5, TARGETS, dtype=torch.int64)
    positions, moves = torch.export.Dim("positions"), torch.export.Dim("moves")
    # The exporter remarks on libraries and names that have nothing to do with this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _MoveScorer(model).eval(),
            example,
            output_names=["log_probs", "wdl"][: 1 + has_value],
            dynamic_shapes=({0: positions}, {0: positions, 1: moves}),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto.SerializeToString()
