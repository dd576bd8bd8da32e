"""Damaged, foreign and altered checkpoints: each is set aside or refused by name, and nothing restarts silently."""

import os
import random
import re
import shutil

import pytest
import torch

import cm6
from cm6.errors import UserError
from cm6.store.checkpoint import DamagedCheckpoint, read_checkpoint
from cm6.store.nested import content_hash
from tests.harness import LIGHT, STEPS, Run, contents, flip_bit
from tests.released import scripts


def flip_a_weight(path):
    weight = torch.load(path, weights_only=True)["model"]["hidden.weight"]
    flip_bit(path, path.read_bytes().index(weight.numpy().tobytes()))
    torch.load(path, weights_only=True)  # torch sees nothing wrong.


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1000]),
    "bit-flipped": flip_a_weight,
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
}


@pytest.fixture(scope="module")
def paused_once(light_data, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("paused") / "run", light_data, (LIGHT,)).train("run.stop_after_step=12")


@pytest.fixture
def paused(light, paused_once):
    shutil.copytree(paused_once.path, light.path)
    return light


def test_a_checkpoint_has_the_documented_keys(reference):
    checkpoint = torch.load(reference.checkpoint(15), weights_only=True)
    assert (checkpoint["format"], checkpoint["terminal"]) == ("cm6-curriculum-checkpoint-v1", False)
    assert checkpoint["deadline"] is None
    assert [set(lane) for lane in checkpoint["rank_rng"]] == [{"python", "numpy", "torch", "cuda"}] * 2
    exposures = checkpoint["exposures"]
    assert {"counts_sha256", "order_hash"} < set(exposures)
    assert exposures["cursor"] == exposures["decision_exposures"] == exposures["counts"].sum() == 240
    assert exposures["unique_states_seen"] == exposures["counts"].count_nonzero() < 240
    assert exposures["counts"].dtype == torch.uint8


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_set_aside_loudly(paused, light_reference, damage, capsys):
    DAMAGE[damage](paused.checkpoint(12))
    assert paused.train().result == light_reference.result
    out, err = capsys.readouterr()
    assert "set aside as step-00000012.pt.damaged. Using step-00000010.pt" in err
    assert "Resuming after step 10" in out
    assert paused.checkpoint(12).with_suffix(".pt.damaged").exists()


def test_an_ended_run_keeps_its_results_whatever_becomes_of_its_checkpoints(new_light):
    run = new_light("run.deadline=1h").train("run.stop_after_step=12", clock=lambda: 0.0)
    result = run.train().result
    with pytest.raises(UserError, match="choose another --run-dir"):
        run.train(resume=run.checkpoint(5))
    flip_a_weight(run.checkpoint(12))
    run.status.write_bytes(b"")
    assert (run.train().result, run.state) == (result, ("deadline", 12))
    run.final_state.unlink()
    with pytest.raises(UserError, match=r"has lost final_state\.npz and its last checkpoint"):
        run.train()


def test_a_lost_result_file_is_written_again(light, light_reference):
    for lost in (light.train().final_state, light.results):
        lost.unlink()
        assert light.train().result == light_reference.result


def test_no_flipped_bit_gives_other_contents(reference, tmp_path):
    path, rng = shutil.copy(reference.checkpoint(5), tmp_path / "copy.pt"), random.Random(0)
    expected, caught = content_hash(read_checkpoint(path)), 0
    for place in rng.sample(range(path.stat().st_size), 150):
        flip_bit(path, place)
        try:
            assert content_hash(read_checkpoint(path)) == expected  # The bit was in the archive's padding.
        except DamagedCheckpoint:
            caught += 1
        flip_bit(path, place)
    assert caught > 100


def test_with_no_sound_checkpoint_every_launch_refuses(paused):
    for step in paused.checkpoint_steps():
        DAMAGE["truncated"](paused.checkpoint(step))
    before = contents(paused.path)
    for _ in range(2):
        with pytest.raises(UserError, match="no undamaged checkpoint"):
            paused.train()
    assert contents(paused.path) == before


