"""`cm6 --help`, and `cm6 train` as another name for train.py."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.warm import WarmJob
from cm6.cli import answering
from tests.launch.test_commands import commands_of


def test_the_help_lists_each_command_once_under_its_job():
    parser = answering._parser()
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", parser.epilog, re.MULTILINE)
    jobs = {job: re.findall(r"^  (\w+)", lines, re.MULTILINE) for job, lines in sections}
    assert parser.epilog in parser.format_help()
    assert jobs["prepare data"] == ["prepare", "mix", "audit", "join", "generate"]
    assert jobs["train"] == ["train", "sbatch"]
    assert jobs["look at a run"] == ["inspect", "trace"]
    assert jobs["check a run"] == ["compare", "replay", "verify"]
    assert jobs["ask which data caused something"] == ["blame", "effect", "diagnose", "branch"]
    assert {"eval", "export", "sample", "uci"} <= set(jobs["use the model"])
    listed = [name for names in jobs.values() for name in names]
    assert sorted(listed) == sorted({words[0] for words in commands_of(parser)})


def test_train_takes_the_trainers_flags_and_exit_statuses():
    helped, refused = (
        subprocess.run([sys.executable, "-m", "cm6", "train", flag], capture_output=True, text=True)
        for flag in ("--help", "--nonsense")
    )
    assert (helped.returncode, refused.returncode) == (0, 2)
    assert helped.stdout.startswith("usage: cm6 train ")
    assert "--run-dir RUN" in helped.stdout
    assert refused.stderr == "cm6: error: unrecognized arguments: --nonsense. See --help.\n"


def test_train_catches_signals_before_the_slow_imports():
    code = """
import sys, cm6.cli, cm6.signals
cm6.signals.Signals.listen = lambda self: sys.exit(f"loaded: {sorted({'numpy', 'torch'} & set(sys.modules))}")
cm6.cli.main(["train"])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == "loaded: []\n"


def test_train_under_torchrun_gives_the_trainers_result(light, light_reference):
    with WarmJob(["train", *light.arguments()], flags=["--standalone", "-m"], script=Path("cm6")) as job:
        assert job.wait() == 0, job.output
    assert light.result == light_reference.result
