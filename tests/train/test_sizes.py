"""Absurd sizes get one line, and so does a lack of memory."""

import re
import resource
import subprocess
import sys

import pytest

from benchmarks.job import CHECKOUT
from cm6.config.loading import load_config
from cm6.config.settings import Config
from cm6.errors import UserError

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


@pytest.mark.parametrize("setting", ["model.width=32768 model.layers=1", "train.micro_batch=1048576"])
def test_a_lack_of_memory_is_one_line_that_says_what_to_lower(run, setting):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    command = [sys.executable, CHECKOUT / "train.py", *run.arguments(*setting.split())]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert re.fullmatch(r"cm6: error: Rank 0 ran out of memory\. Lower train\.micro_batch.*\n", done.stderr)
    assert done.returncode == 1
