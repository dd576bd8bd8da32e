"""However a run is cut up, it ends with the same bytes."""

import shutil

import pytest
import torch

from benchmarks.job import Job
from cm6.report.compare import compare
from cm6.run.folder import RunFolder
from cm6.step import lane_sum
from cm6.step.learner import Learner
from tests.harness import DEVICES, ENTRIES, STEPS, Run


def paused_three_times(run):
    for step in (3, 10, STEPS - 1):
        assert run.train(f"run.stop_after_step={step}").state == ("paused", step)
    return run.train()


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
        "train.precision=bf16 train.lanes=2 train.micro_batch=8 train.threads=2",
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
    restore, dropped = Learner.restore, {"cpu": "torch", "cuda": "cuda"}[device]

    def forgetful(learner, model, optimizers, rank_rng):
        restore(learner, model, optimizers, [state | {dropped: None} for state in rank_rng])

    monkeypatch.setattr(Learner, "restore", forgetful)
    straight, paused = (new_run(f"run.device={device}") for _ in range(2))
    assert paused_three_times(paused).result[0] != straight.train().result[0]


def test_a_resume_at_every_step_changes_nothing(run, reference):
    for step in range(1, STEPS):
        assert run.train(f"run.stop_after_step={step}").state == ("paused", step)
    assert run.train().result == reference.result


@pytest.mark.parametrize("processes", [2, 4])
def test_four_lanes_give_the_same_bytes_on_any_number_of_processes(run, reference, processes):
    """In the last step, half of the processes have only empty lanes."""
    assert run.torchrun(processes=processes).result == reference.result


@pytest.mark.cuda
def test_four_processes_on_gpus_give_the_bytes_of_one(new_run):
    """From three processes up, the lanes' sums meet in an all-gather."""
    assert new_run("run.device=cuda").torchrun(processes=4).result == new_run("run.device=cuda").train().result


def test_adding_lanes_from_left_to_right_gives_other_bytes(run, reference, monkeypatch):
    """The negative control of the test above: this is what plain gradient accumulation does."""
    monkeypatch.setattr(lane_sum.LaneSum, "keep_lane", lambda self: None)
    assert run.train().result[0] != reference.result[0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_can_move_between_one_process_and_two(new_run, device):
    settings = f"run.device={device} train.lanes=2 train.micro_batch=8 train.precision=bf16 train.split=strided".split()
    moved = new_run(*settings).train("run.stop_after_step=4").torchrun("run.stop_after_step=17")
    assert moved.state == ("paused", 17)
    assert moved.train().result == new_run(*settings).train().result


@pytest.mark.cuda
def test_the_real_runs_kernels_give_the_same_bytes_on_one_process_and_two(trained, tmp_path):
    """Kernels depend on sizes, so this is two-gpu.yaml's model and batch. Each run compiles them for itself."""
    two, one = RunFolder(tmp_path / "two"), RunFolder(tmp_path / "one")
    for run, processes, pause in ((two, 2, ""), (one, 1, 1), (one, 1, "")):
        arguments = ["--config=two-gpu", "--data", trained().data, "--run-dir", run.path, "--set=model.layers=2"]
        arguments += ["--set=model.dropout=0.1", f"--set=run.stop_after_step={pause}"]
        with Job(arguments, processes, environment={"TORCHINDUCTOR_CACHE_DIR": f"{run.path}-kernels"}) as job:
            assert job.wait() == 0, job.output
    assert one.read_status()["step"] == 2
    assert compare(one.path, two.path)["status"] == "PASS"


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


def test_a_dropped_tail_is_reported(run, capsys):
    assert run.train("train.tail=drop").state == ("finished", STEPS - 1)
    assert run.report["exposures"]["entries_not_trained"] == 8
    assert "The last 8 of 360 entries are left out (train.tail: drop)" in capsys.readouterr().out
