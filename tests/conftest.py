import functools
import gc
import itertools
import json
import os
import shutil

import pytest
import torch

from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import Recipe
from cm6.cli import main
from cm6.data.manifest import read_manifest, write_manifest
from cm6.text.prepare import prepare_tokens
from tests.harness import STATES, Run

os.environ["HF_HUB_OFFLINE"] = "1"

# They wait longest for each of their tests, so the workers start with them.
FIRST = "test_slurm.py", "test_project.py", "test_exactness.py", "test_stopping.py", "test_saving.py"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)
    gc.freeze()  # What is imported stays, and each collection would go through it.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def games(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated") / "games"
    generate(folder, 30, seed=0)
    return folder


@pytest.fixture(scope="session")
def data(games):
    """A small curriculum. No test changes it."""
    limits = {"max_states": STATES, "validation_share": 0.2, "validation_states": 30}
    prepare_chess(Recipe([games / "games.pgn"], book=[games / "book.tsv"], **limits), games.parent / "data")
    return games.parent / "data"


@pytest.fixture
def own_data(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture(scope="session")
def reference(data):
    """A run that nothing disturbed. No test changes it."""
    return Run(data.parent / "reference", data, ("run.probe_every=500",)).train()


@pytest.fixture(scope="session")
def trained(games):
    """A run of each kind of model that has learned enough to prefer some moves, on a curriculum with more theory."""
    data = games.parent / "larger"
    prepare_chess(Recipe([games / "games.pgn"], book=[games / "book.tsv"], validation_share=0.2), data)
    settings = "train.micro_batch=16", "train.lanes=1", "train.lr=0.02", "run.checkpoint_every=50", "run.probe_every=25"
    return functools.cache(
        lambda kind="board": Run(games.parent / kind, data, (*settings, f"model.kind={kind}", "model.layers=2")).train()
    )


@pytest.fixture(scope="session")
def text_data(games):
    (games.parent / "rhyme.txt").write_text("one two, buckle my shoe;\nthree four, knock at the door.\n" * 30)
    prepare_tokens(games.parent / "rhyme.txt", games.parent / "text", block_size=8, stride=3)
    # Training has all of its validation windows, and the tests want them scored.
    manifest = read_manifest(games.parent / "text")
    write_manifest(games.parent / "text", manifest.model_copy(update={"validation_in_training": None}))
    return games.parent / "text"


@pytest.fixture
def new_run(data, tmp_path):
    numbers = itertools.count(1)
    return lambda *settings: Run(tmp_path / f"run {next(numbers)}", data, settings)


@pytest.fixture
def run(new_run):
    return new_run()


@pytest.fixture
def cm6(capsys):
    """Run the cm6 command, check its exit status, and return its report, its text or its error."""

    def command(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return command
