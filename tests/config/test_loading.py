import re

import pytest

from benchmarks.job import CHECKOUT
from cm6.config.loading import SHIPPED, config_text, load_config
from cm6.config.settings import Config
from cm6.config.values import deadline_time
from cm6.errors import UserError

CLEAN = "model:\n  width: 32\ntrain:\n  lr: 1e-3\n  max_steps: 1e4\nrun:\n  deadline: 1:30:00\n  dir: runs/été\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_exponents_are_numbers_and_clock_times_are_durations(load):
    config = load(CLEAN)
    assert (config.train.lr, config.train.max_steps, deadline_time(config.run.deadline, now=0)) == (0.001, 10000, 5400)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip(),
        "---\n" + CLEAN.replace("1e-3", '"0.001"  # quoted'),
        "model.width: 32\n" + CLEAN.split("\n", 2)[2],
    ],
    ids=["Notepad", "PowerShell", "no final newline", "quotes and comments", "dotted key"],
)
def test_a_file_as_people_save_it_reads_the_same(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  micro_bach: 4\n", "line 2: unknown key train.micro_bach. Did you mean train.micro_batch?"),
        ("train:\n  dropout: 0.1\n", "Did you mean model.dropout?"),
        ("trian:\n  lr: 1\n", "Did you mean train?"),
        ("train:\n  lr: 1\n  lr: 2\n", "line 3: lr is repeated"),
        ("train:\n  lr: 1\ntrain:\n  seed: 2\n", "line 3: train is repeated"),
        ("train:\n  lr: nan\n", "train.lr can't be 'nan'"),
        ("train:\n  lr: 0,001\n", "train.lr can't be '0,001'"),
        ("train:\n  seed: 1.5\n", "train.seed can't be 1.5"),
        ("train:\n  seed:\n", "train.seed can't be empty"),
        ("run:\n  deadline: 1:30\n", "expected a duration"),
        ("run:\n  deadline: 2027-02-30T10:00\n", "day is out of range"),
        ("model:\n  width: 30\n", "model.width (30) must be a multiple of model.heads (8)"),
        ("train:\n\tlr: 1\n", "Indent with spaces"),
        ("train:\n  lr:\n    seed: 1\n", "takes a value, not further keys"),
        ("train:\n  cuda_graphs: true\n", "train.cuda_graphs needs train.compile=true"),
        ("# nothing\n", "is empty"),
        (CLEAN.encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text)


def test_overrides_apply_in_order_and_can_clear_a_setting(load):
    config = load(CLEAN, "train.lr=1", "train.lr=2e-2", "run.deadline=", "run.keep_steps=[5, 1e2]")
    assert (config.train.lr, config.run.deadline, config.run.keep_steps) == (0.02, None, (5, 100))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load_by_name_and_survive_being_written_out(path, load):
    config = load_config(path.stem, ["run.deadline=1:30:00", "run.stage_dir=/tmp/a: b #c"])
    assert load(config_text(config)) == config


def test_the_manual_gives_every_setting_with_its_default():
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (.*?) \|.*\|$", (CHECKOUT / "docs/configuration.md").read_text(), re.M)
    assert sorted(key for key, _ in rows) == sorted(Config().flat())
    assert load_config(None, [f"{key}={default.strip('`')}" for key, default in rows]) == Config()
