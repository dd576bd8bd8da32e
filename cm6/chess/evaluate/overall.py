"""What `cm6 eval` scores of a model of chess, and its report."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cm6.api.evaluation import about, evaluation_page, with_other
from cm6.chess.context import BOOK, DEFAULT_RATING, EXACT, KINDS, SOURCES
from cm6.chess.decisions import Decisions, chess_leaves
from cm6.chess.evaluate.grading import baseline_features, grade, questions, summarize, summarize_value
from cm6.chess.evaluate.matching import Protocol, evaluate_games
from cm6.chess.evaluate.puzzles import evaluate_puzzles
from cm6.chess.play.player import check_player
from cm6.chess.play.policy import Policy
from cm6.chess.prepare.recipe import Filters
from cm6.chess.readers.batches import find_games
from cm6.chess.readers.tally import unread_lines
from cm6.chess.recognition import trained_marks
from cm6.data.curriculum import Curriculum
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.parallel import worker_processes
from cm6.reading import Inputs, check_encoding
from cm6.report.intervals import figure_text, score_table
from cm6.report.page import Page, Part
from cm6.report.trace import ask_ancestors
from cm6.store.folder import RunFolder, home_of
from cm6.store.record import Record
from cm6.tables import Cell, Table, printable
from cm6.types import Array, Report

_THEORY_STATES = 10_000  # of each kind

_MOVES = {"top1": "top-1", "top3": "top-3", "legal": "unmasked is legal", "loss": "loss"}


def evaluate(
    trained: Trained,
    other: Path | None = None,
    games: Sequence[Path] = (),
    puzzles: Path | None = None,
    theory: bool = False,
    *,
    filters: Filters = Filters(),  # noqa: B008
    all_moves: bool = False,
    held_out: bool = False,
    test: bool = False,
    keep_trained: bool = False,
    encoding: str = "utf-8",
    rating: int = DEFAULT_RATING,
    source: int = 0,
) -> Report:
    """With no games, puzzles or theory, on the validation set and the theory."""
    if (all_moves or held_out or test or keep_trained or filters.in_use()) and not games:
        raise UserError(
            "--all-moves, --held-out, --test, --keep-trained and the filters need --games. Give --games too."
        )
    if held_out and test:
        raise UserError("--held-out and --test have no game in common. Choose one.")
    check_encoding(encoding)
    check_player(rating, source)
    files, models = find_games(games, inputs := Inputs()), with_other(trained, other)
    policies, report = list(map(Policy, models)), about(models)
    split = _split(trained.curriculum, test) if held_out or test else None
    if (by_default := not (games or puzzles or theory)) or theory:
        report |= _on_curriculum(policies, trained.curriculum, with_validation=by_default)
    with worker_processes() as workers:
        if puzzles:
            report["puzzles"] = evaluate_puzzles(policies, puzzles, rating, source, workers)
        if games:
            protocol = Protocol(source, all_moves, split, encoding, test, filters, keep_trained)
            trained_on, unchecked = _trained_games(models, [report, report.get("other", {})], protocol)
            scores = evaluate_games(policies, files, protocol, trained_on, workers, inputs.passed_over)
            report["games"] = scores | {"not_checked": unchecked}
            for cause in unchecked:
                print(
                    f"cm6: WARNING: the scores may include games that the model was trained on. {printable(cause)}",
                    file=sys.stderr,
                )
            for line in unread_lines(report["games"]):
                print(f"cm6: note: {line}", file=sys.stderr)
    return report


def _trained_games(models: list[Trained], reports: list[Report], protocol: Protocol) -> tuple[Array, list[str]]:
    """The sorted marks of those that the models or their ancestors had, and why any of them can't be asked."""
    found, unchecked = [np.zeros(0, np.uint64)], []

    def ask(record: Record) -> tuple[Report, str]:
        if _splits(record.curriculum, protocol.test) != {protocol.held_out}:  # Otherwise it is sure to have had none.
            found.append(trained_marks(record))
        return {}, "Its games count as trained on."

    for model, report in zip(models, reports, strict=False):
        try:
            weights = model.weights
            ask(record := Record.of(RunFolder(home_of(model.model)), weights.identity, model.curriculum, weights.step))
            report |= ask_ancestors(record, ask)
            unchecked += [
                f"{one['path']}: {one['text']}" for one in report["earlier_training"] if one["answer"] is None
            ]
        except UserError as error:
            unchecked.append(str(error))
    return np.sort(np.concatenate(found)), unchecked


def _splits(curriculum: Curriculum, test: bool) -> set[tuple[int, float]]:
    """Of each part, the seed and the share that choose the games."""
    name = "test_share" if test else "validation_share"
    return {(leaf.manifest.seed, leaf.manifest.preparation.get(name, 0)) for _, leaf in curriculum.leaves()}


