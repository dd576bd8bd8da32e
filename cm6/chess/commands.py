"""The subcommands of chess, and its flags for the engine's. This loads no chess library."""

import argparse
import gc
import re
import sys
from dataclasses import fields
from datetime import timedelta
from functools import partial
from typing import Any

from cm6.builtin import load
from cm6.chess import context
from cm6.chess.prepare.recipe import LAYOUTS, READERS, SPEEDS, Filters, Recipe
from cm6.chess.readers.tally import unread_lines
from cm6.chess.schedule import SHUFFLES, THEORY_LAYOUTS
from cm6.cli.declaring import Answer, Command, Commands, Flags, preparing, reporting
from cm6.cli.engine import tracing
from cm6.cli.listing import Job
from cm6.errors import UserError
from cm6.tables import Cell, table


def add_commands(commands: Commands) -> None:
    _add_preparing(commands)
    _add_eval(commands.eval)

    trace = commands.trace
    trace.section("in chess")
    trace.flag("--fen TEXT", "list each time that this position was trained on; put the whole FEN in quotes")
    trace.flag("--games FILE...", "PGN files; report how much of their games has been trained on")
    trace.flag("--encoding NAME", "the text encoding of the --games files", "utf-8")
    trace.way(lambda flags: flags.has("fen"), tracing("cm6.chess.queries:trace_position"))
    trace.way(lambda flags: flags.has("games"), tracing("cm6.chess.queries:trace_games"))

    for command, answering in commands.with_targets.items():
        command.section("in chess")
        command.flag("--games FILE...", "PGN files; use the model's loss on the moves of their games")
        command.flag("--last-move", "with --games, use only the last move of each game")
        command.flag("--encoding NAME", "the text encoding of the --games files", "utf-8")
        command.way(lambda flags: flags.has("games"), answering("cm6.chess.blaming:about_games"))

    uci = commands.new("uci", "play chess as a UCI engine", _uci, reports=False)
    uci.flag("model RUN", "a run, one checkpoint, or the folder of an export")
    uci.code_flags()
    uci.loops_flag()

    commands.export.flag("--onnx", "also write model.onnx, which scores chess moves; needs the extra cm6[onnx]")
    answer = reporting("cm6.chess.play.onnx:export_with_onnx", "cm6.store.export:render_export")
    commands.export.way(lambda flags: not flags.has("format") and flags["onnx"], answer)


def _add_preparing(commands: Commands) -> None:
    _add_games(
        commands.prepare("chess", "make a curriculum from chess games, opening books and endgame tablebases", _prepare)
    )

    answer = preparing("cm6.chess.prepare.rows:prepare_rows")
    rows = commands.prepare("rows", "make a curriculum from chess positions that you have encoded yourself", answer)
    rows.flag("arrays ARRAYS", "an .npz or a folder of .npy files: x, y, source, phase, kind, offsets and ties")
    rows.out_flags()
    rows.flag(
        "--composite-schedule FILE", "a file with your own training order, in entries of 7 bytes (see docs/formats.md)"
    )
    _add_schedule(rows)

    answer = preparing("cm6.chess.prepare.shards:join_shards", "cm6.mix:render_mix")
    join = commands.new(
        "join", "combine the shards from `cm6 prepare chess --shard` into one curriculum", answer, job=Job.PREPARE
    )
    join.flag("folders SHARD...", "the folder of each shard; all of them are needed")
    join.out_flags()

    generate = commands.new(
        "generate", "generate chess games and an opening book to try cm6 with", _generate, job=Job.PREPARE
    )
    generate.flag("--out DIR", "a new folder for the games and the book", required=True)
    generate.flag("--games N", "how many games to generate", default=1500)
    generate.flag("--seed N", "the random seed", default=0)


