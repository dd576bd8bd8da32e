"""How a subcommand is declared, and how its flags reach the function that answers it."""

import argparse
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cm6.builtin import load
from cm6.errors import UserError
from cm6.report.page import Page
from cm6.tables import table
from cm6.types import Report

if TYPE_CHECKING:
    from cm6.model.trained import Trained

Answer = tuple[Report, str | Page | Iterator[str]]  # the report, and the same for people. A long text comes in pieces.
Answering = Callable[["Flags"], Answer]
Function = Callable[..., Any] | str  # An import path is loaded only when it is needed, so few commands load torch.


def whole_number(text: str) -> int:
    """Not negative. 500000, 500_000 and 5e5 are all fine."""
    number = int(text) if text.isdigit() else float(text)
    if not 0 <= number < 2**63 or number != int(number):
        raise argparse.ArgumentTypeError(f"expected a whole number, at least 0 and less than 2**63, not {text:.40}")
    return int(number)


def step_range(text: str) -> tuple[int, int]:
    """The first and the last, from `7` or from `7-12`."""
    if not (found := re.fullmatch(r"([\d_]+)(?:-([\d_]+))?", text)):
        raise argparse.ArgumentTypeError(f"expected a step such as 40, or a range such as 40-45, not {text:.40}")
    first, last = whole_number(found[1]), whole_number(found[2] or found[1])
    if last < first:
        raise argparse.ArgumentTypeError(f"a range begins with its earlier step, as in {last}-{first}")
    return first, last


def count_or_share(text: str) -> int | str:
    """A share keeps its percent sign."""
    if text.startswith(("0.", ".")) and not text.endswith("%"):
        raise argparse.ArgumentTypeError(f"expected a number of samples, or a share such as 5%, not {text:.40}")
    return text if text.endswith("%") else whole_number(text)


# By the word that stands for a value in a flag's usage. Any other is a path.
_TYPES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("N", "STEP", "SEED"), whole_number),
    "STEPS": step_range,
    "COUNT": count_or_share,
    **dict.fromkeys(("SHARE", "NUMBER"), float),
    **dict.fromkeys(("NAME", "TEXT", "ID", "DAY", "KEY=VALUE", "FILE.py:CLASS"), str),
}


class Command:
    def __init__(self, parser: argparse.ArgumentParser, answer: Answering, reports: bool = True) -> None:
        self.parser = parser
        self._section: argparse._ActionsContainer = parser
        self.parser.set_defaults(command=self)
        self.spellings: dict[str, str] = {}  # of each flag, by its name in Python
        self._ways: list[tuple[Callable[[Flags], bool], Answering]] = [(lambda flags: True, answer)]
        if reports:
            self.flag("--json", "print the result as one JSON object")

    def flag(self, usage: str, about: str = "", default: Any = None, **form: Any) -> None:
        """`usage` is such as `--full`, `--out DIR`, `--games FILE...`, `--html [FILE]` or `run RUN`."""
        names, _, written = usage.partition(" ")
        word, optional, many = written.strip("[]."), written.startswith("["), "..." in written
        if word:
            form = {"type": _TYPES.get(word, Path), "metavar": word} | form
        elif "choices" not in form:
            form["action"], default = "store_true", False
        if many:
            form, default = {"nargs": "*" if optional else "+", "action": "extend"} | form, []
        elif optional:
            form["nargs"] = "?"
        if default not in (None, []) and default is not False:
            about = f"{about} (default: %(default)s)".lstrip()
        added = self._section.add_argument(*names.split(","), help=about, default=default, **form)
        self.spellings[added.dest] = added.option_strings[0] if added.option_strings else word

    def section(self, title: str, about: str | None = None) -> None:
        """Of the help, for the flags that follow."""
        self._section = self.parser.add_argument_group(title, about)

    def way(self, is_meant: Callable[["Flags"], bool], answer: Answering) -> None:
        """Another answer, which goes before those so far."""
        self._ways.insert(0, (is_meant, answer))

    def answer(self, flags: "Flags") -> Answer:
        return next(answer for is_meant, answer in self._ways if is_meant(flags))(flags)

    def run_flags(self, code: bool = False) -> None:
        self.flag("--data DIR", "the run's curriculum (its folder of prepared samples), if it has moved")
        if code:
            self.code_flags()

    def code_flags(self) -> None:
        self.flag("--trust-code", "allow cm6 to import and run the task class that the run names")
        self.flag("--task FILE.py:CLASS", "import this task class, and not the one that the run names")

    def model_flags(self) -> None:
        self.flag("model RUN", "a run folder, a checkpoint file, or the folder of an export")
        self.run_flags(code=True)

    def loops_flag(self) -> None:
        self.flag("--loops N", "for a model trained with model.loops, run at most this many loops")

    def page_flag(self, name: str) -> None:
        self.flag("--html [FILE]", f"also write an HTML page with plots (default: {name})", const=name)

    def out_flags(self, required: bool = True, passes: bool = True) -> None:
        self.flag(
            "--out DIR",
            "the folder to create for the curriculum (the prepared samples with their schedule)",
            required=required,
        )
        if passes:
            self.flag("--passes NUMBER", "the number of epochs, which may be a fraction", 1)


