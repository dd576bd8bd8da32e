"""Absurd sizes get one line, and so does a lack of memory."""

import os
import re
import resource
import sys
from pathlib import Path

import pytest

from benchmarks.warm import WARM
from cm6.config.loading import load_config
from cm6.config.settings import Config
from cm6.errors import UserError
from cm6.train import main

NUMBERS = [key for key, value in Config().flat().items() if type(value) in (int, float)]
HARMLESS = ("train.seed", "train.warmup_steps", "train.without_from", "run.log_every", "run.keep_last", "_every")


@pytest.mark.parametrize("key", [*NUMBERS, "model.loops", "train.max_steps", "run.checkpoint_minutes"])
def test_every_number_has_a_limit(key):
    for value in ("1e39", "9" * 5000, "-1e39", *(() if key.endswith((*HARMLESS, "max_steps", "norm")) else ("1e9",))):
        with pytest.raises(UserError, match=re.escape(f"{key} can't be")):
            load_config(None, [f"{key}={value}"])


@pytest.mark.parametrize(
    "settings",
    ["model.width=8192 model.layers=64", "train.lanes=4096 train.micro_batch=8192", "run.deadline=99999999d"],
)
def test_so_has_what_they_give_together(settings):
    with pytest.raises(UserError, match=r"limit is|thousand years"):
        load_config(None, settings.split())


def test_the_largest_of_the_harmless_ones_train(run):
    largest = [f"{key}={2**63 - 1}" for key in NUMBERS if key.endswith(HARMLESS)]
    assert run.train(*largest, "train.clip_norm=1e38", "train.max_steps=2").state == ("finished", 2)


def train_in_little_memory(arguments, errors):
    """The process may take 300 MB more than it has."""
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    limit = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + 300_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    sys.exit(main(arguments))


@pytest.mark.parametrize("setting", ["model.width=32768 model.layers=1", "train.micro_batch=1048576"])
def test_a_lack_of_memory_is_one_line_that_says_what_to_lower(run, setting, tmp_path):
    process = WARM.Process(target=train_in_little_memory, args=(run.arguments(*setting.split()), tmp_path / "errors"))
    process.start()
    process.join()
    assert re.fullmatch(
        r"cm6: error: Rank 0 ran out of memory\. Lower train\.micro_batch.*\n", (tmp_path / "errors").read_text()
    )
    assert process.exitcode == 1
