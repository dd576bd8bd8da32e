import pytest

from cm6.train import main
from tests.api.conftest import TASKS
from tests.harness import Run
from tests.mix.parts import by_passes, mixed, part


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    """15 steps over two parts, with dropout. It keeps every third, and its decay takes the last three."""
    folder = tmp_path_factory.mktemp("parent")
    parts = {part(folder / "a", 160, 1, held_out=20): 1, part(folder / "b", 38, 2): 2}
    settings = f"model.kind={TASKS}:Awkward", "run.checkpoint_every=3", "train.decay_fraction=0.2"
    return Run(folder / "run", mixed(folder / "mix", by_passes(parts)), settings).train()


@pytest.fixture
def branch_of(cm6, tmp_path):
    """Branch a run, train the branch as its report says, and return it with the report."""

    def branch(run, *flags, name="branch", train=True):
        report = cm6("branch", run.path, "--out", tmp_path / name, *flags, "--json")
        assert not train or main(["--config", report["config"]]) == 0
        return Run(tmp_path / name, run.data), report

    return branch


@pytest.fixture
def listing(tmp_path):
    def write(ids, name="ids.txt"):
        (tmp_path / name).write_text("".join(f"{state}\n" for state in ids))
        return tmp_path / name

    return write
