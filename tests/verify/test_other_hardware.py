"""Where no byte can repeat, verify compares values: it says CONSISTENT and never PASS, and still finds a forgery."""

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

import cm6 as api
from benchmarks.hardware import AVX2, forging
from cm6.errors import UserError
from cm6.hardware import device
from cm6.hardware.randomness import CPU, seeded_state
from cm6.store.checkpoint import write_checkpoint
from tests.api.lines import SETTINGS, Line, some_rows


@pytest.fixture
def elsewhere(monkeypatch):
    """What follows a call is on a CPU of that name."""
    real = torch.cpu.get_capabilities()
    return lambda name: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**real, "cpu_name": name})


def verified(cm6, run, *flags, status=0):
    return cm6("verify", run.path, "--trust-code", "--json", *flags, status=status)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs a second instruction set")
@pytest.mark.slow
def test_a_run_from_another_instruction_set_is_consistent_and_counts_only_what_was_recomputed(run, reference, cm6):
    with run.start(cold=True, processes=1, environment=AVX2) as job:
        assert job.wait() == 0, job.output
    assert run.result[0] != reference.result[0]
    for flags in ([], ["--full"]):
        report = verified(cm6, run, *flags)
        assert (report["status"], report["recomputed_steps"], report["steps"]) == ("CONSISTENT", 15, 23)
    assert "The way from each checkpoint to the next is not checked" in cm6("verify", run.path)


@pytest.mark.parametrize("way", ["rows swapped", "one label changed", "another seed"])
def test_a_forgery_whose_hashes_agree_fails(light, cm6, elsewhere, way):
    with forging(way, step=12):
        light.train()
    elsewhere("another")
    assert verified(cm6, light, status=1)["first_broken"] == ("step 0" if way == "another seed" else "replay")


def test_other_final_weights_fail_by_their_validation(light, cm6, elsewhere):
    light.train("run.stop_after_step=12", "run.validate_every=12")
    light.rewrite_newest(lambda last: [weight.neg_() for weight in last["model"].values()])
    elsewhere("another")
    assert "the validation loss after step 12" in verified(cm6, light, status=1)["links"][6]["detail"]


def test_a_run_that_moved_is_told_how_to_go_back_and_with_allow_inexact_never_passes(light, cm6, elsewhere):
    light.train("run.stop_after_step=7")
    elsewhere("another")
    with pytest.raises(UserError, match=r"--constraint=FEATURE or --gres=gpu:TYPE.*verify can't prove"):
        light.train()
    report = verified(cm6, light.train("run.allow_inexact=true"), "--full")
    assert (report["status"], report["recomputed_steps"]) == ("CONSISTENT", 3 * 5 + 2)


def test_dropout_that_a_gpu_drew_leaves_a_run_unproven(light, cm6, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(device, "device_name", lambda _: "cuda (some GPU)")
        patch.setattr("cm6.step.train_step.seeded_state", lambda seed, *rest: seeded_state(seed + 1, *rest))
        light.train()
    for step in light.checkpoint_steps():
        checkpoint = torch.load(light.checkpoint(step))
        for lane, state in enumerate(checkpoint["rank_rng"]):
            state["torch"] = seeded_state(0, lane, CPU)["torch"]  # as on a GPU, where no step moves it
        write_checkpoint(light.checkpoint(step), checkpoint)
    assert "a GPU drew its dropout" in verified(cm6, light, status=3)["links"][6]["detail"]


def test_items_that_round_otherwise_leave_a_run_unproven_and_other_items_fail(tmp_path, elsewhere):
    class Scaled(Dataset):
        factor = 1

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return some_rows()[index] * np.float32(self.factor)

    run = api.fit(Line, Scaled(), tmp_path, SETTINGS)
    Scaled.factor = 1 + 2e-7
    assert run.verify()["status"] == "FAIL"
    elsewhere("another")
    assert (run.verify()["status"], run.verify()["recomputed_steps"]) == ("UNPROVEN", 3)
    Scaled.factor = 1.1
    assert run.verify()["status"] == "FAIL"
