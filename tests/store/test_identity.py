"""A run outlives changes to cm6: new settings, a new version, and defaults that have moved on."""

import pytest

import cm6
from benchmarks.job import CHECKOUT
from cm6 import builtin
from cm6.config.loading import load_config, read_request
from cm6.errors import UserError
from cm6.run.launch import launch
from cm6.run.resume import check_resumable
from cm6.store.checkpoint import read_checkpoint
from cm6.train.dry_run import check
from tests.api.tasks import some_arrays
from tests.harness import STEPS, Run, contents


def test_a_later_setting_is_in_the_identity_only_when_it_is_used(run, reference):
    assert "cuda_graphs" not in reference.report["identity"]["train"]
    run.train("run.stop_after_step=2")
    with pytest.raises(UserError, match=r"train\.cuda_graphs is False in the run and True now"):
        run.train("train.compile=true", "train.cuda_graphs=true")


def test_a_later_cm6_resumes_a_run_as_exact(light, light_reference, monkeypatch):
    light.train("run.stop_after_step=2")
    monkeypatch.setattr(cm6, "__version__", "0.10.0")
    assert light.train().result == light_reference.result


@pytest.mark.parametrize(("version", "inexact"), [("0.1.0", ["cm6"]), ("0.2.0", [])])
def test_a_gpu_run_from_before_its_kernels_were_fixed_carries_on_with_a_mark(reference, version, inexact):
    checkpoint = read_checkpoint(reference.checkpoint(5))
    checkpoint["environment"] |= {"device": "cuda (H100)", "cm6": version}
    checkpoint["rank_rng"] = [state | {"cuda": state["torch"]} for state in checkpoint["rank_rng"]]
    assert check_resumable(checkpoint, checkpoint["environment"] | {"cm6": "0.3"}, None, False) == inexact


def again(run, *overrides, config=None, resume=None):
    """A launch that names little but the paths."""
    launch(read_request(config, [f"run.data={run.data}", f"run.dir={run.path}", *overrides]), resume)
    return run


@pytest.mark.parametrize("config", [None, "cpu", CHECKOUT / "configs/causal.yaml"])
def test_a_resume_takes_what_is_not_given_from_the_run_whatever_the_defaults(
    run, reference, monkeypatch, capsys, config
):
    run.train("run.stop_after_step=2", "run.keep_every=7", "run.deadline=9h")
    monkeypatch.setitem(builtin.DEFAULTS, "board", {"lr": 0.5, "optimizer": "adamw"})
    check(read_request(config, [f"run.data={run.data}", f"run.dir={run.path}"]), None, as_json=False)
    assert again(run, "run.keep_last=1", config=config).result == reference.result
    assert run.checkpoint_steps() == [0, 7, 14, 21, STEPS]
    assert "the run keeps the settings that it was started with: " in capsys.readouterr().err


def test_a_checkpoint_brings_its_settings_to_a_new_folder(run, reference):
    assert again(run, "run.device=cpu", resume=reference.checkpoint(20)).result == reference.result


def test_a_pause_allow_inexact_and_paths_are_not_inherited(run, tmp_path):
    run.train("run.stop_after_step=2", "run.allow_inexact=true", f"run.stage_dir={tmp_path / 'stage'}")
    with pytest.raises(UserError, match="No curriculum is named"):
        launch(read_request(None, [f"run.dir={run.path}"]))
    settings = load_config(again(run).config).run
    assert (settings.stop_after_step, settings.allow_inexact, settings.stage_dir) == (None, False, None)


@pytest.mark.parametrize("where", ["a file", "a shipped file that was edited", "--set"])
def test_a_value_that_the_user_gives_is_still_refused(run, tmp_path, where):
    run.train("run.stop_after_step=2")
    before, file = contents(run.path), tmp_path / ("mine.yaml" if where == "a file" else "tiny.yaml")
    file.write_text("train.lr: 0.01\nrun.former_values: [train.lr=3e-3]\n")
    with pytest.raises(UserError, match=r"train\.lr is 0.003 in the run and 0.01 now"):
        again(run, "train.lr=0.01") if where == "--set" else again(run, config=file)
    assert contents(run.path) == before


def test_a_users_task_is_not_inherited_since_a_folder_may_not_name_code(tmp_path):
    code, sign = tmp_path / "mine.py", tmp_path / "imported"
    code.write_text(f"open({str(sign)!r}, 'w').close()\nfrom tests.api.tasks import Plain\n")
    cm6.prepare_arrays(some_arrays(50), tmp_path / "data")
    run = Run(tmp_path / "run", tmp_path / "data", (f"model.kind={code}:Plain", "model.options.hidden=5"))
    run.train("run.stop_after_step=2")
    sign.unlink()
    with pytest.raises(UserError, match=r"model\.kind is mine:Plain in the run and board now"):
        again(run)
    assert not sign.exists()
    assert again(run, f"model.kind={code}:Plain").report["identity"]["model"]["options"] == {"hidden": 5}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("board", ("batched_muon", 3e-3, "auto", 128)),
        ("causal", ("batched_muon", 3e-3, "auto", 128)),
        ("hf", ("adamw", 5e-5, "auto", 4)),
        ("mine.py:Mine", ("adamw", 3e-3, "fp32", 128)),
    ],
)
def test_each_kind_has_its_own_defaults(kind, expected):
    config = load_config(None, [f"model.kind={kind}"])
    assert (config.train.optimizer, config.train.lr, config.train.precision, config.train.micro_batch) == expected
    assert kind != "hf" or config.train == load_config("hf").train
