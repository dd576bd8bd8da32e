import gc
import os
import weakref
from pathlib import Path

import pytest

from cm6 import fit
from cm6.parallel import worker_processes
from tests.api import tasks
from tests.mix.parts import part


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def test_a_worker_leaves_its_parents_garbage_alone(no_collections, tmp_path):
    garbage = type("Cycle", (), {})()
    garbage.itself = garbage
    weakref.finalize(garbage, lambda: (tmp_path / str(os.getpid())).touch())
    del garbage
    with worker_processes(2) as workers:
        list(workers.run([gc.collect]))
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_fit_leaves_no_process_group_for_a_fork_to_collect(no_collections, tmp_path):
    def threads():
        return [path.read_text() for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]

    gc.collect()
    before = threads()
    fit(tasks.Plain, part(tmp_path / "data", 20), tmp_path / "run", {"run.device": "cpu"})
    assert len(threads()) <= len(before)
