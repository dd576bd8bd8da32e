"""A resumed run has the bytes of an unbroken one, or is refused with the cause."""

import importlib
import itertools
import re
import shutil
import sys
from contextlib import nullcontext

import pytest
import torch

from benchmarks.job import CHECKOUT
from cm6 import Run as Opened
from cm6 import prepare_arrays
from cm6.errors import UserError
from cm6.run.resume_check import ResumeCheck
from cm6.step.optim.optimizer_set import OptimizerSet
from cm6.store.proof import note_of
from cm6.users_code import is_users
from cm6.verify.chain import verify
from tests.api.tasks import some_arrays
from tests.harness import DEVICES, STEPS, Run, flip_bit


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    prepare_arrays(
        some_arrays(50), folder := tmp_path_factory.mktemp("seams") / "data", validation=some_arrays(9, 1), passes=3
    )
    return folder


@pytest.fixture
def hidden(arrays, tmp_path):
    """Runs of ten steps. Each launch imports the task's file anew, as a new process would."""
    numbers = itertools.count(1)

    def run_of(name, *settings, **options):
        chosen = (f"model.options.{key}={value}" for key, value in options.items())
        kind = f"model.kind={CHECKOUT}/tests/train/hidden.py:{name}"
        return Run(tmp_path / f"run {next(numbers)}", arrays, (kind, *chosen, *settings))

    return run_of


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("master weights", "bfloat16"), ("NAdam", "float64"), ("NumPy", "float32"), ("saving", "float32")],
)
def test_an_optimizer_comes_back_with_its_types_and_bytes(hidden, kind, dtype, device):
    straight, paused = (hidden("Optimized", f"run.device={device}", kind=kind, dtype=dtype) for _ in range(2))
    assert paused.train("run.stop_after_step=4").train().result == straight.train().result
    for run in (straight, paused):
        assert verify(run.path, trust_code=True)["status"] == "PASS"


@pytest.mark.parametrize("where", ["log", "late table"])
def test_a_log_and_a_table_that_is_made_late_are_no_state(hidden, where):
    straight, paused = (hidden("Keeping", where=where) for _ in range(2))
    assert paused.train("run.stop_after_step=6").train().result == straight.train().result


BEFORE_STEP_1 = {
    ("Optimized", "kind=unloadable"): "Unloadable can't load its own state_dict",
    ("Optimized", "kind=lossy"): "Lossy returns a state_dict that differs",
    ("Optimized", "kind=function"): r"param_groups\.0\.rule is a builtin_function",
    ("Optimized", "kind=no rate"): "optimizer has no lr",
    ("Optimized", "kind=hook"): "a scheduler that cm6 wasn't given",
    ("Keeping", "where=class"): r"changes its class attribute Keeping\.calls",
    ("Keeping", "where=global"): "changes its global CALLS",
    ("Keeping", "where=list"): r"changes its global TALLY\[0\]",
    ("Keeping", "where=namespace"): r"changes its global SETTINGS\['calls'\]",
    ("Keeping", "where=count"): r"changes its count \(Keeping\)",
    ("Keeping", "where=global count"): "changes its global COUNT",
    ("Keeping", "where=closure"): r"changes its in_a_closure \(Keeping\)\['calls'\]",
    ("Keeping", "where=generator"): r"changes its generator \(Keeping\)",
    ("Keeping", "where=scale"): r"changes its scale \(Keeping\)",
    ("Optimized", "kind=counting"): r"changes its steps \(optimizer 0, Counting\)",
    ("Optimized", "kind=forgetting"): r"changes its steps \(optimizer 0, Forgetting\)",
    ("Stray",): r"a tensor of the shape \(\) that is not among its parameters",
}


@pytest.mark.parametrize("task", BEFORE_STEP_1, ids=" ".join)
def test_what_could_never_be_resumed_is_refused_before_anything_is_written(hidden, task):
    run = hidden(task[0], *(f"model.options.{option}" for option in task[1:]))
    with pytest.raises(UserError, match=BEFORE_STEP_1[task]):
        run.train()
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("name", "options", "finding"),
    [
        ("Keeping", {"where": "late mean"}, r"changed its mean \(Keeping\)"),
        ("Keeping", {"where": "late closure"}, r"changed its in_a_closure"),
        ("Keeping", {"where": "clamp"}, r"changed its net\.3\.bias in forward"),
    ],
)
def test_after_what_shows_only_in_training_the_run_goes_on_and_is_not_exact(hidden, name, options, finding, capsys):
    run = hidden(name, **options).train()
    assert (run.state, run.report["inexact"]) == (("finished", 10), ["hidden state"])
    assert len(re.findall(f"WARNING: by step .*{finding}", capsys.readouterr().err)) == 1


