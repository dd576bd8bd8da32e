"""A run outlives changes to cm6: new settings, a new version, and a config file that has moved on."""

import pytest

import cm6
from cm6.config.loading import load_config
from cm6.errors import UserError
from cm6.store.checkpoint import read_checkpoint
from cm6.store.resume import check_resumable
from cm6.train.check import check
from cm6.train.launch import launch
from tests.harness import STEPS, contents


def test_a_later_setting_is_in_the_identity_only_when_it_is_used(run, reference):
    assert "cuda_graphs" not in reference.report["identity"]["train"]
    run.train("run.stop_after_step=2")
    with pytest.raises(UserError, match=r"train\.cuda_graphs is False in the run and True now"):
        run.train("train.compile=true", "train.cuda_graphs=true")


def test_a_later_cm6_resumes_a_run_as_exact(run, reference, monkeypatch):
    run.train("run.stop_after_step=2")
    monkeypatch.setattr(cm6, "__version__", "0.10.0")
    assert run.train().result == reference.result


@pytest.mark.parametrize(("version", "inexact"), [("0.1.0", ["cm6"]), ("0.2.0", [])])
def test_a_gpu_run_from_before_its_kernels_were_fixed_carries_on_with_a_mark(reference, version, inexact):
    checkpoint = read_checkpoint(reference.checkpoint(5))
    checkpoint["environment"] |= {"device": "cuda (H100)", "cm6": version}
    checkpoint["rank_rng"] = [state | {"cuda": state["torch"]} for state in checkpoint["rank_rng"]]
    assert check_resumable(checkpoint, reference.load().run, checkpoint["environment"] | {"cm6": "0.3"}) == inexact


@pytest.fixture
def config_of(run, tmp_path):
    def config_of(text, *overrides):
        (tmp_path / "mine.yaml").write_text(text)
        return load_config(tmp_path / "mine.yaml", [*run.overrides(*overrides), f"run.dir={run.path}"])

    return config_of


CHANGED = "train.lr: 0.01\ntrain.beta1: 0.8\nrun.former_values: [train.lr=2e-3, train.beta1=0.5]\n"


def test_a_run_keeps_the_former_values_that_it_began_with(run, config_of, capsys):
    launch(config_of("train.lr: 0.002\ntrain.beta1: 0.8", "run.stop_after_step=2"))
    check(config_of(CHANGED), None, as_json=False)
    launch(config_of(CHANGED))
    assert "train.lr is 0.002 in the run and 0.01 in the config now" in capsys.readouterr().err
    assert run.state == ("finished", STEPS)
    assert (load_config(run.config).train.lr, load_config(run.config).train.beta1) == (0.002, 0.8)


def test_a_new_run_takes_the_present_values(run, config_of):
    launch(config_of(CHANGED, "train.max_steps=1"))
    assert run.report["identity"]["train"]["lr"] == 0.01


@pytest.mark.parametrize(("began", "asked"), [("0.005", ()), ("0.002", ("train.lr=0.01",))])
def test_another_value_or_one_asked_for_on_the_command_line_is_still_refused(run, config_of, began, asked):
    launch(config_of(f"train.lr: {began}\ntrain.beta1: 0.8", "run.stop_after_step=2"))
    before = contents(run.path)
    with pytest.raises(UserError, match=rf"train\.lr is {began} in the run and 0.01 now"):
        launch(config_of(CHANGED, *asked))
    assert contents(run.path) == before
