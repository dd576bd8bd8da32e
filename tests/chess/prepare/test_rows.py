import re

import numpy as np
import pytest

from cm6.chess.prepare.rows import prepare_rows
from cm6.data.gate import open_verified
from cm6.errors import UserError
from tests.chess.prepare.own_rows import random_rows, some_rows, write_composite
from tests.chess.test_schedule import VECTORS
from tests.harness import Run, contents, spied


@pytest.fixture
def prepare(cm6, tmp_path):
    def prepare(arrays, *flags, status=0):
        np.savez(tmp_path / "rows.npz", **arrays)
        answer = cm6(
            "prepare", "rows", tmp_path / "rows.npz", "--out", tmp_path / "out", "--json", *flags, status=status
        )
        assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ([] if status else ["out"])
        return answer

    return prepare


@pytest.mark.parametrize("case", [case for case in VECTORS if "entries" in case], ids=lambda case: case["name"])
def test_ids_stay_as_given_so_the_schedule_is_the_reference(prepare, tmp_path, case):
    arrays = random_rows(case["source"], case["kind"], case["tie_counts"])
    prepare(arrays, "--seed", case["seed"])
    curriculum = open_verified(tmp_path / "out")
    assert curriculum.manifest.schedule_sha256 == case["sha256"]
    assert case["summary"].items() < curriculum.manifest.model_dump().items()
    np.testing.assert_equal({name: getattr(curriculum, name) for name in arrays}, arrays)


def test_any_integer_type_and_any_container_give_the_same_arrays(tmp_path):
    arrays = some_rows()
    (tmp_path / "folder").mkdir()
    types = {"x": ">i4", "y": "i1", "source": bool, "offsets": "u1", "ties": "u8"}
    for name, array in arrays.items():
        np.save(tmp_path / f"folder/{name}.npy", np.asfortranarray(array.astype(types.get(name, "i2"))))
    np.savez_compressed(tmp_path / "rows.npz", **arrays, notes=np.array([{"ignored": True}]))
    lists = {name: array.tolist() for name, array in arrays.items()}
    for number, given in enumerate([arrays, lists, tmp_path / "folder", str(tmp_path / "rows.npz")]):
        prepare_rows(given, tmp_path / str(number))
        assert (
            open_verified(tmp_path / str(number)).manifest.hashes() == open_verified(tmp_path / "0").manifest.hashes()
        )


def test_repeated_contexts_are_reported_and_kept_and_the_vocabulary_is_the_datas(prepare):
    arrays = some_rows()
    arrays["x"][[5, 7], :120] = arrays["x"][3, :120]
    arrays |= {"val_x": arrays["x"][:4].copy(), "val_y": arrays["y"][:4]}
    arrays["val_x"][0, 9] = 7000
    report = prepare(arrays)
    assert (report["states"], report["repeated_contexts"], report["validation_in_training"]) == (100, 2, 3)
    assert report["vocabulary"] == 7001


def changed(name, where, value):
    def change(arrays):
        arrays[name][where] = value

    return change


def replaced(name, make):
    return lambda arrays: arrays.update({name: make(arrays.get(name))})


def too_many_ties(arrays):
    arrays.update(random_rows([0, 1, 0], [0, 0, 1], [1, 1, 65536]))