@dataclass(frozen=True)
class Commands:
    """Where a kind of samples adds its subcommands, and its ways to answer the engine's."""

    new: Callable[..., Command]
    prepare: Callable[..., Command]
    trace: Command
    eval: Command
    export: Command
    blame: Command
    with_targets: Mapping[Command, Callable[[str], Answering]]  # each with its answer to the question of an import path


class Flags:
    """A parsed command line. Each flag goes to the parameter of its name, and one that nothing takes is refused."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.command: Command = arguments.command
        self._values = {name: getattr(arguments, name) for name in self.command.spellings}
        self._given = [name for name, value in self._values.items() if value != self.command.parser.get_default(name)]
        self._taken = {"json", "html"}

    def __getitem__(self, name: str) -> Any:
        self._taken.add(name)
        return self._values.get(name)

    def has(self, *names: str) -> bool:
        return any(name in self._given for name in names)

    @cached_property
    def trained(self) -> "Trained":
        return self.bound("cm6.model.trained:Trained")()

    def bound(self, function: Function, **own: Any) -> Callable[..., Any]:
        """With each parameter that `own` or a flag has a value for. One that is named `trained` gets the model."""
        loaded = load(function) if isinstance(function, str) else function
        names = inspect.signature(loaded).parameters
        values = {name: self[name] for name in names if name in self._values}
        values |= {"trained": self.trained} if "trained" in names else {}
        return partial(loaded, **values | {name: value for name, value in own.items() if name in names})

    def call(self, function: Function, **own: Any) -> Any:
        bound = self.bound(function, **own)
        if misplaced := [self.command.spellings[name] for name in self._given if name not in self._taken]:
            raise UserError(f"{misplaced[0]} can't be used with this model, or with the other flags. See --help.")
        return bound()

    def report(self, function: Function, render: Function, **own: Any) -> Answer:
        report = self.call(function, **own)
        return report, self.bound(render)(report)

    def prepare(self, function: Function, render: Function, **own: Any) -> Answer:
        """For a function that makes the curriculum `out`, or only reports if that is None."""
        if not (self["out"] or self["dry_run"]):
            raise UserError("Name the new curriculum with --out DIR, or add --dry-run.")
        out = None if self["dry_run"] else self["out"]
        report, text = self.report(function, render, out=out, **own)
        return report, f"{text}\n\n" + (f"{out} has passed the audit and is ready." if out else "Nothing was written.")


def render_counts(report: Report) -> str:
    return table((name.replace("_", " "), count) for name, count in report.items() if isinstance(count, int))


def reporting(function: Function, render: Function) -> Answering:
    return lambda flags: flags.report(function, render)


def preparing(function: Function, render: Function = render_counts) -> Answering:
    return lambda flags: flags.prepare(function, render)