@pytest.mark.parametrize(
    ("name", "options", "lost"),
    [
        ("Keeping", {"where": "late mean"}, r"mean \(Keeping\)"),
        ("Optimized", {"kind": "slow"}, r"state \(optimizer 0, Slow\)"),
        ("Keeping", {"where": "first mean"}, r"mean \(Keeping\)"),
    ],
)
def test_a_resume_without_what_no_checkpoint_holds_goes_on_and_is_not_exact(hidden, name, options, lost, capsys):
    run = hidden(name, **options).train("run.stop_after_step=4").train()
    assert (run.state, run.report["inexact"]) == (("finished", 10), ["hidden state"])
    assert re.search(f"had created its {lost}", capsys.readouterr().err)


def test_what_is_only_written_or_only_reported_trains_and_resumes_even_after_an_edit_to_report(hidden, tmp_path):
    straight, paused = (hidden("Noting", "run.log_every=1") for _ in range(2))
    code = (CHECKOUT / "tests/train/hidden.py").read_text()
    (edited := tmp_path / "hidden.py").write_text(code)
    paused.train(kind := f"model.kind={edited}:Noting", "run.stop_after_step=4")
    edited.write_text(code.replace("if step % 2 == 0:", "if step % 30 == 0:"))
    assert paused.train(kind).result[0] == straight.train().result[0]
    assert paused.report["exact"]


def test_a_rate_that_a_hook_of_the_optimizer_sets_is_saved(hidden):
    straight, paused = (hidden("Optimized", kind="rate hook") for _ in range(2))
    assert paused.train("run.stop_after_step=4").train().result == straight.train().result


LATE = """
import argparse, time
from tests.api.tasks import Plain
START, LATE, ARGS = time.time(), 2.5, argparse.Namespace(scale=3.5, pause=4.5)
class Mine(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.factor, self.begun, self.place = 1.5, time.perf_counter(), "here"
    def after_step(self, step):
        print(time.time() - START)
        if step == 9:
            self.net[1].bias *= self.factor * LATE * ARGS.scale * 5.5
"""


@pytest.mark.parametrize(
    ("old", "named"),
    [
        ("1.5", "factor .Mine."),
        ("2.5", "global LATE"),
        ("3.5", "ARGS..scale"),
        ("5.5", "5.5 in Mine"),
        ("4.5", None),
        ("here", None),
    ],
)
def test_a_number_that_acts_later_may_not_change_and_what_the_task_never_reads_may(arrays, tmp_path, old, named):
    (code := tmp_path / "late.py").write_text(LATE)
    run = Run(tmp_path / "run", arrays, (f"model.kind={code}:Mine",)).train("run.stop_after_step=4")
    code.write_text(LATE.replace(old, "0.125"))
    with pytest.raises(UserError, match=f"{named}.* is not what it was") if named else nullcontext():
        assert run.train().report["exact"]


@pytest.mark.parametrize(
    ("folder", "recorded", "users"),
    [("site-packages", "other", False), ("target", "layers", False), ("project", "other", True)],
)
def test_a_library_is_not_the_users_code_wherever_it_is_installed(tmp_path, monkeypatch, folder, recorded, users):
    (record := tmp_path / folder / "some-1.0.dist-info/RECORD").parent.mkdir(parents=True)
    record.write_text(f"{recorded}.py,,\n")
    (tmp_path / folder / "layers.py").write_text("class Layer: ...")
    monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setitem(sys.modules, "layers", None)  # so that it is forgotten afterwards
    del sys.modules["layers"]
    assert is_users(importlib.import_module("layers").Layer) == users


