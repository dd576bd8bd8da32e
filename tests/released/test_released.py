"""What a release stored opens, resumes and answers as it did, and its configs give the weights that they gave."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

from cm6.config.loading import SHIPPED, load_config, with_former_values
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from cm6.train.command import read_config
from cm6.train.device import set_up_hardware
from cm6.train.launch import launch
from cm6.train.team import Team
from tests.harness import contents
from tests.released.freeze import CURRICULA, PAUSE, QUESTIONS, RUNS, check_out, training_arguments, write_with

RELEASE = "fb52beb"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name(f"{RELEASE}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def written_here(stored, tmp_path_factory):
    """The release's files from this kind of CPU and this torch, on which alone the bytes can be the same."""
    here = set_up_hardware("cpu", "fp32", 1, Team(0, 1, 0, 1, None, None)).environment()
    there = read_checkpoint(RunFolder(stored / "paused/tiny").checkpoint(PAUSE))["environment"]
    if here | {"cm6": ""} == there | {"cm6": ""}:
        return stored
    folder = tmp_path_factory.mktemp("release")
    try:
        release = check_out(RELEASE, folder / "source")
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip(f"needs the CPU and torch of the stored files, or the commit {RELEASE} to write them again")
    return write_with(release, folder / "files")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda files: monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))


def train(name, folder, *more, resume=None):
    launch(read_config([*training_arguments(name, folder), *more]), resume)
    return RunFolder(Path(folder))


def outcome(run):
    return run.final_state.read_bytes(), run.results.read_bytes(), run.losses.read_bytes()


def assert_resumed_alike(run, straight):
    assert run.final_state.read_bytes() == straight.final_state.read_bytes()
    assert run.read_results() == straight.read_results() | {"not_measured": ["arithmetic", "content"]}


def assert_says_as_much(now, then, where=""):
    """An answer may gain keys. Other CPUs round differently."""
    if isinstance(then, dict):
        for key in then:
            assert_says_as_much(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_says_as_much(*pair, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=1e-3) if isinstance(then, float) else then), where


def without_pretend_labels(answer):
    """The release took every window of tokens for an ordinary opening position of source 0."""
    if answer.get("type") == "curriculum":
        return answer | {"breakdown": {"all": answer["breakdown"]["0/0/0"]}}
    for key in {"showings", "hardest"} & set(answer):
        answer[key] = [at | dict.fromkeys(("source", "phase", "kind")) for at in answer[key]]
    return answer | {"loss_by_showing": {}} if "loss_by_showing" in answer else answer


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_command_answers_as_it_did(stored, cm6, monkeypatch, question):
    monkeypatch.chdir(stored)
    then = json.loads(Path("answers.json").read_text())[question]
    if any(word.endswith(("/text", "/tokens")) for word in question.split()):
        then = without_pretend_labels(then)
    assert_says_as_much(cm6(*question.split(), "--json"), then)


@pytest.mark.parametrize("name", CURRICULA)
def test_the_same_input_gives_the_same_curriculum(stored, enter, cm6, name):
    enter(stored)
    cm6("prepare", *CURRICULA[name].split(), "--out=again")
    now, then = contents(Path("again")), contents(Path("data", name))
    assert_says_as_much(*(json.loads(files.pop("manifest.json")) for files in (now, then)))
    assert now == then


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_on_any_cpu_to_nearly_the_same_losses(stored, enter, name):
    enter(stored)
    run, straight = train(name, f"paused/{name}", "--set=run.allow_inexact=true"), RunFolder(Path("finished", name))
    results = run.read_results()
    assert "cm6" not in results["inexact"]
    assert results["exposures"] == straight.read_results()["exposures"]
    np.testing.assert_allclose(*(np.fromfile(one.losses, "<f4") for one in (run, straight)), atol=0.05)


@pytest.mark.parametrize("name", RUNS)
def test_the_command_that_started_a_run_carries_it_on_to_the_same_bytes(written_here, enter, cm6, capsys, name):
    enter(written_here)
    run = train(name, f"paused/{name}")
    assert f"Resuming after step {PAUSE}" in capsys.readouterr().out
    assert_resumed_alike(run, RunFolder(Path("finished", name)))
    assert outcome(run)[2] == outcome(RunFolder(Path("finished", name)))[2]
    assert cm6("compare", run.path, f"finished/{name}", "--json")["status"] == "PASS"
    for folder, checked in ((run.path, f"up to step {PAUSE}"), (f"finished/{name}", "up to step 8")):
        assert f"hashed no content, {checked}" in cm6("verify", folder, "--full", "--data", f"data/{RUNS[name][1]}")
    assert cm6("replay", f"finished/{name}", "--data", f"data/{RUNS[name][1]}", "--json")["status"] == "PASS"


@pytest.mark.parametrize("name", RUNS)
def test_a_released_config_gives_the_bytes_that_it_gave(written_here, enter, name):
    enter(written_here)
    now, then = train(name, "again", f"--config=configs/{RUNS[name][0]}.yaml"), RunFolder(Path("finished", name))
    assert outcome(now)[::2] == outcome(then)[::2]
    if RUNS[name][0] == "text":
        results = then.read_results()
        assert now.read_results() == results | {"breakdown": {"all": results["breakdown"]["0/0/0"]}}
    else:
        assert outcome(now) == outcome(then)


@pytest.mark.parametrize("name", ["causal", "cpu", "demo", "looped", "text", "tiny", "two-gpu"])
def test_each_shipped_config_lists_all_that_it_has_changed(stored, name):
    then = load_config(stored / f"configs/{name}.yaml")
    now = with_former_values(load_config(SHIPPED / f"{name}.yaml"), then.model_dump(mode="json"))
    assert (now.model, now.train) == (then.model, then.train)
    assert (now.run.data, now.run.dir, now.run.deadline) == (then.run.data, then.run.dir, then.run.deadline)


def test_a_stored_checkpoint_resumes_in_a_new_folder(written_here, enter):
    enter(written_here)
    run = train("tiny", "again", resume=RunFolder(Path("paused/tiny")).checkpoint(PAUSE))
    assert_resumed_alike(run, RunFolder(Path("finished/tiny")))


@pytest.mark.parametrize("name", RUNS)
def test_launching_a_stored_run_that_has_ended_changes_no_file(stored, enter, capsys, name):
    enter(stored)
    before = contents(Path("finished", name))
    assert contents(train(name, f"finished/{name}").path) == before
    assert "has ended" in capsys.readouterr().out


def test_a_stored_export_is_a_parent_and_is_written_again_alike(stored, enter, cm6):
    enter(stored)
    cm6("export", "finished/tiny", "--out=again")
    assert contents(Path("again")) == contents(Path("export"))
    child = train("tiny", "child", "--set=train.init_from=export").read_results()
    assert (
        child["identity"]["train"]["init_from"]
        == json.loads(Path("export/config.json").read_text())["final_state_sha256"]
    )


def test_stored_runs_verify_on_any_cpu_and_a_stored_child_tells_of_its_parent(stored, cm6, monkeypatch):
    monkeypatch.chdir(stored)
    cm6("verify", "finished/tiny", "--data=data/chess", "--export=export")
    cm6("verify", "paused/text", "--data=data/text")
    assert "Before that, the model had" in cm6("trace", "finished/cpu", "--data=data/chess", "--state=7")