REFUSALS = {
    "There are no samples": lambda arrays: arrays.update({name: array[:0] for name, array in arrays.items()}),
    "The array phase is missing": lambda arrays: arrays.pop("phase"),
    "The array val_y is missing": replaced("val_x", lambda _: np.zeros((1, 122), int)),
    r"kind in \S+ is pickled": replaced("kind", lambda kind: kind.astype(object)),
    "x holds float64": replaced("x", lambda x: x * 1.0),
    r"x has the shape \(100, 120\)": replaced("x", lambda x: x[:, :120]),
    r"offsets has the shape \(100,\). For 100 samples it must be \(101,\)": replaced("offsets", lambda at: at[:-1]),
    "offsets starts at 1": replaced("offsets", lambda at: at + 1),
    "offsets ends at": replaced("ties", lambda ties: ties[:-1]),
    r"have 39 and 41 ordinary \(not theory\) positions": changed("source", 4, 1),
    "Sample 6 has the unknown kind 3": changed("kind", [6, 7], 3),
    "Sample 6 has the unknown phase -1": changed("phase", 6, -1),
    "Sample 6 has the unknown source 256": changed("source", 6, 256),
    "Sample 3 has 0 ties": changed("offsets", 4, 3),
    "Sample 2 has 65,536 ties": too_many_ties,
    "ordinary sample 8 has several targets": changed("kind", [8, 9], 0),
    "sample 5 has a target out of range": changed("y", (5, 2), 63),
    "sample 8 has a tie out of range": changed("ties", (10, 0), 64),
    "Sample 8 has a value out of range in ties": changed("ties", (10, 0), 65536),
    "Sample 5 has a value out of range in x": changed("x", (5, 2), -1),
    r"sample 5: x\[120:122\] is not y\[0:2\]": changed("x", (5, 120), 64),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arrays_are_refused_by_their_first_bad_state_and_leave_no_folder(prepare, message):
    arrays = some_rows()
    REFUSALS[message](arrays)
    assert re.search(message, prepare(arrays, status=2))


def test_a_ceiling_names_the_first_state_past_it(prepare):
    assert "Sample 99 is past the limit of 99 samples" in prepare(some_rows(), "--max-slots", 12299, status=2)
    assert "Sample 18 is past the limit of 2 theory" in prepare(some_rows(), "--max-theory-slots", 246, status=2)
    assert prepare(some_rows(), "--max-slots", 12300)["states"] == 100


def test_files_that_are_pickled_or_damaged_are_refused(tmp_path):
    def refused(path, message):
        with pytest.raises(UserError, match=message):
            prepare_rows(path, tmp_path / "out")

    np.save(tmp_path / "x.npy", np.array([{}]))
    refused(tmp_path, r"x\.npy is pickled")
    refused(tmp_path / "x.npy", r"not an \.npz")
    np.save(tmp_path / "x.npy", some_rows()["x"])
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    refused(tmp_path, r"x\.npy can't be read")
    np.savez(tmp_path / "rows.npz", **some_rows())
    (tmp_path / "rows.npz").write_bytes((tmp_path / "rows.npz").read_bytes()[:-100])
    refused(tmp_path / "rows.npz", "is cut off")
    assert set(contents(tmp_path)) == {"x.npy", "rows.npz"}


# Ordinary: source 0 has states 1 and 4, and source 1 has 0 and 5. Theory: source 0 has 3, and source 1 has 2 and 6.
SMALL = {"source": [1, 0, 1, 0, 0, 1, 1], "kind": [0, 0, 2, 1, 0, 0, 1], "tie_counts": [1, 1, 2, 3, 1, 1, 1]}
COMPOSITE = [
    *((0, 1, 1, 0), (1, 0, 0, 0), (1, 1, 0, 0), (0, 0, 0, 0)),
    *((1, 1, 0, 1), (1, 0, 0, 2), (0, 1, 0, 0), (1, 1, 0, 2)),
    (1, 1, 1, 1),
]


def test_a_composite_schedule_feeds_each_rank_the_rows_and_ties_worked_out_by_hand(prepare, tmp_path, cm6):
    arrays = random_rows(**SMALL)
    prepare(arrays, "--composite-schedule", write_composite(tmp_path / "order.bin", COMPOSITE))
    settings = ["model.kind=causal", "train.lanes=2", "train.micro_batch=2", "train.split=strided", "train.tail=drop"]
    run = Run(tmp_path / "run", tmp_path / "out").torchrun(*settings, fault=["spy", str(tmp_path)])
    by_hand = [[(5, 0), (2, 0), (2, 1), (0, 0)], [(3, 0), (1, 0), (3, 2), (2, 0)]]  # state and tie, for each rank
    for rank, expected in enumerate(by_hand):
        targets = [arrays["ties"][arrays["offsets"][state] + tie].tolist() for state, tie in expected]
        rows = [arrays["x"][state, :120].tolist() + y[:2] for (state, _), y in zip(expected, targets, strict=True)]
        fed = spied(tmp_path, rank)
        assert ([x for call in fed for x in call[0]], [y for call in fed for y in call[1]]) == (rows, targets)
    assert (run.report["exposures"]["unique_states_seen"], run.report["exposures"]["entries_not_trained"]) == (5, 1)

    audit = cm6("audit", tmp_path / "out")
    assert "covers 3 of 4 ordinary states; theory states shown 0, 1, 2 and 3 times: 0, 1, 1, 1" in audit
    assert "showings at least 2 entries apart" in audit
    assert ["all", "6", "9", "27"] in [line.split() for line in cm6("inspect", tmp_path / "out").splitlines()]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            [(0, 0, 0, 0), (0, 1, 2, 0)],
            "Entry 1 of the composite schedule names kind 0, source 1, row 2, but there are 2",
        ),
        ([(2, 0, 0, 0)], "kind and source are 0 or 1"),
        ([(128, 0, 0, 0)], "kind and source are 0 or 1"),
        ([(0, 0, 0, 1)], "place 0 in the schedule repeats its sample too often"),
        ([(1, 0, 0, 3)], "place 0 in the schedule repeats its sample too often"),
        ([(0, 0, 0, 0)] * 2, "sample 1 is scheduled more often than its limit"),
        ([(1, 0, 0, 0)] * 260, "sample 3 is scheduled more often than its limit"),
        ([], "has 0 bytes"),
    ],
)
def test_a_bad_composite_schedule_is_refused(prepare, tmp_path, entries, message):
    flags = "--composite-schedule", write_composite(tmp_path / "order.bin", entries)
    assert message in prepare(random_rows(**SMALL), *flags, status=2)


def test_a_stride_that_walks_through_storage_gets_a_warning_and_a_full_shuffle_does_not(tmp_path, capsys):
    arrays = random_rows([0, 1] * 5000, [0] * 10000, [1] * 10000)
    warned = {"affine": 0, "full": 0}
    for shuffle in warned:
        for seed in range(0, 40, 2):
            prepare_rows(arrays, tmp_path / f"{shuffle}{seed}", seed=seed, shuffle=shuffle)
            warned[shuffle] += "Use --shuffle full" in (err := capsys.readouterr().err)
            assert shuffle == "affine" or not err
    assert 0 < warned["affine"] < 10


@pytest.mark.parametrize("seed", range(20))
def test_spread_schedules_of_any_size_pass_the_audit(tmp_path, seed):
    pairs, theory = np.random.default_rng(seed).integers(1, 40, 2)
    arrays = random_rows([0, 1] * pairs + [0] * theory, [0] * 2 * pairs + [1] * theory, [1] * (2 * pairs + theory))
    assert prepare_rows(arrays, tmp_path / "out", theory_layout="spread")["schedule_entries"] == 2 * pairs + 3 * theory
