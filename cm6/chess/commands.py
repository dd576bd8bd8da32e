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
from cm6.cli.engine import blaming, tracing
from cm6.errors import UserError
from cm6.tables import Cell, table


def add_commands(commands: Commands) -> None:
    _add_preparing(commands)
    _add_eval(commands.eval)

    trace = commands.trace
    trace.section("in chess")
    trace.flag("--fen TEXT", "list the showings of every state with this position")
    trace.flag("--games FILE...", "say how much of these games has been trained on")
    trace.flag("--encoding NAME", "of the games", "utf-8")
    trace.way(lambda flags: flags.has("fen"), tracing("cm6.chess.queries:trace_position"))
    trace.way(lambda flags: flags.has("games"), tracing("cm6.chess.queries:trace_games"))

    blame = commands.blame
    blame.section("in chess")
    blame.flag("--games FILE...", "the loss on the moves of these")
    blame.flag("--last-move", "on only the last move of each")
    blame.flag("--encoding NAME", "of the games", "utf-8")
    blame.way(lambda flags: flags.has("games"), blaming("cm6.chess.blaming:about_games"))

    uci = commands.new("uci", "play chess as a UCI engine", _uci, reports=False)
    uci.flag("model RUN", "a run, one checkpoint, or the folder of an export")
    uci.code_flags()
    uci.loops_flag()

    commands.export.flag("--onnx", "also write model.onnx, a scorer of moves; needs the onnx extra")
    answer = reporting("cm6.chess.play.onnx:export_with_onnx", "cm6.store.export:render_export")
    commands.export.way(lambda flags: not flags.has("format") and flags["onnx"], answer)


def _add_preparing(commands: Commands) -> None:
    _add_games(commands.prepare("chess", "make a curriculum from games, books and tablebases", _prepare))

    answer = preparing("cm6.chess.prepare.rows:prepare_rows")
    rows = commands.prepare("rows", "make a curriculum from states that you have encoded", answer)
    rows.flag("arrays ARRAYS", "an .npz or a folder of .npy files: x, y, source, phase, kind, offsets and ties")
    rows.out_flags()
    rows.flag("--composite-schedule FILE", "your own order, in 7-byte entries")
    _add_schedule(rows)

    answer = preparing("cm6.chess.prepare.shards:join_shards", "cm6.mix:render_mix")
    join = commands.new("join", "make one mix of all the shards of `prepare chess --shard`", answer)
    join.flag("folders SHARD...")
    join.out_flags()

    generate = commands.new("generate", "generate games and a book to try cm6 with", _generate)
    generate.flag("--out DIR", "a new folder", required=True)
    generate.flag("--games N", default=1500)
    generate.flag("--seed N", default=0)


def _add_games(chess: Command) -> None:
    chess.flag("--source0 FILE...", "PGN files, plain, compressed or in a .zip; folders of them; or - for a pipe")
    chess.flag("--source1 FILE...", "the second source's; without it, --layout v1 deals the first one's games to both")
    chess.flag("--book FILE...", "Polyglot .bin, Lichess openings .tsv, .pgn repertoires, or folders of them")
    chess.flag("--encoding NAME", "of the games and books, such as cp1252 or utf-16", Recipe.encoding)
    chess.flag("--syzygy DIR", "a folder of Syzygy tables (.rtbw and .rtbz)")
    chess.out_flags(required=False)
    about = "estimate one pass's states, disk and time from a sample; exact reads all, and only reports"
    chess.flag("--dry-run", about, nargs="?", const="sample", choices=("sample", "exact"))
    chess.flag("--layout", "v2 takes a third of the disk, and keeps the results", Recipe.layout, choices=LAYOUTS)
    chess.flag("--shard I/N", "only one share of the games, for `cm6 join`", type=_shard)
    chess.flag("--max-states N", "at most this many training states")
    chess.flag("--theory-share SHARE", "theory's largest share of the states", Recipe.theory_share)
    chess.flag("--random-endgames N", "at most this many random tablebase positions", Recipe.random_endgames)
    chess.flag("--validation-share SHARE", "of the games, which are held out", Recipe.validation_share)
    chess.flag("--test-share SHARE", "of the games, which are left for `cm6 eval --test`", Recipe.test_share)
    chess.flag("--validation-states N", "at most this many", Recipe.validation_states)
    _add_schedule(chess)
    chess.flag("--workers N", "processes (default: one for each core)")
    chess.flag("--reader", "python-chess gives the same bytes, slowly", Recipe.reader, choices=READERS)
    chess.section("filters", "Each is for both sources. With 0 or 1 after it, as in --skip-plies1, it is for that one.")
    _add_filters(chess, "0", "1")


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise argparse.ArgumentTypeError(f"expected which shard of how many, such as 3/8, not {text:.40}")
    return int(parts[1]), int(parts[2])