def test_a_run_whose_checkpoints_are_gone_does_not_start_again(paused):
    shutil.rmtree(paused.path / "checkpoints")
    with pytest.raises(UserError, match="its checkpoints are gone"):
        paused.train()


def test_another_programs_checkpoint_is_refused(paused):
    torch.save({"model": {"weight": torch.ones(3)}, "iter_num": 15}, paused.checkpoint(15))
    with pytest.raises(UserError, match=r"step-00000015\.pt: format is None"):
        paused.train()


def test_another_runs_checkpoint_is_refused(paused, new_light):
    shutil.copy(new_light("train.seed=1").train().checkpoint(15), paused.checkpoint(15))
    with pytest.raises(UserError, match=r"train\.seed is 1 in the run and 0 now"):
        paused.train()


@pytest.mark.parametrize(
    "setting", ["model.dropout=0.2", "train.lanes=4", "train.precision=bf16", "train.compile=true", "train.threads=2"]
)
def test_a_changed_setting_is_refused_by_name(run, setting):
    paused = run.train("run.stop_after_step=1")
    before = contents(paused.path)
    with pytest.raises(UserError, match=f"holds a different run. {setting.partition('=')[0]} is"):
        paused.train(setting)
    assert contents(paused.path) == before


ALTERATIONS = {
    "format is 'v0'": lambda checkpoint: checkpoint.update(format="v0"),
    "rank_rng has 1 entries for 2 lanes": lambda checkpoint: checkpoint["rank_rng"].pop(),
    "no numpy state for lane 1": lambda checkpoint: checkpoint["rank_rng"][1].pop("numpy"),
    "no cuda state for lane 0": lambda checkpoint: checkpoint["environment"].update(device="cuda (H100)"),
    "exposures.cursor": lambda checkpoint: checkpoint["exposures"].update(cursor=191),
    "exposures.counts ": lambda checkpoint: checkpoint["exposures"]["counts"][0].add_(1),
    "exposures.counts_sha256": lambda checkpoint: checkpoint["exposures"].update(counts_sha256="0"),
    "exposures.unique_states_seen": lambda checkpoint: checkpoint["exposures"].update(unique_states_seen=192),
    "exposures.decision_exposures": lambda checkpoint: checkpoint["exposures"].update(decision_exposures=1),
    "exposures.order_hash": lambda checkpoint: checkpoint["exposures"].update(order_hash="0"),
    "step is 11": lambda checkpoint: checkpoint.update(step=11),
}


@pytest.mark.parametrize("message", ALTERATIONS)
def test_a_checkpoint_that_contradicts_itself_is_refused_by_field(paused, message):
    paused.rewrite_newest(ALTERATIONS[message])
    with pytest.raises(UserError, match=message):
        paused.train("run.allow_inexact=true")


def test_an_earlier_cm6_needs_consent_and_is_recorded(paused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cm6, "__version__", "0.0.9")
        with pytest.raises(UserError, match=r"cm6 is \S+ in the run and 0.0.9 now.*run.allow_inexact"):
            paused.train()
        paused.train("run.allow_inexact=true", "run.stop_after_step=14")
        report = paused.train().report
    assert (report["exact"], report["inexact"]) == (False, ["cm6"])


def test_another_torch_needs_consent(paused):
    paused.rewrite_newest(lambda checkpoint: checkpoint["environment"].update(torch="2.0.0", cm6="0.1.0"))
    with pytest.raises(UserError, match=r"torch is 2.0.0 in the run and \S+ now\. Go back"):
        paused.train()
    assert paused.train("run.allow_inexact=true").report["inexact"] == ["torch"]


def test_resume_names_a_checkpoint_but_not_a_terminal_one(new_light, light_reference):
    assert new_light().train(resume=light_reference.checkpoint(10)).result == light_reference.result
    with pytest.raises(UserError, match="terminal is true"):
        new_light().train(resume=light_reference.checkpoint(STEPS))


