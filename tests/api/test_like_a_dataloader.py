"""A Dataset that works under a DataLoader gives cm6 the same items."""

import functools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, StackDataset, Subset, default_collate, get_worker_info

from cm6 import RunFailure, UserError
from cm6.feed.own_generators import own_generators
from tests.api.lines import Rows, fit_line, some_rows, weights_of

ROWS = some_rows()
SCRIPTS_GENERATOR = np.random.default_rng(0)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return weights_of(fit_line(Rows(ROWS), tmp_path_factory.mktemp("plain")))


class Records(Rows):
    """It reads from one position in a file, and waits so that another reader of that position would get between."""

    def __init__(self, path, at_once):
        super().__init__(ROWS)
        self.path, self.file = path, path.open("rb", buffering=0) if at_once else None

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb", buffering=0)
        self.file.seek(16 * index)
        time.sleep(0.001)
        return np.frombuffer(self.file.read(16), "float32").copy()


@pytest.mark.parametrize("at_once", [False, True], ids=["on first use", "in __init__"])
def test_workers_read_the_right_rows_of_a_file_whenever_it_was_opened(expected, tmp_path, at_once):
    np.tile(ROWS, (2, 1)).tofile(path := tmp_path / "rows.bin")
    assert weights_of(fit_line(Records(path, at_once), tmp_path / "run", {"run.workers": 2})) == expected


def test_with_workers_only_they_ask_for_items_and_each_knows_the_users_dataset(expected, tmp_path):
    class OnlyInWorkers(Rows):
        def __getitem__(self, index):
            assert get_worker_info().dataset is self
            return self.rows[index]

    run = fit_line(OnlyInWorkers(ROWS), tmp_path, {"run.workers": 1}, validation=OnlyInWorkers(-ROWS[:3]))
    assert weights_of(run) == expected
    assert run.verify()["status"] == "PASS"
    assert run.evaluate()["loss"] == pytest.approx(run.results["metrics"]["validation"]["all"]["loss"])