def _add_schedule(command: Command) -> None:
    about = "each showing of theory as one block, or spread evenly through its stage"
    command.flag("--theory-layout", about, Recipe.theory_layout, choices=THEORY_LAYOUTS)
    command.flag("--shuffle", "a fixed stride through the states, or a real one", Recipe.shuffle, choices=SHUFFLES)
    command.flag("--seed N", "of every choice and of the schedule", Recipe.seed)
    command.flag("--max-slots N", "the ceiling on serialized slots, 123 to a state", Recipe.max_slots)
    command.flag("--max-theory-slots N", "the ceiling on theory's slots", Recipe.max_theory_slots)


def _add_filters(command: Command, *sources: str) -> None:
    for usage, about in (
        ("--min-rating{} N", "only games in which both players are rated at least this"),
        ("--max-rating{} N", "and at most this"),
        ("--time-control{} NAME...", f"only games at {', '.join(SPEEDS)}, or with a tag such as 180+2"),
        ("--since{} DAY", "only games from this day on, such as 2024-06-30"),
        ("--before{} DAY", "only games before this day"),
        ("--no-bots{}", "no games with a player who is marked as a program"),
        ("--player{} NAME...", "only the moves of these players"),
        ("--skip-plies{} N", "none of the first N plies of a game"),
        ("--min-clock{} N", "no moves made with under N seconds left"),
    ):
        for source in ("", *sources):
            command.flag(usage.format(source), argparse.SUPPRESS if source else about)


def _filters(flags: Flags, source: int = 0) -> Filters:
    given = {}
    for name in (field.name for field in fields(Filters)):
        if source == 1 and flags.has(f"{name}1") and not flags.has("source1"):
            raise UserError(f"--{name.replace('_', '-')}1 filters the files of --source1. Name them, or drop the 1.")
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
    score.flag("--games FILE...", "PGN files, or folders of them")
    score.flag("--encoding NAME", "of the games", "utf-8")
    score.flag("--all-moves", "keep the first 10 plies and moves under 30 seconds")
    score.flag("--held-out", "only the games that the curriculum's split holds out")
    score.flag("--test", "only the games that its --test-share left untouched")
    score.flag("--keep-trained", "also the games that the model was trained on")
    score.flag("--puzzles CSV", "Lichess puzzles")
    score.flag("--rating N", "that both players are given in puzzles", context.DEFAULT_RATING)
    score.flag("--theory", "a sample of the curriculum's theory")
    score.flag("--source", "of the games and puzzles", 0, type=int, choices=(0, 1))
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
        ("  held out", report["validation_games"], f"for {report['validation_states']:,} validation states"),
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
    states.append(("all", report["states"], f"in {report['schedule_entries']:,} schedule entries"))
    notes = unread_lines(report)
    if report["too_few_to_hold_out"]:
        notes.append("No game is held out, since a source would have had none left to train on.")
    if report["dealt_by_move"]:
        notes.append("The games are too few to deal to two sources, so their moves were dealt.")
    if estimate := report.get("estimate"):
        notes.append(_estimate_text(estimate))
    parts = table(games, ("Games", "", "")), "\n".join(notes), table(states, ("Training states", "", ""))
    return "\n\n".join(filter(None, parts))


def _estimate_text(estimate: dict[str, float]) -> str:
    disk, time = estimate["disk_bytes"] / 1e6, timedelta(seconds=round(estimate["seconds"]))
    cost = f"{disk:,.0f} MB on disk and {time} to prepare"
    if estimate["sampled_share"] == 1:
        return f"It takes {cost}."
    return (
        f"All figures are estimates, from the first {100 * estimate['sampled_share']:.2g}% of each file "
        f"and without books, tablebases and filters on dates: about {cost}."
    )
