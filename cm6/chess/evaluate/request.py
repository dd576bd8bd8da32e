"""What `cm6 eval` is asked to score, and the doing of it."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.chess.context import DEFAULT_RATING
from cm6.chess.decisions import Decisions
from cm6.chess.evaluate.curriculum import evaluate_theory, evaluate_validation
from cm6.chess.evaluate.games import Protocol, evaluate_games
from cm6.chess.evaluate.puzzles import evaluate_puzzles
from cm6.chess.play.player import check_player
from cm6.chess.play.policy import Policy
from cm6.chess.prepare.filters import Filters
from cm6.chess.readers.batches import find_games
from cm6.chess.readers.encodings import DEFAULT_ENCODING, check_encoding
from cm6.chess.readers.folders import passed_over
from cm6.chess.readers.tally import unread_lines
from cm6.chess.trace import chess_leaves
from cm6.errors import UserError
from cm6.parallel import worker_processes
from cm6.report.earlier import described
from cm6.store.lineage import lineage
from cm6.store.record import find_curriculum
from cm6.store.weights import load_weights


@dataclass(frozen=True)
class Request:
    model: Path
    games: Sequence[Path] = ()
    all_moves: bool = False
    held_out: bool = False
    puzzles: Path | None = None
    rating: int = DEFAULT_RATING
    theory: bool = False
    source: int = 0
    device: str = "auto"
    loops: int | None = None
    data: Path | None = None
    encoding: str = DEFAULT_ENCODING  # of the games
    other: Path | None = None  # a model whose paired difference from the first is reported too
    test: bool = False
    filters: Filters = field(default_factory=Filters)  # of the games


def evaluate(request: Request) -> dict[str, Any]:
    if (request.all_moves or request.held_out or request.test or request.filters.in_use()) and not request.games:
        raise UserError("--all-moves, --held-out, --test and the filters apply to --games. Name the games too.")
    if request.held_out and request.test:
        raise UserError("--held-out and --test have no game in common. Choose one.")
    check_encoding(request.encoding)
    check_player(request.rating, request.source)
    others: dict[Path, str] = {}
    games = find_games(request.games, others)
    weights = load_weights(request.model)
    models = [weights, *([load_weights(request.other)] if request.other else [])]
    policy = [Policy(model, request.device, request.loops) for model in models]
    by_default = not (games or request.puzzles or request.theory)
    report: dict[str, Any] = {"step": weights.step, "final_state_sha256": weights.sha256}
    report["earlier_training"] = described(lineage(request.model, weights.identity))
    if request.other:
        report["other"] = {"path": str(request.other), "step": models[1].step, "final_state_sha256": models[1].sha256}
    split = None
    if by_default or request.theory or request.held_out or request.test:
        curriculum = find_curriculum(request.model, weights.identity, request.data)
        leaves = [leaf for _, leaf in chess_leaves(curriculum, "cm6 eval")]
        if request.held_out or request.test:
            split = _split(leaves, request.test)
        if by_default:
            ends = np.cumsum([leaf.manifest.validation_states for leaf in leaves])
            left_out = np.split(curriculum.in_training()[1], ends[:-1])
            report["validation"] = _by_part(leaves, map(partial(evaluate_validation, policy), leaves, left_out))
        if by_default or request.theory:
            report["theory"] = _by_part(leaves, map(partial(evaluate_theory, policy), leaves))
        if (by_default or request.theory) and not (report["theory"] or report.get("validation")):
            lacks = "no theory and no validation set" if by_default else "no theory"
            raise UserError(f"The curriculum has {lacks} to score. Give --games or --puzzles instead.")
    with worker_processes() as workers:
        if request.puzzles:
            report["puzzles"] = evaluate_puzzles(policy, request.puzzles, request.rating, request.source, workers)
        if games:
            protocol = Protocol(
                request.source, request.all_moves, split, request.encoding, request.test, request.filters
            )
            report["games"] = evaluate_games(policy, games, protocol, workers, passed_over(others, games))
            for line in unread_lines(report["games"]):
                print(f"cm6: note: {line}", file=sys.stderr)
    return report


def _split(leaves: list[Decisions], test: bool) -> tuple[int, float]:
    """The seed and the share that choose the games."""
    flag, name = ("--test", "test_share") if test else ("--held-out", "validation_share")
    split, *others = {(leaf.manifest.seed, leaf.manifest.preparation.get(name, 0)) for leaf in leaves}
    if others:
        raise UserError(f"{flag} needs a mix whose parts have one --seed and one --{name.replace('_', '-')}.")
    if test and not split[1]:
        raise UserError("--test needs a curriculum that was prepared with --test-share. Name other games instead.")
    return split


def _by_part(leaves: list[Decisions], scores: Iterable[dict[str, Any]]) -> dict[str, Any]:
    names = [f"{number} {leaf.folder.name} " if leaves[1:] else "" for number, leaf in enumerate(leaves)]
    return {name + key: one for name, score in zip(names, scores, strict=True) for key, one in score.items()}
