"""What a trained model thinks of whole moves, in fp32, and the same as ONNX for `cm6 export --onnx`."""

import importlib.util
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cm6.chess import context
from cm6.chess.context import CONTEXT_SLOTS, TARGETS
from cm6.errors import UserError
from cm6.nn.model import Continuations, Model
from cm6.store.weights import beside, write_export
from cm6.train.tasks import Trained
from cm6.types import Array, Report


def joint_log_probs(continuations: Continuations, moves_BMY: Tensor) -> Tensor:
    """log p(from) + log p(to | from) + log p(promotion | both), for each of M moves in each context."""
    return continuations(moves_BMY[..., :2]).log_softmax(3).gather(3, moves_BMY[..., None])[..., 0].sum(2)


def mover(trained: Trained) -> Model:
    if not trained.weights.config.model.built_in or not isinstance(task := trained.built(), Model):
        raise UserError(f"This is for the built-in models of chess, and {trained.model} is another task's.")
    return task.requires_grad_(False)


def has_value(trained: Trained) -> bool:
    return bool(getattr(trained.weights.config.model, "value_weight", 0))


class Policy:
    def __init__(self, trained: Trained) -> None:
        if (layout := trained.weights.rows.layout) not in context.LAYOUTS:
            raise UserError(f"This model is for {layout}. Only one from `cm6 prepare chess` reads positions.")
        self._model, self._device, self.has_value = mover(trained), trained.place, has_value(trained)

    def read(self, x: Array) -> "Reading":
        context_BT = torch.from_numpy(x[:, :CONTEXT_SLOTS].astype(np.int64)).to(self._device)
        continuations, chances_B3 = self._model.judge(context_BT)
        return Reading(continuations, len(x), self._device, None if chances_B3 is None else chances_B3.cpu().numpy())


@dataclass(frozen=True)
class Reading:
    """A batch of contexts that the model has read."""

    continuations: Continuations
    size: int
    device: torch.device
    log_wdl: Array | None = None  # the mover's chances of a win, a draw and a loss, if the model has a value head

    def log_probs(self, moves: Array) -> Array:
        moves_BMY = torch.from_numpy(moves.astype(np.int64)).to(self.device)
        return joint_log_probs(self.continuations, moves_BMY).cpu().numpy()

    def unmasked_choices(self) -> Array:
        """The likeliest of all 4,096 pairs of squares, legal or not, with its likeliest promotion."""
        every_origin_BM2 = torch.arange(64, device=self.device)[:, None].expand(self.size, 64, 2)
        log_probs_BMYC = self.continuations(every_origin_BM2).log_softmax(3)[..., :64]
        pair_B = (log_probs_BMYC[:, 0, 0, :, None] + log_probs_BMYC[:, :, 1]).flatten(1).argmax(1)
        squares_B2 = torch.stack([pair_B // 64, pair_B % 64], 1)
        promotion_B = 64 + self.continuations(squares_B2[:, None])[:, 0, 2, 64:].argmax(1)
        return torch.column_stack([squares_B2, promotion_B]).cpu().numpy()


class _MoveScorer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, context: Tensor, moves: Tensor) -> tuple[Tensor, ...]:
        continuations, chances = self.model.judge(context)
        return joint_log_probs(continuations, moves), *([] if chances is None else [chances.exp()])


def export_with_onnx(trained: Trained, out: Path | None) -> Report:
    if not importlib.util.find_spec("onnxscript"):
        raise UserError("--onnx needs cm6's onnx extra. In cm6's checkout, run: pip install '.[onnx]'")
    if (rows := trained.weights.rows).block_size or rows.arrays:
        other = "arrays" if rows.arrays else "token windows"
        raise UserError(f"--onnx exports a scorer of moves, and this model is for {other}. Leave the flag out.")
    files = {"model.onnx": _onnx_bytes(mover(trained), has_value(trained))}
    return write_export(trained.weights, out or beside(trained.model, "export"), files)


def _onnx_bytes(model: Model, with_value: bool) -> bytes:
    example = torch.zeros(2, CONTEXT_SLOTS, dtype=torch.int64), torch.zeros(2, 5, TARGETS, dtype=torch.int64)
    positions, moves = torch.export.Dim("positions"), torch.export.Dim("moves")
    # The exporter remarks on libraries and names that have nothing to do with this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _MoveScorer(model).eval(),
            example,
            output_names=["log_probs", "wdl"][: 1 + with_value],
            dynamic_shapes=({0: positions}, {0: positions, 1: moves}),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto.SerializeToString()
