"""However a run is cut up, it ends with the same bytes."""

import shutil

import pytest
import torch

from cm6.distributed import tree_sum
from cm6.step.model_state import ModelState
from tests.harness import DEVICES, ENTRIES, FOUR_LANES, STEPS, Run


def paused_three_times(run):
    for step in (3, 10, STEPS - 1):
        assert run.train(f"run.stop_after_step={step}").state == ("paused", step)
    return run.train()


@pytest.fixture(scope="module")
def on_four_lanes(shared_run, data):
    return shared_run("four lanes", data, FOUR_LANES)


def test_a_run_sees_the_whole_schedule_and_ends_in_a_terminal_checkpoint(reference):
    assert reference.read_status() | {"reason": ""} == {
        "state": "finished",
        "step": STEPS,
        "cursor": ENTRIES,
        "reason": "",
    }
    assert reference.newest()["terminal"] is True
    exposures = reference.report["exposures"]
    assert (exposures["unique_states_seen"], exposures["decision_exposures"]) == (300, ENTRIES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        "train.precision=auto",
        "model.kind=causal train.optimizer=adamw train.split=strided",
        "model.kind=causal model.attention=sdpa train.precision=bf16",
        "model.attention=sdpa train.precision=fp32 train.decay=cosine",
        "model.attention=auto train.optimizer=muon",
        "train.precision=bf16 train.lanes=4 train.micro_batch=4 train.threads=2",
    ],
)
def test_three_pauses_change_nothing(new_run, device, settings):
    straight, paused = (new_run(f"run.device={device}", *settings.split()) for _ in range(2))
    assert paused_three_times(paused).result == straight.train().result
    assert torch.are_deterministic_algorithms_enabled()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()
    assert all((lane["cuda"] is not None) == (device == "cuda") for lane in paused.newest()["rank_rng"])


@pytest.mark.parametrize("device", DEVICES)
def test_without_the_random_state_a_resume_differs(new_run, device, monkeypatch):
    """The negative control of the test above. On a GPU, the CUDA state alone is left out."""
    restore, dropped = ModelState.restore, {"cpu": "torch", "cuda": "cuda"}[device]

    def forgetful(model, parts, random_states):
        restore(model, parts, [state | {dropped: None} for state in random_states])

    monkeypatch.setattr(ModelState, "restore", forgetful)
    straight, paused = (new_run(f"run.device={device}", "run.allow_inexact=true") for _ in range(2))
    assert paused_three_times(paused).result[0] != straight.train().result[0]
    assert (paused.report["exact"], straight.report["exact"]) == (False, True)


def test_a_resume_at_every_step_changes_nothing(light, light_reference):
    for step in range(1, STEPS):
        assert light.train(f"run.stop_after_step={step}").state == ("paused", step)
    assert light.train().result == light_reference.result


@pytest.mark.parametrize("processes", [2, 4])
def test_four_lanes_give_the_same_bytes_on_any_number_of_processes(run, on_four_lanes, processes):
    """In the last step, half of the processes have only empty lanes."""
    assert run.torchrun(*FOUR_LANES, processes=processes).result == on_four_lanes.result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("lanes", "counts"), [(6, (2, 6)), (15, (3, 5))])
def test_any_number_of_lanes_gives_the_same_bytes_on_all_that_divide_it(new_light, device, lanes, counts):
    straight, moved = (
        new_light(f"train.lanes={lanes}", "train.micro_batch=2", "train.max_steps=6", f"run.device={device}")
        for _ in range(2)
    )
    for step, processes in enumerate(counts[:-1], 1):
        moved.torchrun(f"run.stop_after_step={3 * step}", processes=processes)
    assert moved.torchrun(processes=counts[-1]).result == straight.train().result


@pytest.mark.cuda
def test_four_processes_on_gpus_give_the_bytes_of_one(new_run):
    """From three processes up, each adds up a shard of the lanes' sums."""
    straight, spread = (new_run("run.device=cuda", *FOUR_LANES) for _ in range(2))
    assert spread.torchrun(processes=4).result == straight.train().result


def test_adding_lanes_from_left_to_right_gives_other_bytes(run, on_four_lanes, monkeypatch):
    """The negative control of the test above: this is what plain gradient accumulation does."""
    monkeypatch.setattr(tree_sum, "_are_halves", lambda *_: True)
    assert run.train(*FOUR_LANES).result[0] != on_four_lanes.result[0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_can_move_between_one_process_and_two(new_run, device):
    settings = f"run.device={device} train.precision=bf16 train.split=strided".split()
    moved = new_run(*settings).train("run.stop_after_step=4").torchrun("run.stop_after_step=17")
    assert moved.state == ("paused", 17)
    assert moved.train().result == new_run(*settings).train().result


def test_the_compiled_step_gives_the_same_bytes_through_a_pause_and_on_two_processes(text_data, tmp_path):
    """With Inductor's own kernels, for the model and for the update."""
    settings = "model.kind=causal", "model.attention=auto", "train.compile=true", "train.max_steps=6", *FOUR_LANES
    straight, moved = (Run(tmp_path / name, text_data, settings) for name in ("one", "two"))
    straight.train()
    assert moved.torchrun("run.stop_after_step=3").train().result == straight.result


def test_run_settings_and_paths_leave_the_result_alone(reference, own_data, tmp_path):
    run = Run(tmp_path / "first", own_data)
    run.train("run.stop_after_step=9", "run.log_every=1", "run.validate_every=2", "run.checkpoint_every=")
    moved = Run(shutil.move(run.path, tmp_path / "second"), own_data.rename(tmp_path / "moved"))
    assert moved.train("run.log_every=1000", "run.keep_last=1").result == reference.result


def test_the_seed_decides_the_result(run, reference):
    assert run.train("train.seed=1").result[0] != reference.result[0]


def test_the_results_hold_nothing_of_the_launch(reference):
    text = reference.results.read_text()
    assert str(reference.path.parent) not in text
    assert set(reference.report["identity"]) == {"curriculum", "model", "train"}


def test_a_dropped_tail_is_reported(light, capsys):
    assert light.train("train.tail=drop").state == ("finished", STEPS - 1)
    assert light.report["exposures"]["entries_not_trained"] == 8
    assert "The last 8 of 360 samples in the schedule are left out (train.tail: drop)" in capsys.readouterr().out
