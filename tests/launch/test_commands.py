"""The GPU check's tour leaves out no command and no example. Only the check itself runs them all."""

import argparse
import shlex

from benchmarks.commands import CHAINS, Step, run_chains
from benchmarks.job import CHECKOUT
from cm6.cli import answering
from cm6.train.command import request_of

LINES = [shlex.split(step.line) for steps in CHAINS.values() for step in steps]


def commands_of(parser):
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not groups:
        return [[]]
    return [[name, *rest] for name, inner in groups[0].choices.items() for rest in commands_of(inner)]


def test_it_has_every_command_and_example():
    wanted = [["cm6", *words] for words in commands_of(answering._parser())]
    wanted += [[f"examples/{path.name}"] for path in (CHECKOUT / "examples").glob("*.py")]
    assert ["cm6", "prepare", "chat"] in wanted
    assert [words for words in wanted if not any(line[: len(words)] == words for line in LINES)] == []


def test_its_flags_and_settings_are_those_of_today():
    parser = answering._parser()
    tools = [arguments for program, *arguments in LINES if program == "cm6" and arguments[0] != "train"]
    assert all(parser.parse_args(arguments) for arguments in tools)
    trainings = [arguments for program, *arguments in LINES if program == "train.py" and "--data" in arguments]
    assert {request_of(arguments).config().train.max_steps for arguments in trainings} == {4}


def test_a_chain_goes_on_past_a_failure_and_tells_a_traceback_from_a_refusal(tmp_path):
    (broken := tmp_path / "broken.py").write_text("1 / 0")
    steps = [Step(str(broken)), Step("cm6 inspect nothing"), Step("cm6 --version", "absent"), Step("cm6 --version")]
    said = []
    assert run_chains({"one": steps}, tmp_path, said.append) == ["TRACEBACK", "EXIT 2", "SKIPPED", "PASS"]
    assert "ZeroDivisionError" in said[0]