class OnlyBatches(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitems__(self, indexes):
        return [ROWS[index] for index in indexes]


class ReadyBatches(Rows):
    def __getitems__(self, indexes):
        return torch.from_numpy(self.rows[indexes])


class Centred(Rows):
    def __getitems__(self, indexes):
        return list(self.rows[indexes] - self.rows[indexes].mean(0))


@pytest.mark.parametrize(
    ("data", "collate"),
    [
        (OnlyBatches(), None),
        (Subset(OnlyBatches(), range(32)), None),
        (StackDataset(OnlyBatches(), Rows(ROWS)), None),
        (ReadyBatches(ROWS), lambda batch: batch),
    ],
    ids=["alone", "subset", "stack", "ready"],
)
def test_a_dataset_may_fetch_a_batch_at_a_time(expected, tmp_path, data, collate):
    assert weights_of(fit_line(data, tmp_path, collate=collate)) == expected


def test_getitems_gets_a_lanes_batch_whole_as_under_a_dataloader(tmp_path):
    run = fit_line(Centred(ROWS), tmp_path)
    fed, model = run.exposures(), run.model(step=0)
    batches = DataLoader(Centred(ROWS), batch_sampler=fed["state"][:8].reshape(2, 4).tolist())
    assert torch.cat([model(batch) for batch in batches]).tolist() == pytest.approx(fed["loss"][:8].tolist())


def test_a_batch_that_fails_to_load_is_named(tmp_path):
    class Failing(Rows):
        def __getitems__(self, indexes):
            return self.rows[np.array(indexes) + 1]

    with pytest.raises(RunFailure, match=r"Loading sample .*\b31\b.* failed: IndexError"):
        fit_line(Failing(ROWS), tmp_path)


class Pipeline:
    """Like those of albumentations: its generators are seeded by the system, and its transforms share them."""

    def __init__(self):
        self.generator, self.python = np.random.default_rng(), random.Random()
        self.transforms = [
            functools.partial(lambda generator: generator.normal(), self.generator),
            self.python.random,
            functools.partial(np.random.RandomState().normal, 0),
            (lambda generator: lambda: torch.rand((), generator=generator).item())(torch.Generator()),
        ]

    def __call__(self):
        return np.float32([transform() for transform in self.transforms])


class Jittered(Rows):
    def __init__(self, noise):
        super().__init__(ROWS)
        self.noise = noise

    def __getitem__(self, index):
        return self.rows[index] + self.noise()


class WithWorkersSeed(Rows):
    generator = None

    def __getitem__(self, index):
        info = get_worker_info()
        self.generator = self.generator or np.random.default_rng(info.seed if info else None)
        return self.rows[index] + np.float32(self.generator.normal())


OWN_GENERATORS = {
    "in a pipeline": lambda: Jittered(Pipeline()),
    "in a global": lambda: Jittered(lambda: np.float32(SCRIPTS_GENERATOR.normal())),
    "made on first use": lambda: WithWorkersSeed(ROWS),
}


@pytest.mark.parametrize("kind", OWN_GENERATORS)
def test_a_datasets_own_generators_repeat_through_a_pause_and_with_other_workers(tmp_path, kind):
    make, before = OWN_GENERATORS[kind], SCRIPTS_GENERATOR.bit_generator.state
    straight = fit_line(make(), tmp_path / "straight", {"train.lr": 1e-30}, passes=2)
    fit_line(make(), tmp_path / "paused", {"train.lr": 1e-30, "run.workers": 2, "run.stop_after_step": 3}, passes=2)
    losses = fit_line(make(), tmp_path / "paused", {"run.workers": 0}, passes=2).exposures()["loss"]
    assert losses.tolist() == straight.exposures()["loss"].tolist()
    assert len(set(losses.tolist())) == 2 * len(ROWS)  # The weights stand still, so each pass has drawn anew.
    assert SCRIPTS_GENERATOR.bit_generator.state == before


def test_the_global_generators_and_a_librarys_own_are_not_taken_for_the_datasets():
    holder = [random.random, np.random.rand, torch.default_generator, random.SystemRandom(), random.shuffle, np]
    assert own_generators(holder) == []
    assert len(own_generators(Jittered(Pipeline()))) == 4


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_randomness_that_cannot_be_seeded_is_refused_before_the_first_step(tmp_path, workers):
    draws = iter(some_rows(10_000))  # Each worker begins with the same ones.
    with pytest.raises(UserError, match=r"Asked twice.*seed it at the start of __getitem__"):
        fit_line(Subset(Jittered(lambda: next(draws)), range(4)), tmp_path / "run", {"run.workers": workers})
    assert not list(tmp_path.iterdir())


class Damaged(Rows):
    def __getitem__(self, index):
        return None if index == 21 else self.rows[index]


def without_none(items):
    return default_collate([item for item in items if item is not None])


def test_an_item_that_collate_drops_is_named_and_can_be_withheld(tmp_path):
    with pytest.raises(RunFailure, match=r"gives None for sample 21, .*train\.without"):
        fit_line(Damaged(ROWS), tmp_path / "first", collate=without_none)
    (listed := tmp_path / "damaged.txt").write_text("21\n")
    damaged, sound = (
        fit_line(kind(ROWS), tmp_path / kind.__name__, {"train.without": listed}, collate=without_none)
        for kind in (Damaged, Rows)
    )
    assert weights_of(damaged) == weights_of(sound)


def test_a_collate_function_may_put_something_in_place_of_none(tmp_path):
    def with_stand_in(items):
        return default_collate([ROWS[21] if item is None else item for item in items])

    assert fit_line(Damaged(ROWS), tmp_path, collate=with_stand_in).results["steps"] == 4


def test_a_dataframe_may_hold_a_vector_in_each_cell(expected, tmp_path):
    pandas = pytest.importorskip("pandas")
    assert weights_of(fit_line(pandas.DataFrame({"x": list(ROWS)}), tmp_path / "run")) == expected
    with pytest.raises(UserError, match="x in data is not an array"):
        fit_line(pandas.DataFrame({"x": [ROWS[0], ROWS[1, :2]]}), tmp_path / "ragged")