@pytest.mark.parametrize("from_a_copy", [False, True])
def test_repeating_a_command_with_resume_goes_back_only_once(paused, light_reference, tmp_path, from_a_copy, capsys):
    named = shutil.copy(paused.checkpoint(5), tmp_path / "copy.pt") if from_a_copy else paused.checkpoint(5)
    paused.train("run.stop_after_step=7", resume=named)
    assert paused.checkpoint_steps() == [0, 5, 7]
    assert paused.checkpoint(12).with_suffix(".pt.superseded").exists()
    paused.train("run.stop_after_step=9", resume=named)
    named.unlink()
    for _ in range(2):
        assert paused.train(resume=named).result == light_reference.result
    assert re.findall(r"Resuming after step (\d+)", capsys.readouterr().out) == ["5", "7", "9"]
    assert paused.losses.read_bytes() == light_reference.losses.read_bytes()


def test_resume_stays_applied_in_a_moved_run_and_applies_again_if_nothing_else_is_sound(
    paused, light_reference, tmp_path
):
    paused.train("run.stop_after_step=7", resume=paused.checkpoint(5))
    moved = Run(paused.path.rename(tmp_path / "moved"), paused.data, paused.settings)
    assert moved.train("run.stop_after_step=6", resume=moved.checkpoint(5)).state == ("finished", STEPS)

    run = Run(tmp_path / "other", paused.data, paused.settings)
    run.train("run.stop_after_step=7", resume=light_reference.checkpoint(5))
    for step in run.checkpoint_steps():
        DAMAGE["truncated"](run.checkpoint(step))
    assert run.train(resume=light_reference.checkpoint(5)).result == light_reference.result


def test_another_programs_results_are_refused(light):
    light.path.mkdir()
    light.results.write_text('{"accuracy": 1}')
    with pytest.raises(UserError, match=r"is not a cm6 run folder.*training_results\.json"):
        light.train()


def test_resume_does_not_take_over_another_runs_folder(new_light, light_reference):
    other = new_light().train("train.seed=1", "run.stop_after_step=12")
    with pytest.raises(UserError, match=r"train\.seed is 1 in the run and 0 now"):
        other.train(resume=light_reference.checkpoint(5))
    assert other.checkpoint_steps() == [0, 5, 10, 12]


def test_a_named_checkpoint_that_is_damaged_is_refused(paused):
    flip_a_weight(paused.checkpoint(10))
    with pytest.raises(UserError, match="model is missing or does not match its checksum"):
        paused.train(resume=paused.checkpoint(10))


@pytest.fixture(scope="module")
def with_frozen_weights(tmp_path_factory):
    """A run that has ended, and one that was launched for a single step."""
    return [scripts.fit("arrays", tmp_path_factory.mktemp("frozen"), {"run.stop_after_step": n}) for n in (None, 1)]


@pytest.mark.parametrize("damage", ["a flipped bit", "cut off", "missing"])
def test_damaged_frozen_weights_are_named_and_the_advice_restores_them(with_frozen_weights, tmp_path, cm6, damage):
    straight, spare = with_frozen_weights
    run = scripts.fit("arrays", tmp_path / "run", {"run.stop_after_step": 4})
    frozen = run.path / "checkpoints/frozen.safetensors"
    {"a flipped bit": flip_bit, "cut off": lambda path: os.truncate(path, 999), "missing": os.remove}[damage](frozen)
    with pytest.raises(UserError, match=r"^\S*frozen\.safetensors is missing or damaged") as caught:
        scripts.fit("arrays", run.path)
    assert "start again" not in str(caught.value)
    assert "frozen.safetensors is missing or damaged" in cm6("export", run.path, status=2)
    assert "frozen.safetensors is missing or damaged" in str(run.verify())

    shutil.copy(spare.path / "checkpoints/frozen.safetensors", frozen)
    assert scripts.fit("arrays", run.path).results == straight.results
