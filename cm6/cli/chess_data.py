"""The subcommands that make curricula of chess, and games to try them with."""

import argparse
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from cm6.chess.prepare.filters import SPEEDS, Filters
from cm6.chess.prepare.limits import LIMITS
from cm6.chess.prepare.recipe import LAYOUTS, READERS, Recipe
from cm6.chess.prepare.report import render_preparation
from cm6.chess.readers.encodings import DEFAULT_ENCODING
from cm6.chess.schedule import SHUFFLES, THEORY_LAYOUTS
from cm6.cli.commands import FILES, Answer, add_command, add_passes_flag, in_passes, ready, whole_number
from cm6.errors import UserError
from cm6.report.curricula import render_counts


def add_commands(commands: Any, kinds: Any) -> None:
    _add_chess_flags(add_command(kinds, "chess", _prepare_chess, "make a curriculum from games, books and tablebases"))
    _add_rows_flags(add_command(kinds, "rows", _prepare_rows, "make a curriculum from states that you have encoded"))

    join = add_command(commands, "join", _join, "make one curriculum of all the shards of `prepare chess --shard`")
    join.add_argument("shards", type=Path, nargs="+", metavar="SHARD")
    join.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new curriculum, which is a mix")
    add_passes_flag(join)

    generate = add_command(commands, "generate", _generate, "generate games and a book to try cm6 with")
    generate.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    about = f"at most {LIMITS['games']:,} (default: %(default)s)"
    generate.add_argument("--games", type=whole_number, default=1500, metavar="N", help=about)
    generate.add_argument("--seed", type=whole_number, default=0, metavar="N", help="default: %(default)s")


def _add_chess_flags(parser: argparse.ArgumentParser) -> None:
    for flag, about in (
        ("--source0", "PGN files, plain or as .zst, .gz, .bz2, .xz or .zip; folders of them; or - for standard input"),
        ("--source1", "the second source's; without it, --layout v1 deals the first one's games to both"),
        ("--book", "opening books: Polyglot .bin, Lichess openings .tsv, .pgn repertoires, or folders of them"),
    ):
        parser.add_argument(flag, help=about, **FILES)
    about = "of the games and books, such as cp1252 or utf-16 (default: %(default)s)"
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, metavar="NAME", help=about)
    parser.add_argument("--syzygy", type=Path, metavar="DIR", help="a folder of Syzygy tables (.rtbw and .rtbz)")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--out", type=Path, metavar="DIR", help="the new curriculum")
    about = "estimate one pass's states, disk and time from a sample; exact reads all, and only reports"
    target.add_argument("--dry-run", nargs="?", const="sample", choices=("sample", "exact"), help=about)
    about = "v2 takes a third of the disk, and keeps results and evaluations (default: %(default)s)"
    parser.add_argument("--layout", choices=LAYOUTS, default=Recipe.layout, help=about)
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="only one share of the games, for `cm6 join`")
    parser.add_argument("--max-states", type=whole_number, metavar="N", help="at most this many training states")
    for name, about in (
        ("theory_share", "theory's largest share of the states"),
        ("random_endgames", "at most this many random tablebase positions"),
        ("validation_share", "the share of games held out"),
        ("test_share", "the share of games left untouched, for `cm6 eval --test`"),
        ("validation_states", "at most this many validation states"),
    ):
        _add_recipe_flag(parser, name, about)
    _add_schedule_flags(parser)
    parser.add_argument("--workers", type=whole_number, metavar="N", help="processes (default: one for each core)")
    about = "python-chess gives the same bytes, slowly (default: %(default)s)"
    parser.add_argument("--reader", choices=READERS, default=Recipe.reader, help=about)
    about = "Each applies to both sources. With 0 or 1 after its name, as in --skip-plies1, it applies to that one."
    add_filter_flags(parser.add_argument_group("filters", about), ("", "0", "1"))


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise argparse.ArgumentTypeError(f"expected which shard of how many, such as 3/8, not {text:.40}")
    return int(parts[1]), int(parts[2])