def test_an_edit_to_a_helper_that_only_trained_weights_feel_is_refused(arrays, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    helper = tmp_path / "seams_helper.py"
    helper.write_text("def limited(logits):\n    return logits.clamp(-99, 99)\n")
    (tmp_path / "mine.py").write_text(
        "import seams_helper, torch\nfrom tests.api.tasks import Plain\n"
        "class Mine(Plain):\n"
        "    def __init__(self, data):\n"
        "        super().__init__(data)\n"
        "        self.net[3].weight.data *= 0\n"
        "        self.net.register_forward_hook(lambda module, inputs, logits: seams_helper.limited(logits))\n"
    )
    settings = (
        f"model.kind={tmp_path / 'mine.py'}:Mine",
        "train.lr=0.1",
        "train.warmup_steps=8",
        "train.decay_fraction=0",
    )
    run = Run(tmp_path / "run", arrays, settings).train("run.stop_after_step=8")
    helper.write_text("def limited(logits):\n    return logits.clamp(-2, 2)\n")
    del sys.modules["seams_helper"]
    early = Run(tmp_path / "early", arrays, settings).train("run.stop_after_step=3")
    assert early.losses.read_bytes() == run.losses.read_bytes()[: 3 * 16 * 4]
    with pytest.raises(UserError, match="step 9 gives other losses"):
        run.train()
    del sys.modules["seams_helper"]


@pytest.mark.parametrize("fault", [None, ["die_after_flushing", 8]])
def test_a_restore_that_is_broken_on_purpose_is_noticed_after_a_pause_and_after_a_kill(light, monkeypatch, fault):
    with light.start("run.stop_after_step=" + "5" * (not fault), fault=fault) as job:
        job.wait()
    monkeypatch.setattr(OptimizerSet, "restore", lambda *_: None)
    with pytest.raises(UserError, match="step 6 gives other weights or buffers than it did"):
        light.train()
    assert light.train("run.allow_inexact=true").report["inexact"] == ["arithmetic"]


def test_verify_replays_across_each_seam_and_finds_one_that_was_let_through(new_light, cm6, monkeypatch):
    sound, broken = (new_light().train("run.stop_after_step=7") for _ in range(2))
    sound.train("run.stop_after_step=12").train()
    report = cm6("verify", sound.path, "--trust-code")
    assert "steps 6 to 15, 21 to 23, across 2 resume(s)" in report
    assert f"13 of {STEPS} steps were recomputed" in report.splitlines()[-1]
    with monkeypatch.context() as patch:
        patch.setattr(OptimizerSet, "restore", lambda *_: None)
        patch.setattr(ResumeCheck, "_difference", lambda *_: None)
        assert broken.train().report["exact"]
    assert cm6("verify", broken.path, "--trust-code", "--json", status=1)["first_broken"] == "replay"


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), flip_bit])
def test_without_its_note_a_seam_is_not_measured_which_the_results_do_not_show(light, light_reference, cm6, harm):
    harm(note_of(light.train("run.stop_after_step=7").checkpoint(7)))
    assert light.train("run.stop_after_step=9").train().result == light_reference.result
    assert light.read_status()["not_measured"] == ["the seam after step 7"]
    assert "Not measured while it trained: the resume after step 7." in cm6("verify", light.path, "--trust-code")


def test_without_its_note_a_resume_compares_the_losses_on_file(run):
    run.train("run.stop_after_step=7").checkpoint(7).unlink()
    note_of(run.checkpoint(5)).unlink()
    run.rewrite_newest(lambda checkpoint: checkpoint["model"]["squares"].add_(torch.randn(64, 16)))
    with pytest.raises(UserError, match="step 6 gives other losses"):
        run.train()


@pytest.mark.parametrize("processes", [1, 2])
def test_the_step_ahead_is_never_recorded_and_cannot_fail_a_pause(hidden, processes):
    sound, fussy = hidden("Fussy").train("run.stop_after_step=4"), hidden("Fussy")
    assert (sound.losses.stat().st_size, note_of(sound.checkpoint(4)).exists()) == (4 * 16 * 4, True)
    assert fussy.torchrun("run.stop_after_step=5", processes=processes).state == ("paused", 5)
    assert not note_of(fussy.checkpoint(5)).exists()


def test_a_note_goes_with_its_checkpoint_to_a_branch_and_to_a_new_folder_and_is_deleted_with_it(
    reference, new_run, cm6, tmp_path
):
    states = Opened(reference.path).exposures()["state"].tolist()
    (tmp_path / "late.txt").write_text(str(next(state for state in states[12 * 16 :] if states.count(state) == 1)))
    first = cm6("branch", reference.path, "--without", tmp_path / "late.txt", "--out", tmp_path / "branch", "--json")
    assert (first["from_step"], first["first_difference"]) == (10, 13)
    branch = Run(tmp_path / "branch", reference.data).train(f"train.without={tmp_path / 'late.txt'}")
    resumed = new_run().train("run.keep_last=1", resume=reference.checkpoint(10))
    assert (branch.newest()["proof"]["seams"], resumed.newest()["proof"]["seams"]) == (((10, True),),) * 2
    assert list(resumed.path.glob("checkpoints/*")) == [resumed.checkpoint(STEPS)]
    shutil.copy(reference.checkpoint(10), tmp_path / "alone.pt")
    assert new_run().train(resume=tmp_path / "alone.pt").read_status()["not_measured"]