def _add_games(chess: Command) -> None:
    chess.flag(
        "--source0 FILE...",
        "the games to train on: PGN files (plain, compressed or in a .zip), folders of them, or - for standard input",
    )
    chess.flag(
        "--source1 FILE...",
        "a second set of games, which alternates with the first in training; "
        "without it, --layout v1 divides the --source0 games between both sources",
    )
    chess.flag(
        "--book FILE...", "opening books: Polyglot .bin, Lichess openings .tsv, .pgn repertoires, or folders of them"
    )
    chess.flag("--encoding NAME", "the text encoding of the games and books, such as cp1252 or utf-16", Recipe.encoding)
    chess.flag("--syzygy DIR", "a folder of Syzygy endgame tablebases (.rtbw and .rtbz)")
    chess.out_flags(required=False)
    about = (
        "write nothing, and estimate one epoch's positions, the disk space and the time from the start of each file; "
        "`--dry-run exact` reads all of the input and reports exact counts"
    )
    chess.flag("--dry-run", about, nargs="?", const="sample", choices=("sample", "exact"))
    chess.flag(
        "--layout",
        "how positions are stored; v2 takes a third of the disk space of v1, and also keeps the games' results",
        Recipe.layout,
        choices=LAYOUTS,
    )
    chess.flag(
        "--shard I/N", "prepare only share I of N of the games; `cm6 join` then combines the N shards", type=_shard
    )
    chess.flag("--max-states N", "keep at most this many training positions")
    chess.flag(
        "--theory-share SHARE",
        "the largest share of the positions that may be theory: positions with known right moves, such as those from "
        "books and tablebases, which are trained on three times in an epoch",
        Recipe.theory_share,
    )
    chess.flag("--random-endgames N", "add at most this many random tablebase positions", Recipe.random_endgames)
    chess.flag("--validation-share SHARE", "the share of the games to hold out for validation", Recipe.validation_share)
    chess.flag("--test-share SHARE", "the share of the games to set aside for `cm6 eval --test`", Recipe.test_share)
    chess.flag("--validation-states N", "keep at most this many validation positions", Recipe.validation_states)
    _add_schedule(chess)
    chess.flag("--workers N", "the number of worker processes (default: one for each core)")
    chess.flag(
        "--reader",
        "which code reads the games; python-chess is slower, and gives an identical curriculum",
        Recipe.reader,
        choices=READERS,
    )
    chess.section(
        "filters",
        "Each filter applies to both sources. To filter only one source, add 0 or 1 to the flag, as in --skip-plies1.",
    )
    _add_filters(chess, "0", "1")


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise argparse.ArgumentTypeError(
            f"expected the shard's number and the number of shards, such as 3/8, not {text:.40}"
        )
    return int(parts[1]), int(parts[2])


def _add_schedule(command: Command) -> None:
    about = (
        "theory positions are trained on once in each third of an epoch: "
        "in one block (windows), or evenly through that third (spread)"
    )
    command.flag("--theory-layout", about, Recipe.theory_layout, choices=THEORY_LAYOUTS)
    command.flag(
        "--shuffle",
        "step through the positions with a fixed stride (affine), or shuffle them at random (full)",
        Recipe.shuffle,
        choices=SHUFFLES,
    )
    command.flag("--seed N", "the seed of every random choice, including the training order", Recipe.seed)
    command.flag(
        "--max-slots N", "a limit on the curriculum's size in slots; a position takes 123 slots", Recipe.max_slots
    )
    command.flag("--max-theory-slots N", "a limit on the slots that theory positions take", Recipe.max_theory_slots)


def _add_filters(command: Command, *sources: str) -> None:
    for usage, about in (
        ("--min-rating{} N", "only games in which both players are rated at least this"),
        ("--max-rating{} N", "only games in which both players are rated at most this"),
        (
            "--time-control{} NAME...",
            f"only games at these speeds ({', '.join(SPEEDS)}) or time controls, such as 180+2",
        ),
        ("--since{} DAY", "only games from this day on, such as 2024-06-30"),
        ("--before{} DAY", "only games before this day"),
        ("--no-bots{}", "leave out games with a player who is marked as a program"),
        ("--player{} NAME...", "only the moves of these players"),
        ("--skip-plies{} N", "leave out the first N plies (half-moves) of each game"),
        ("--min-clock{} N", "leave out moves made with under N seconds left"),
    ):
        for source in ("", *sources):
            command.flag(usage.format(source), argparse.SUPPRESS if source else about)


def _filters(flags: Flags, source: int = 0) -> Filters:
    given = {}
    for name in (field.name for field in fields(Filters)):
        if source == 1 and flags.has(f"{name}1") and not flags.has("source1"):
            raise UserError(
                f"--{name.replace('_', '-')}1 filters the files of --source1. "
                f"Give --source1, or remove the 1 from the flag."
            )
        for flag in filter(flags.has, (name, f"{name}{source}")):
            given[name] = flags[flag]
    return Filters(**given)


def _prepare(flags: Flags) -> Answer:
    if not flags.has("source0", "source1"):
        raise UserError("Name the games with --source0.")
    recipe = flags.bound(Recipe, filters=(_filters(flags, 0), _filters(flags, 1)))()
    gc.set_threshold(50_000)  # A batch of games is so many objects, and none is in a cycle.
    function = "estimate:estimate" if flags["dry_run"] == "sample" else "build:prepare_chess"
    return flags.prepare(f"cm6.chess.prepare.{function}", _render_preparation, recipe=recipe)


def _generate(flags: Flags) -> Answer:
    flags.call("cm6.chess.prepare.generated:generate")
    text = f"Generated {flags['games']:,} games between two built-in players, and a book, in {flags['out']}."
    return {"games": flags["games"]}, f"{text}\nNo person or engine played them."


