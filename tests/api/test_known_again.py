"""A run knows its dataset again: at a later launch, in a list of states, and in the validation set."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from cm6 import UserError
from tests.api.lines import Rows, fit_line, some_rows
from tests.harness import contents, flip_bit

SHORT = {"train.max_steps": 2}

FORMS = {
    "list": lambda rows: (list(rows), None),
    "tensors": lambda rows: (Subset(TensorDataset(torch.from_numpy(rows)), range(len(rows))), None),
    "arrays": lambda rows: ({"x": rows}, None),
    "arrays and collate": lambda rows: ({"x": rows}, default_collate),
}


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("cm6.feed.item_hashes._SAMPLED_ITEMS", 1)


@pytest.fixture
def slow_items(monkeypatch, small_sample):
    """There is time for the least that is always read: 8 blocks, which are 16 items here."""
    for name, value in {"_BLOCK": 2, "_LEAST_SECONDS": 0, "_FIRST_SECONDS": 0}.items():
        monkeypatch.setattr(f"cm6.feed.item_hashes.{name}", value)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stop", [1, None], ids=["paused", "ended"])
def test_one_changed_label_among_thousands_is_always_found(tmp_path, small_sample, form, stop):
    def fit(rows, settings=()):
        data, collate = FORMS[form](rows)
        return fit_line(data, tmp_path, SHORT | dict(settings), collate=collate)

    rows = some_rows(3000)
    fit(rows, {"run.stop_after_step": stop})
    before = contents(tmp_path)
    for index in (*random.Random(0).sample(range(3000), 4), 0, 2999):
        corrected, start = rows.copy(), index // 256 * 256
        corrected[index, 3] += 1
        with pytest.raises(UserError, match=rf"other items than it did before, first somewhere in data\[{start}:"):
            fit(corrected)
    assert contents(tmp_path) == before
    assert (fit(rows).results["exact"], "not_measured" in fit(rows).status) == (True, False)


def test_a_changed_validation_item_is_found_and_verify_fails_on_a_changed_item_that_was_never_fed(
    tmp_path, small_sample
):
    rows, held_out = some_rows(600), some_rows(300, seed=1)
    run = fit_line(Rows(rows), tmp_path, SHORT, validation=Rows(held_out))
    held_out[299] += 1
    with pytest.raises(UserError, match=r"validation\[256:300\]"):
        fit_line(Rows(rows), tmp_path, SHORT, validation=Rows(held_out))
    assert run.verify()["first_broken"] == "curriculum"


def test_an_ended_run_is_not_handed_back_for_other_data_even_with_allow_inexact(tmp_path):
    fit_line(Rows(some_rows()), tmp_path)
    with pytest.raises(UserError, match="has ended, and the dataset has changed since"):
        fit_line(Rows(some_rows(seed=1)), tmp_path, {"run.allow_inexact": True})


def test_a_checkpoint_knows_its_dataset_in_another_folder(tmp_path, small_sample):
    rows = some_rows(600)
    fit_line(Rows(rows), tmp_path / "first", SHORT | {"run.stop_after_step": 1})
    checkpoint = shutil.copy(tmp_path / "first/checkpoints/step-00000001.pt", tmp_path)
    same = fit_line(Rows(rows), tmp_path / "same", resume=checkpoint)
    assert same.status["not_measured"] == ["the seam after step 1"]  # but nothing of the dataset
    rows[500] += 1
    with pytest.raises(UserError, match="the dataset gives other items"):
        fit_line(Rows(rows), tmp_path / "other", resume=checkpoint)


def test_where_not_every_item_can_be_read_in_time_the_share_is_told(tmp_path, slow_items, capsys):
    told = "changes to the dataset, beyond the 25% that was compared"
    for stop in (1, None, None):
        run = fit_line(Rows(some_rows(64)), tmp_path / "paused", {"run.stop_after_step": stop})
        assert "each launch compares only 25% of the dataset" in capsys.readouterr().err
        assert run.status["not_measured"] == [told]
    assert run.verify()["not_measured"] == [told]


def test_the_results_do_not_depend_on_how_many_items_there_was_time_for(tmp_path, small_sample, request):
    whole = fit_line(Rows(some_rows(64)), tmp_path / "whole")
    request.getfixturevalue("slow_items")
    assert fit_line(Rows(some_rows(64)), tmp_path / "part").results == whole.results


def test_a_change_that_no_launch_compared_is_found_at_the_seam_and_by_verify(tmp_path, slow_items):
    rows = some_rows(400)

    def fit(stop):
        return fit_line(Rows(rows), tmp_path, {"train.max_steps": 5, "run.stop_after_step": stop})

    order = np.fromfile(fit(3).path / "schedule/schedule.bin", "u8,u1,u2")["f0"]
    rows[order[24]] *= -1
    with pytest.raises(UserError, match="step 4 gives other batches"):
        fit(None)
    rows[order[24]] *= -1
    run = fit(None)
    rows[order[2]] *= -1
    assert "trained on after step 0 are not the dataset's" in str(run.verify())


def test_an_item_that_fails_to_load_is_announced_and_the_run_carries_on_once_it_is_mended(
    tmp_path, small_sample, capsys
):
    items = list(some_rows(300))
    sound, items[299] = items[299], "no row"
    assert fit_line(items, tmp_path, SHORT | {"run.stop_after_step": 1}).status["not_measured"]
    assert "WARNING: the run will stop if it needs this item. Collating sample 256" in capsys.readouterr().err
    items[299] = sound
    assert fit_line(items, tmp_path, SHORT).results["exact"]


def test_damaged_hashes_are_named(tmp_path):
    fit_line(Rows(some_rows()), tmp_path)
    flip_bit(tmp_path / "schedule/item_hashes.npz")
    with pytest.raises(UserError, match=r"item_hashes\.npz is missing or damaged"):
        fit_line(Rows(some_rows()), tmp_path)


def test_a_list_is_taken_only_for_the_dataset_that_it_was_made_for(tmp_path, cm6, small_sample):
    rows, listed = some_rows(3000), tmp_path / "list.csv"
    first = fit_line(Rows(rows), tmp_path / "first", SHORT)
    listed.write_text(cm6("trace", first.path, "--step=1", "--csv"))
    swapped = rows.copy()
    swapped[[7, 2900]] = rows[[2900, 7]]
    for name, other in (("another", some_rows(3000, seed=1)), ("two rows swapped", swapped)):
        with pytest.raises(UserError, match="is a list for another dataset"):
            fit_line(Rows(other), tmp_path / name, SHORT | {"train.without": listed})
        fit_line(Rows(other), tmp_path / name, SHORT)
        refusal = cm6("branch", tmp_path / name, "--without", listed, "--out", tmp_path / "no", status=2)
        assert "is a list for another dataset" in refusal

    settings = SHORT | {"train.without": listed, "train.seed": 1}
    same = fit_line(torch.from_numpy(rows), tmp_path / "same", settings, validation=-rows[:5])
    assert np.loadtxt(same.path / "without.txt").tolist() == sorted(first.exposures()["state"][:8])
    with pytest.raises(UserError, match="is a list for another dataset"):
        fit_line(Rows(swapped), tmp_path / "by its copy", SHORT | {"train.without": same.path / "without.txt"})


def test_a_list_holds_between_a_fast_machine_and_a_slow_one(tmp_path, cm6, monkeypatch):
    monkeypatch.setattr("cm6.feed.item_hashes._BLOCK", 2)
    data, listed = Rows(some_rows(64)), tmp_path / "list.csv"
    listed.write_text(cm6("trace", fit_line(data, tmp_path / "fast").path, "--step=1", "--csv"))
    for name in ("_LEAST_SECONDS", "_FIRST_SECONDS"):
        monkeypatch.setattr(f"cm6.feed.item_hashes.{name}", 0)
    assert len(fit_line(data, tmp_path / "slow", {"train.without": listed}).exposures()["state"]) == 56


class Noisy(Rows):
    def __getitem__(self, index):
        return self.rows[index] + np.float32(np.random.normal())


ROWS = some_rows(40)
NOISY, TENSORS = Noisy(ROWS), TensorDataset(torch.from_numpy(ROWS))

# In each, training has the first 32 rows, and validation the last 12.
OVERLAPS = {
    "subsets": (Subset(TENSORS, range(32)), Subset(TENSORS, range(28, 40)), None),
    "subsets with random transforms": (Subset(NOISY, range(32)), Subset(NOISY, list(range(-12, 0))), None),
    "nested": (
        ConcatDataset([Subset(NOISY, range(30)), Subset(Subset(NOISY, range(10, 40)), [20, 21])]),
        Subset(ConcatDataset([Noisy(ROWS), NOISY]), range(68, 80)),
        None,
    ),
    "copies": (Rows(ROWS[:32]), list(torch.tensor(ROWS[28:])), None),
    "tensors and a list": (Subset(TENSORS, range(32)), [(row,) for row in torch.tensor(ROWS[28:])], None),
    "tensors": (TensorDataset(torch.tensor(ROWS[:32])), TensorDataset(torch.tensor(ROWS[28:])), None),
    "arrays": ({"x": ROWS[:32]}, {"x": ROWS[28:]}, None),
    "arrays and collate": ({"x": ROWS[:32]}, {"x": ROWS[28:]}, default_collate),
}


@pytest.mark.parametrize("form", OVERLAPS)
def test_validation_items_that_training_has_are_counted_and_the_others_scored_apart(tmp_path, capsys, form):
    data, validation, collate = OVERLAPS[form]
    run = fit_line(data, tmp_path, SHORT, validation=validation, collate=collate)
    assert "WARNING: 4 of the 12 validation samples are training samples too" in capsys.readouterr().err
    unseen = run.results["metrics"]["validation"]["unseen"]
    assert unseen["states"] == 8
    if "random" not in form and form != "nested":
        assert unseen["loss"] == pytest.approx(run.model()(torch.from_numpy(ROWS[32:])).mean().item())


def test_items_that_are_drawn_at_random_and_disjoint_subsets_do_not_overlap(tmp_path, capsys):
    zeros = np.zeros((20, 4), "float32")
    fit_line(Noisy(zeros), tmp_path / "drawn", SHORT, validation=Noisy(zeros))
    fit_line(Subset(NOISY, range(30)), tmp_path / "split", SHORT, validation=Subset(NOISY, range(30, 40)))
    assert "training samples too" not in capsys.readouterr().err
