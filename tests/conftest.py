import fcntl
import gc
import itertools
import json
import os
import shutil
from functools import partial

import pytest
import torch

from benchmarks.warm import PRELOADED, WARM
from cm6 import parallel, prepare_arrays
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import Recipe
from cm6.cli import main
from cm6.data.manifest import read_manifest, write_manifest
from cm6.text.tokens import prepare_tokens
from tests.api.tasks import some_arrays
from tests.harness import ENTRIES, LIGHT, STATES, Run

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A pool of them would each import torch.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Otherwise it compiles and loads a trial for each set of instructions.
parallel.core_count = lambda: 1  # Each worker would load numba's code again. Tests of workers ask for them.
parallel.FRESH = WARM
os.fsync = os.fstat  # No test cuts the power, and a launch syncs dozens of files. Other processes really sync.
WARM.set_forkserver_preload(["cm6.text.hf", "transformers.modeling_utils", *PRELOADED])

# They take longest, so the workers start with them, and no worker is left with one at the end.
FIRST = {f"test_{name}.py" for name in ("slurm", "project", "sharding", "exactness", "stopping", "start", "released")}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)
    gc.freeze()  # What is imported stays, and each collection would go through it.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """Each `cm6.fit` collects garbage, which would take longer with every library that a test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that the first worker to ask for makes for all. No test changes it."""
    own = tmp_path_factory.getbasetemp()
    (root := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared").mkdir(exist_ok=True)

    def folder(name, make):
        with (root / f"{name}.lock").open("ab") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not (made := root / f"{name}.made").exists():
                make(root / name)
                made.touch()
        return root / name

    return folder


@pytest.fixture(scope="session")
def games(shared):
    return shared("games", lambda out: generate(out, 30, seed=0))


@pytest.fixture(scope="session")
def data(shared, games):
    limits = {"max_states": STATES, "validation_share": 0.2, "validation_states": 30}
    return shared("data", partial(prepare_chess, Recipe([games / "games.pgn"], book=[games / "book.tsv"], **limits)))


@pytest.fixture
def own_data(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture(scope="session")
def shared_run(shared):
    return lambda name, *fields: Run(shared(name, lambda path: Run(path, *fields).train()), *fields)


@pytest.fixture(scope="session")
def reference(shared_run, data):
    """A run that nothing disturbed."""
    return shared_run("reference", data, ("run.probe_every=500",))


@pytest.fixture(scope="session")
def trained(shared, shared_run, games):
    """A run of each kind of model that has learned enough to prefer some moves, on a curriculum with more theory."""
    recipe = Recipe([games / "games.pgn"], book=[games / "book.tsv"], validation_share=0.2)
    data = shared("larger", partial(prepare_chess, recipe))
    settings = "train.micro_batch=16", "train.lanes=1", "train.lr=0.02", "run.checkpoint_every=50", "run.probe_every=25"
    return lambda kind="board": shared_run(kind, data, (*settings, f"model.kind={kind}", "model.layers=2"))


@pytest.fixture(scope="session")
def text_data(shared):
    def make(out):
        out.with_name("rhyme.txt").write_text("one two, buckle my shoe;\nthree four, knock at the door.\n" * 30)
        prepare_tokens(out.with_name("rhyme.txt"), out, block_size=8, stride=3)
        # Training has all of its validation windows, and the tests want them scored.
        write_manifest(out, read_manifest(out).model_copy(update={"validation_in_training": None}))

    return shared("text", make)


@pytest.fixture
def new_run(data, tmp_path):
    numbers = itertools.count(1)
    return lambda *settings: Run(tmp_path / f"run {next(numbers)}", data, settings)


@pytest.fixture
def run(new_run):
    return new_run()


@pytest.fixture(scope="session")
def light_data(shared):
    """As many entries as `data` has. This and the next three stand in for chess where any task would do."""
    rows, held_out = some_arrays(ENTRIES // 2), some_arrays(10, seed=1)
    return shared("light data", lambda out: prepare_arrays(rows, out, validation=held_out, passes=2))


@pytest.fixture(scope="session")
def light_reference(shared_run, light_data):
    return shared_run("light reference", light_data, (LIGHT,))


@pytest.fixture
def new_light(light_data, tmp_path):
    numbers = itertools.count(1)
    return lambda *settings: Run(tmp_path / f"light {next(numbers)}", light_data, (LIGHT, *settings))


@pytest.fixture
def light(new_light):
    return new_light()


@pytest.fixture
def cm6(capsys):
    """Run the cm6 command, check its exit status, and return its report, its text or its error."""

    def command(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return command