def _split(curriculum: Curriculum, test: bool) -> tuple[int, float]:
    flag, share = ("--test", "--test-share") if test else ("--held-out", "--validation-share")
    chess_leaves(curriculum, flag)
    split, *others = _splits(curriculum, test)
    if others:
        raise UserError(f"{flag} needs a mix whose parts were all prepared with the same --seed and the same {share}.")
    if test and not split[1]:
        raise UserError("--test needs a curriculum that was prepared with --test-share. Name other games instead.")
    return split


def _on_curriculum(policies: Sequence[Policy], curriculum: Curriculum, with_validation: bool) -> Report:
    """A mix's parts are scored apart."""
    leaves = [leaf for _, leaf in chess_leaves(curriculum, "cm6 eval")]
    left_out = np.split(curriculum.in_training()[1], np.cumsum([leaf.manifest.validation_states for leaf in leaves]))
    report: Report = {"validation": {}, "theory": {}} if with_validation else {"theory": {}}
    for number, leaf in enumerate(leaves):
        part = f"{number} {leaf.folder.name} " if leaves[1:] else ""
        report["theory"] |= {part + name: score for name, score in _on_theory(policies, leaf)}
        if with_validation:
            scores = _on_validation(policies, leaf, left_out[number])
            report["validation"] |= {part + name: score for name, score in scores}
    if not any(report.values()):
        lacks = "no theory and no validation set" if with_validation else "no theory"
        raise UserError(f"The curriculum has {lacks} to score. Give --games or --puzzles instead.")
    return report


def _on_validation(policies: Sequence[Policy], curriculum: Decisions, left_out: Array) -> Iterator[tuple[str, Report]]:
    """The set doesn't record its games, so the intervals take its states for independent."""
    rows = curriculum.validation()
    grades = grade(policies, questions(rows["x"], rows["y"][:, None]))
    for source in range(SOURCES):
        if len(own := np.flatnonzero((curriculum.val_source == source) & ~left_out)):
            score = summarize(grades[own], own)
            if "result" in rows:
                score |= summarize_value(grades[own], baseline_features(rows["x"][own]), rows["result"][own], own)
            yield f"source{source}", score


def _on_theory(policies: Sequence[Policy], curriculum: Decisions) -> Iterator[tuple[str, Report]]:
    for kind in (BOOK, EXACT):
        if len(ids := curriculum.theory_sample(kind, _THEORY_STATES)):
            asked = questions(curriculum.inputs(ids), [curriculum.ties_of(state) for state in ids])
            yield KINDS[kind], summarize(grade(policies, asked), ids)


def render_evaluation(report: Report) -> Page:
    parts: list[Part] = []
    if games := report.get("games"):
        moves = (
            "every move"
            if games["all_moves"]
            else "without the first 10 plies and moves made with under 30 seconds left"
        )
        skipped = "".join(f"; {count:,} skipped ({reason})" for reason, count in sorted(games["skipped"].items()))
        if count := games["games_trained"]:
            skipped += (
                f"; {count:,} that the model was trained on are {'among them' if games['keep_trained'] else 'left out'}"
            )
        if count := games["games_with_no_move_to_score"]:
            skipped += f"; {count:,} with no move to score"
        if games["not_checked"]:
            skipped += "; they were NOT checked against all of training"
        parts.append(f"{games['games_scored']:,} of {games['games_read']:,} games, {moves}{skipped}.")
        parts.append(score_table("Games", {"all": games} | games["by_phase"] | _by_rating(games), "positions", _MOVES))
    for name in ("validation", "theory"):
        parts.append(score_table(name.capitalize(), report.get(name, {}), "positions", _MOVES))
    scored = {"games": games or {}} | report.get("validation", {})
    parts.append(_value_table({name: score["value"] for name, score in scored.items() if "value" in score}))
    if puzzles := report.get("puzzles"):
        parts.append(score_table("Puzzles", {"all": puzzles} | _by_rating(puzzles), "puzzles", {"solved": "solved"}))
    return evaluation_page(report, parts)


def _by_rating(scores: Report) -> Report:
    return {f"rating {band}": score for band, score in scores["by_rating"].items()}


def _value_table(values: Report) -> Table:
    rows: list[tuple[Cell, ...]] = []
    for name, value in values.items():
        for label, own in ((name, value), ("  baseline: material and ratings", value["baseline"])):
            rows.append((label, value["positions"], figure_text(own, "log_loss"), f"{own['calibration_error']:.1%}"))
        for label, key in (("  model minus baseline", "less_baseline"), ("  difference", "difference")):
            rows += [(label, "", figure_text(value[key], "log_loss", "+"), "")] if key in value else []
    return Table(("Win, draw or loss", "positions", "log loss", "calibration error"), rows)
