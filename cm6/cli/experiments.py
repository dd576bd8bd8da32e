"""The subcommands that ask what a change to a run does."""

import argparse
from pathlib import Path
from typing import Any

from cm6.cli.commands import Answer, add_code_flags, add_command, add_data_flag, add_page_flag, whole_number, with_page


def add_commands(commands: Any) -> None:
    branch = add_command(commands, "branch", _branch, "prepare a run that goes on from another's checkpoint, changed")
    branch.add_argument("run", type=Path, metavar="RUN")
    branch.add_argument("--out", type=Path, required=True, metavar="NEW", help="the new run's folder")
    branch.add_argument("--without", type=Path, metavar="FILE", help="ids of states to withhold, or a trace's CSV")
    branch.add_argument("--placebo", type=whole_number, metavar="SEED", help="withhold as many others instead")
    branch.add_argument("--data", type=Path, metavar="DIR", help="the branch's curriculum, such as a longer mix")
    branch.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting")

    effect = add_command(commands, "effect", _effect, "measure what a branch's change did, beside placebos")
    effect.add_argument("run", type=Path, metavar="RUN")
    effect.add_argument("branch", type=Path, metavar="BRANCH")
    effect.add_argument("placebos", type=Path, nargs="*", metavar="PLACEBO")
    add_page_flag(effect, "effect.html")
    add_code_flags(effect)
    add_data_flag(effect)


def _branch(arguments: argparse.Namespace) -> Answer:
    from cm6.branch.branching import branch, render_branch

    report = branch(arguments.run, arguments.out, arguments.without, arguments.placebo, arguments.data, arguments.set)
    return report, render_branch(report)


def _effect(arguments: argparse.Namespace) -> Answer:
    from cm6.branch.effect import effect
    from cm6.report.effects import render_effect, render_effect_page

    names = "run", "branch", "placebos", "data", "task", "trust_code"
    report = effect(**{name: getattr(arguments, name) for name in names})
    return report, with_page(render_effect(report), arguments.html, lambda: render_effect_page(report))