def add_filter_flags(group: Any, sources: tuple[str, ...] = ("",)) -> None:
    number: dict[str, Any] = {"type": whole_number, "metavar": "N"}
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    for flag, form, about in (
        ("--min-rating", number, "only games in which both players are rated at least this"),
        ("--max-rating", number, "and at most this"),
        ("--time-control", names, f"only games at {', '.join(SPEEDS)}, or with a tag such as 180+2"),
        ("--since", {"metavar": "DAY"}, "only games from this day on, such as 2024-06-30"),
        ("--before", {"metavar": "DAY"}, "only games before this day"),
        ("--no-bots", {"action": "store_true"}, "no games with a player who is marked as a program"),
        ("--player", names, "only the moves of these players"),
        ("--skip-plies", number, "none of the first N plies of a game"),
        ("--min-clock", number, "no moves made with under N seconds left"),
    ):
        for source in sources:
            group.add_argument(flag + source, default=None, help=argparse.SUPPRESS if source else about, **form)


def filters_of(arguments: argparse.Namespace, source: int = 0) -> Filters:
    given = {}
    for name in (field.name for field in fields(Filters)):
        both, own = getattr(arguments, name), getattr(arguments, f"{name}{source}", None)
        if own is not None and source == 1 and not arguments.source1:
            raise UserError(f"--{name.replace('_', '-')}1 filters the files of --source1. Name them, or drop the 1.")
        given[name] = both if own is None else own
    return Filters(**{name: value for name, value in given.items() if value is not None})


def _add_rows_flags(parser: argparse.ArgumentParser) -> None:
    about = "an .npz or a folder of .npy files: x, y, source, phase, kind, offsets, ties; perhaps val_x and val_y"
    parser.add_argument("arrays", type=Path, metavar="ARRAYS", help=about)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new curriculum")
    parser.add_argument("--composite-schedule", type=Path, metavar="FILE", help="your own order, in 7-byte entries")
    _add_schedule_flags(parser)


def _add_schedule_flags(parser: argparse.ArgumentParser) -> None:
    about = "each showing of theory as one block, or spread evenly through its stage (default: %(default)s)"
    parser.add_argument("--theory-layout", choices=THEORY_LAYOUTS, default=Recipe.theory_layout, help=about)
    about = "a fixed stride through the states, or a real permutation (default: %(default)s)"
    parser.add_argument("--shuffle", choices=SHUFFLES, default=Recipe.shuffle, help=about)
    add_passes_flag(parser)
    _add_recipe_flag(parser, "seed", "of every choice and of the schedule")
    _add_recipe_flag(parser, "max_slots", "the ceiling on serialized slots, 123 to a state")
    _add_recipe_flag(parser, "max_theory_slots", "the ceiling on theory's slots")


def _add_recipe_flag(parser: argparse.ArgumentParser, name: str, about: str) -> None:
    default = getattr(Recipe, name)
    number, metavar = (float, "FRACTION") if isinstance(default, float) else (whole_number, "N")
    flag = f"--{name.replace('_', '-')}"
    parser.add_argument(flag, type=number, default=default, metavar=metavar, help=f"{about} (default: {default})")


def _prepare_chess(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.prepare.build import prepare_chess
    from cm6.chess.prepare.estimate import estimate

    if not (arguments.source0 or arguments.source1):
        raise UserError("Name the games with --source0.")
    if arguments.shard and arguments.passes != 1:
        raise UserError("A shard is one pass. Give --passes to `cm6 join`.")
    arguments.filters = filters_of(arguments, 0), filters_of(arguments, 1)
    recipe = Recipe(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
    if arguments.dry_run == "sample":
        report = estimate(recipe, arguments.workers)
    else:
        report = in_passes(arguments, lambda out: prepare_chess(recipe, out, arguments.workers))
    return report, ready(render_preparation(report), arguments.out)


def _join(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.prepare.shards import join_shards
    from cm6.mix.build import render_mix

    report = join_shards(arguments.shards, arguments.out, arguments.passes)
    return report, ready(render_mix(report), arguments.out)


def _prepare_rows(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.prepare.rows import prepare_rows

    names = ("seed", "theory_layout", "shuffle", "composite_schedule", "max_slots", "max_theory_slots")
    options = {name: getattr(arguments, name) for name in names}
    report = in_passes(arguments, lambda out: prepare_rows(arguments.arrays, out, **options))
    return report, ready(render_counts(report), arguments.out)


def _generate(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.prepare.generated import generate

    generate(arguments.out, arguments.games, arguments.seed)
    text = f"Generated {arguments.games:,} games between two built-in players, and a book, in {arguments.out}."
    return {"games": arguments.games}, f"{text}\nNo person or engine played them."
