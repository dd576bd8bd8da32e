import itertools

import pytest

import cm6
from benchmarks.job import CHECKOUT
from tests.api.tasks import some_arrays
from tests.harness import FOUR_LANES, Run

TASKS = CHECKOUT / "tests/api/tasks.py"


@pytest.fixture(scope="session")
def arrays(tmp_path_factory):
    """Three passes over 50 rows: ten steps of 16, of which the last leaves two lanes empty. No test changes it."""
    folder = tmp_path_factory.mktemp("arrays") / "data"
    cm6.prepare_arrays(some_arrays(50), folder, validation=some_arrays(10, seed=1), passes=3)
    return folder


@pytest.fixture
def run_of(arrays, tmp_path):
    numbers = itertools.count(1)
    return lambda name, *settings: Run(
        tmp_path / f"run {next(numbers)}", arrays, (f"model.kind={TASKS}:{name}", *FOUR_LANES, *settings)
    )
