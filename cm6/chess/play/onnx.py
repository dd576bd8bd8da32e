"""`cm6 export --onnx`: a scorer of moves that runs without torch."""

import importlib.util
import logging
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cm6.api.exporting import compare_if_it_fits, require_alike
from cm6.chess.context import CONTEXT_SLOTS
from cm6.chess.play.player import Situation
from cm6.chess.play.policy import Mover
from cm6.chess.readers.lines import target_of
from cm6.errors import UserError, needing_extra
from cm6.model.trained import Trained
from cm6.store.export import Comparison, beside, write_export
from cm6.types import Report

with needing_extra("chess"):
    import chess

_OPENINGS = "e2e4", "d2d4", "g1f3"


class _Exported(Mover):
    def forward(self, context: Tensor, moves: Tensor) -> tuple[Tensor, ...]:
        scores, chances, _ = self.judge(context, moves)
        return scores.log_softmax(1) if self.is_own else scores, *([] if chances is None else [chances.exp()])


def export_with_onnx(trained: Trained, out: Path | None) -> Report:
    with needing_extra("onnx"):
        importlib.import_module("onnxscript")  # torch's exporter needs it.
    if trained.weights.config.model.built_in and ((rows := trained.weights.rows).block_size or rows.arrays):
        other = "arrays" if rows.arrays else "token windows"
        raise UserError(
            f"--onnx exports a model that scores chess moves, and this model is for {other}. Leave the flag out."
        )
    mover = _Exported(trained).eval()
    files = {"model.onnx": _onnx_bytes(mover)}
    return write_export(
        trained.weights, out or beside(trained.model, "export"), files, compare=partial(_compare, mover)
    )


def _inputs(mover: _Exported, boards: list[chess.Board], moves: int) -> tuple[Tensor, ...]:
    """A built-in model of ready-made rows may lack the tokens of a real position."""
    contexts = [Situation(board).row()[:CONTEXT_SLOTS] * mover.is_own for board in boards]
    targets = [list(map(target_of, board.legal_moves))[:moves] for board in boards]
    return tuple(torch.tensor(np.array(part, np.int64)) for part in (contexts, targets))


@torch.no_grad()
def _compare(mover: _Exported, folder: Path) -> Comparison:
    """On other positions, and other numbers of them and of moves, than the graph was traced with."""
    if not importlib.util.find_spec("onnxruntime"):
        return Comparison("outputs", not_made_because="That needs onnxruntime, from cm6's onnx extra.")
    boards = [chess.Board() for _ in _OPENINGS]
    for board, move in zip(boards, _OPENINGS, strict=True):
        board.push_uci(move)
    context, moves = _inputs(mover, boards, 5)

    def compare() -> Comparison:
        session = importlib.import_module("onnxruntime").InferenceSession(folder / "model.onnx")
        given = {"context": context.numpy(), "moves": moves.numpy()}
        found = session.run(None, {needed.name: given[needed.name] for needed in session.get_inputs()})
        return require_alike("outputs", torch.cat(mover(context, moves), 1), torch.tensor(np.concatenate(found, 1)))

    return compare_if_it_fits((folder / "model.onnx").stat().st_size, compare)


def _onnx_bytes(mover: _Exported) -> bytes:
    example = _inputs(mover, [chess.Board(), chess.Board()], 7)
    positions, moves = torch.export.Dim("positions"), torch.export.Dim("moves")
    names = ["log_probs", "wdl"][: len(mover(*example))]
    # The exporter remarks on libraries and names that have nothing to do with this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    refusal = f"torch can't export {mover.name} for any number of positions and moves"
    try:
        with warnings.catch_warnings(action="ignore"):
            shapes = {0: positions}, {0: positions, 1: moves}
            program = torch.onnx.export(mover, example, output_names=names, dynamic_shapes=shapes, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"{refusal}: {cause:.300}. Write score_moves with tensor operations alone.") from error
    assert program is not None
    proto = program.model_proto
    if not all(size.dim_param for size in proto.graph.input[-1].type.tensor_type.shape.dim[:2]):
        raise UserError(f"{refusal}. In score_moves, use x.shape[0] and not len(x), and no loop over rows.")
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto.SerializeToString()
