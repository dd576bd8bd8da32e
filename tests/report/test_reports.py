import hashlib
import itertools
import shutil
from collections import Counter

import pytest

from cm6.data.opening import open_curriculum
from cm6.step.train_step import TrainStep
from cm6.tables import table
from tests.harness import STEPS, contents, flip_bit


@pytest.fixture
def nudged(run, monkeypatch):
    """A run whose hardware, as it were, got one weight wrong after step 12."""
    step, calls = TrainStep.__call__, itertools.count(1)

    def faulty(train_step, *arguments):
        outcome = step(train_step, *arguments)
        if next(calls) == 12:
            train_step.state.task.squares.data[0, 0] += 0.01
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", faulty)
        return run.train()


def test_compare_passes_identical_runs_and_gives_their_hashes(cm6, run, reference):
    names = "final_state.npz", "training_results.json"
    hashes = {name: [hashlib.sha256(file).hexdigest()] * 2 for name, file in zip(names, reference.result, strict=True)}
    report = cm6("compare", run.train().path, reference.path, "--json")
    assert report == {"status": "PASS", "paired_byte_identical": True, "sha256": hashes}


def test_compare_names_the_setting(cm6, run, reference):
    text = cm6("compare", reference.path, run.train("train.lr=0.01").path, status=1)
    assert "FAIL: train.lr is 0.003 in the first and 0.01 in the second" in text


def test_compare_names_the_first_step_and_tensor(cm6, nudged, reference):
    report = cm6("compare", reference.path, nudged.path, "--json", status=1)
    assert (report["status"], report["paired_byte_identical"]) == ("FAIL", False)
    assert [report["parting"][key] for key in ("step", "checkpoint_step", "tensor")] == [13, 15, "model.squares"]


def test_compare_reads_the_files_and_not_their_recorded_hashes(cm6, reference, tmp_path):
    copy = shutil.copytree(reference.path, tmp_path / "copy")
    flip_bit(copy / "final_state.npz")
    assert "has changed since its run wrote it" in cm6("compare", reference.path, copy, status=1)


def test_compare_refuses_a_run_that_has_not_ended(cm6, run, reference):
    assert "its state is paused" in cm6("compare", reference.path, run.train("run.stop_after_step=2").path, status=2)


def test_replay_confirms_an_interval_and_writes_nothing(cm6, reference):
    before = contents(reference.path)
    report = cm6("replay", reference.path, "--json")
    assert (report["status"], report["from_step"], report["to_step"]) == ("PASS", 20, STEPS)
    assert "PASS: steps 1 to 10" in cm6("replay", reference.path, "--from", 0, "--to", 10)
    assert "has steps [0, 5, 10, 15, 20, 23]" in cm6("replay", reference.path, "--to", 7, status=2)
    assert contents(reference.path) == before


def test_replay_finds_the_interval_that_went_wrong(cm6, nudged):
    assert "step 13 gives another loss" in cm6("replay", nudged.path, "--to", 15, status=1)
    assert "PASS" in cm6("replay", nudged.path, "--to", 20)


def test_inspect_counts_what_a_paused_run_has_seen_in_18_cells(cm6, run, data):
    curriculum = open_curriculum(data)
    breakdown = cm6("inspect", run.train("run.stop_after_step=12").path, "--json")["breakdown"]
    seen = curriculum.schedule["record"][: 12 * 16].tolist()

    def by_cell(states):
        return Counter(f"{curriculum.source[i]}/{curriculum.phase[i]}/{curriculum.kind[i]}" for i in states)

    shown, unique = by_cell(seen), by_cell(set(seen))
    assert shown != unique
    assert breakdown == {
        cell: {"unique_states": unique[cell], "decision_exposures": shown[cell], "prediction_targets": 3 * shown[cell]}
        for cell in map("/".join, itertools.product("01", "012", "012"))
    }


def test_inspect_prints_tables_for_a_curriculum_and_a_run(cm6, data, reference, tmp_path):
    for folder in (data, reference.path):
        assert ["all", "300", "360", "1,080"] in [line.split() for line in cm6("inspect", folder).splitlines()]
    assert "random legal move" in cm6("inspect", reference.path)
    assert "neither a curriculum nor a run" in cm6("inspect", tmp_path, status=2)


def test_text_from_a_file_cannot_steer_the_terminal():
    assert table([("\x1b[2Jname\n", 1)]) == "?[2Jname?  1"
