"""Any named arrays become a curriculum whose rows reach the task as they were stored."""

import random
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from cm6 import Task, UserError, fit, prepare_arrays
from cm6.data.gate import open_verified
from cm6.data.passes import shuffled
from cm6.store.checkpoint import read_checkpoint
from tests.api.tasks import Plain, some_arrays
from tests.harness import Tamper, contents

TYPES = ["?", "i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "f2", ">f4", "f8", "c8", "c16"]


def test_rows_of_every_type_shape_and_memory_order_reach_the_task_unchanged(tmp_path):
    rng, seen = np.random.default_rng(0), []
    given = {f"a{n}": (rng.random((11, *(2, 3)[: n % 3])) * 100).astype(dtype) for n, dtype in enumerate(TYPES)}
    given |= {
        "fortran": np.asfortranarray(rng.random((11, 4, 2))),
        "list": list(range(11)),
        "tensor": torch.ones(11, 2),
    }

    class Spy(Task):
        def __init__(self, data):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            assert (data.shapes["fortran"], data.dtypes["a3"]) == ((4, 2), "int16")

        def forward(self, batch):
            seen.append(batch)
            return self.weight * batch["list"]

    prepare_arrays(given, tmp_path / "data")
    fit(Spy, tmp_path / "data", tmp_path / "run", {"train.micro_batch": 3, "run.device": "cpu"})
    assert {int(row) for batch in seen for row in batch["list"]} == set(range(11))
    for batch in seen:
        for name, array in given.items():
            expected = np.asarray(array)[batch["list"].numpy()]
            assert batch[name].numpy().dtype.name == expected.dtype.name
            np.testing.assert_array_equal(batch[name].numpy(), expected)


def test_a_dict_an_npz_and_a_folder_give_the_same_curriculum(cm6, tmp_path):
    rows, held_out = some_arrays(30), some_arrays(5, seed=1)
    (tmp_path / "folder").mkdir()
    for name, array in rows.items():
        np.save(tmp_path / "folder" / name, array)
    (tmp_path / "folder/._label.npy").write_bytes(b"left by macOS")
    np.savez_compressed(tmp_path / "rows.npz", **dict(reversed(rows.items())))
    np.savez(tmp_path / "held out.npz", **held_out)
    prepare_arrays(rows, str(tmp_path / "dict"), validation=held_out, passes=2, seed=3)
    for source in ("folder", "rows.npz"):
        out, flags = tmp_path / f"from {source}", ("--validation", tmp_path / "held out.npz", "--passes=2", "--seed=3")
        report = cm6("prepare", "arrays", tmp_path / source, "--out", out, *flags, "--json")
        assert report == {"states": 30, "validation_states": 5, "schedule_entries": 60}
        assert open_verified(out).manifest.hashes() == open_verified(tmp_path / "dict").manifest.hashes()


@pytest.mark.parametrize("seed", range(20))
def test_each_pass_shows_each_state_once_in_a_fresh_order_and_more_passes_move_nothing(tmp_path, seed):
    rng = random.Random(seed)
    states, passes = rng.choice([1, 2, 17, 64, 65, 300]), rng.choice([1, 2, 2.5, 7])
    for name, count in (("few", passes), ("many", 20)):
        prepare_arrays({"x": np.arange(states)}, tmp_path / name, passes=count, seed=seed)
    few, many = (open_verified(tmp_path / name).schedule for name in ("few", "many"))
    assert few.tolist() == many[: round(passes * states)].tolist()
    by_pass = many.reshape(20, states)
    assert (np.sort(by_pass["record"], axis=1) == np.arange(states)).all()
    assert (by_pass["ordinal"] == np.arange(20)[:, None]).all()
    assert len(np.unique(by_pass["record"], axis=0)) == {1: 1, 2: 2}.get(states, 20)


def test_the_order_is_the_recorded_one_and_follows_the_length_and_the_seed_alone(tmp_path):
    def order(name, first=0, **options):
        prepare_arrays({"x": np.arange(first, first + 6, dtype="u1")}, tmp_path / name, passes=2, **options)
        return open_verified(tmp_path / name).schedule["record"].tolist()

    plain = order("plain")
    assert plain == [2, 4, 1, 0, 3, 5, 1, 0, 5, 4, 3, 2]
    assert order("seed", seed=1)[:6] != plain[:6]
    assert order("content", first=1) == plain
    assert order("validation", validation={"x": np.zeros(2, "u1")}) == plain


@pytest.mark.parametrize("passes", [256, 600])
def test_many_passes_are_counted_through_a_pause(cm6, tmp_path, passes):
    prepare_arrays(some_arrays(3), tmp_path / "data", passes=passes)
    for stop in (1, None):
        settings = {"train.micro_batch": passes // 2, "run.device": "cpu", "run.stop_after_step": stop}
        run = fit(Plain, tmp_path / "data", tmp_path / "run", settings)
    assert (run.exposures()["showing"] == np.arange(passes).repeat(3)).all()
    assert read_checkpoint(run.path / "checkpoints/step-00000003.pt")["exposures"]["counts"].tolist() == [passes] * 3
    assert cm6("verify", run.path, "--trust-code", "--json")["status"] == "PASS"
    assert len(cm6("inspect", run.path, "--html", tmp_path / "page.html").splitlines()) < 100


def test_the_shuffle_favours_no_place():
    counts = Counter(pair for key in range(2000) for pair in enumerate(shuffled(np.arange(5), 5, str(key)).tolist()))
    assert len(counts) == 25
    assert 330 < min(counts.values()) <= max(counts.values()) < 470


def test_preparing_the_same_again_is_fine_and_anything_else_is_refused(tmp_path):
    prepare_arrays(some_arrays(9), tmp_path / "data")
    before = contents(tmp_path)
    prepare_arrays(some_arrays(9), tmp_path / "data")
    for out, options in ((tmp_path / "data", {"passes": 2}), (tmp_path / "data/manifest.json", {}), (tmp_path, {})):
        with pytest.raises(UserError, match="already exists"):
            prepare_arrays(some_arrays(9), out, **options)
    assert contents(tmp_path) == before


X = np.zeros((4, 2))
BAD = {
    "x has 4 rows and y has 3": ({"x": X, "y": np.zeros(3)}, {}),
    "x in the training data holds Python objects": ({"x": np.array([{}, 1])}, {}),
    "holds <U1": ({"x": ["a", "b"]}, {}),
    "is not an array": ({"x": [[1], [1, 2]]}, {}),
    "has masked values": ({"x": np.ma.masked_equal([1, 2], 2)}, {}),
    r"has the shape \(\)": ({"x": X, "classes": 10}, {}),
    "have no samples": ({"x": X[:0]}, {}),
    "has no arrays": ({}, {}),
    "as arrays by name": (X, {}),
    "can't name a file": ({"../x": X}, {}),
    "y is missing in the validation data": ({"x": X, "y": X}, {"validation": {"x": X}}),
    "x is float32 with rows .* and float64 with": ({"x": X}, {"validation": {"x": X.astype("f4")}}),
    "at most 1,000,000, not 1000001": ({"x": X}, {"passes": 10**6 + 1}),
    "must give a schedule of 1 to": ({"x": X}, {"passes": 0.01}),
    "not nan": ({"x": X}, {"passes": float("nan")}),
    "--seed must be": ({"x": X}, {"seed": -1}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arrays_are_named_and_leave_nothing(tmp_path, message):
    with pytest.raises(UserError, match=message):
        prepare_arrays(BAD[message][0], tmp_path / "data", **BAD[message][1])
    assert not list(tmp_path.iterdir())


def test_nan_is_data(cm6, tmp_path):
    class Filling(Plain):
        def forward(self, batch):
            return super().forward(batch | {"image": batch["image"].nan_to_num()})

    rows, filled = some_arrays(20), some_arrays(20)
    rows["image"][::3, 0, 0], filled["image"][::3, 0, 0] = np.nan, 0
    prepare_arrays(rows, tmp_path / "data")
    assert cm6("audit", tmp_path / "data", "--json")["status"] == "PASS"
    runs = (
        fit(Filling, tmp_path / "data", tmp_path / "a"),
        fit(Filling, rows, tmp_path / "b"),
        fit(Plain, filled, tmp_path / "c"),
    )
    assert len({run.results["final_state_sha256"] for run in runs}) == 1


def test_a_table_is_named_with_a_line_that_loads_it(cm6, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's.csv").write_text("name,age,label\nAda,36,1\nAlan,,0\n")
    what, line = cm6("prepare", "arrays", "it's.csv", "--out=data", status=2).splitlines()
    assert "is a CSV table" in what
    exec(line.strip(), {"cm6": sys.modules["cm6"], "pandas": pytest.importorskip("pandas")})
    np.testing.assert_equal(open_verified(tmp_path / "data/table").training, {"age": [36, np.nan], "label": [1, 0]})


def test_a_file_of_pickled_objects_is_not_loaded(cm6, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.array([{}, 1]))
    assert "is pickled objects" in cm6("prepare", "arrays", tmp_path / "rows.npz", "--out", tmp_path / "out", status=2)


DAMAGE = {
    "has a sample twice": lambda files: files.schedule["record"].put(12, files.schedule["record"][13]),
    "entry 3 has an ordinal": lambda files: files.schedule["ordinal"].put(3, 1),
    "place 4 in the schedule names a sample that doesn't exist": lambda files: files.schedule["record"].put(4, 10),
    "20 places are not 3 epochs": lambda files: files.manifest.update(passes=3),
    "train.label.npy is int64": lambda files: files.manifest["rows"]["arrays"]["label"].update(dtype="int32"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_audit_finds_a_curriculum_that_was_broken_on_purpose(cm6, tmp_path, message):
    prepare_arrays(some_arrays(10), tmp_path / "data", passes=2)
    files = Tamper(tmp_path / "data")
    DAMAGE[message](files)
    files.reseal()
    assert message in cm6("audit", files.folder, status=1)