def _add_eval(score: Command) -> None:
    score.section("for a model of chess")
    score.flag(
        "--games FILE...", "score how often the model finds the moves of these games: PGN files, or folders of them"
    )
    score.flag("--encoding NAME", "the text encoding of the --games files", "utf-8")
    score.flag("--all-moves", "also score the first 10 plies (half-moves), and moves made with under 30 seconds left")
    score.flag("--held-out", "score only the games that the curriculum holds out for validation")
    score.flag("--test", "score only the games that `cm6 prepare chess --test-share` set aside")
    score.flag("--keep-trained", "also score the games that the model was trained on")
    score.flag("--puzzles CSV", "score the model on a CSV file of Lichess puzzles")
    score.flag("--rating N", "in puzzles, the rating that the model is told both players have", context.DEFAULT_RATING)
    score.flag(
        "--theory",
        "score some of the curriculum's theory: "
        "its positions with known right moves, such as those from books and tablebases",
    )
    score.flag(
        "--source",
        "which training source the model is told that the games and puzzles come from",
        0,
        type=int,
        choices=(0, 1),
    )
    score.section("filters on the games")
    _add_filters(score)
    score.way(_asks_for_moves, _evaluate)


def _asks_for_moves(flags: Flags) -> bool:
    """With no question, a built-in model of positions is scored on moves, and any other task on its rows."""
    if flags.has("documents", "rows", "every_checkpoint"):
        return False
    weights = flags.trained.weights
    reads_positions = weights.config.model.built_in and weights.rows.layout in context.LAYOUTS
    return reads_positions or flags.has("games", "puzzles", "theory")


def _evaluate(flags: Flags) -> Answer:
    home = "cm6.chess.evaluate.overall"
    return flags.report(f"{home}:evaluate", f"{home}:render_evaluation", filters=_filters(flags))


def _uci(flags: Flags) -> Answer:
    # A GUI may send a player's name in any encoding.
    commands = (line.decode(errors="replace") for line in sys.stdin.buffer)
    model = {name: flags[name] for name in ("loops", "task", "trust_code")}
    load("cm6.chess.play.uci:serve")(flags["model"], commands, partial(print, flush=True), **model)
    return {}, ""


def _render_preparation(report: dict[str, Any]) -> str:
    games: list[tuple[Cell, ...]] = [
        ("read", report["games_read"], ""),
        ("used", report["games_used"], f"{report['plies']:,} plies"),
        ("  held out", report["validation_games"], f"for {report['validation_states']:,} validation positions"),
    ]
    if "test_games" in report:
        games.append(("  kept for testing", report["test_games"], ""))
    if report["games_cut_at_null_move"]:
        games.append(("  cut at a null move", report["games_cut_at_null_move"], ""))
    if report["plies_filtered_out"]:
        games.append(("  plies filtered out", report["plies_filtered_out"], ""))
    if "games_in_other_shards" in report:
        games.append(("in other shards", report["games_in_other_shards"], ""))
    for reason, count in sorted(report["skipped"].items()):
        games.append((f"skipped: {reason}", count, f"first: {report['first_skipped'][reason]}"))
    states: list[tuple[Cell, ...]] = [
        (f"source {number}", source["kept"], f"of {source['plies']:,} plies; {source['cut']:,} cut")
        for number, source in enumerate(report["sources"])
        if source["kept"]
    ]
    for pool, count in report["theory"].items():
        offered = f"of {report['book_positions']:,} positions" if pool == "book" else ""
        states.append((f"theory: {pool}", count, offered))
    states.append(("all", report["states"], f"in {report['schedule_entries']:,} places in the schedule"))
    notes = unread_lines(report)
    if report["too_few_to_hold_out"]:
        notes.append("No game is held out, since a source would have had none left to train on.")
    if report["dealt_by_move"]:
        notes.append("There are too few games to divide between two sources, so their moves were divided instead.")
    if estimate := report.get("estimate"):
        notes.append(_estimate_text(estimate))
    parts = table(games, ("Games", "", "")), "\n".join(notes), table(states, ("Training positions", "", ""))
    return "\n\n".join(filter(None, parts))


def _estimate_text(estimate: dict[str, float]) -> str:
    disk, time = estimate["disk_bytes"] / 1e6, timedelta(seconds=round(estimate["seconds"]))
    cost = f"{disk:,.0f} MB on disk and {time} to prepare"
    if estimate["sampled_share"] == 1:
        return f"The curriculum takes {cost}."
    return (
        f"All figures are estimates, from the first {100 * estimate['sampled_share']:.2g}% of each file "
        f"and without books, tablebases and filters on dates: about {cost}."
    )
