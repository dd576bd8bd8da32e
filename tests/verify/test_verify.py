"""Sound runs pass, and each swapped or edited file breaks the link that it belongs to."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from cm6 import prepare_arrays
from cm6.files import json_text, sha256_file
from cm6.store.checkpoint import read_checkpoint, write_checkpoint
from cm6.store.export import write_export
from cm6.store.results import write_results
from cm6.store.weights import load_weights
from cm6.verify.chain import verify
from tests.api.conftest import TASKS
from tests.api.tasks import some_arrays
from tests.harness import Run, Tamper, contents, flip_bit


def results_of(report):
    return {link["link"]: link["result"] for link in report["links"]}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two runs of ten steps from other seeds, each with an export."""
    folder = tmp_path_factory.mktemp("pair")
    prepare_arrays(some_arrays(50), folder / "data", validation=some_arrays(10, seed=1), passes=3)
    for seed, name in enumerate(("run", "other")):
        run = Run(folder / name, folder / "data", (f"model.kind={TASKS}:Plain", "run.checkpoint_every=3"))
        write_export(
            load_weights(run.train(f"train.seed={seed}").path), run.path / "export", {"model.onnx": b"%d" % seed}
        )
    return folder


@pytest.fixture
def copy(pair, tmp_path):
    moved = shutil.copytree(pair, tmp_path / "moved")
    return Run(moved / "run", moved / "data")


def check(run, **options):
    return verify(run.path, run.data, run.path / "export", **{"trust_code": True} | options)


def test_a_moved_run_passes_and_nothing_is_written(copy, cm6):
    before = contents(copy.path.parent)
    assert results_of(check(copy)) == {
        **dict.fromkeys(("settings", "earlier training", "losses", "export"), "hashed"),
        **dict.fromkeys(("curriculum", "step 0", "checkpoints", "replay", "final weights", "results"), "recomputed"),
    }
    assert "steps 10 to 10" in cm6("verify", copy.path, "--task", f"{TASKS}:Plain")
    assert "all 10 steps" in cm6("verify", copy.path, "--trust-code", "--full")
    assert contents(copy.path.parent) == before


def test_without_trust_the_task_is_not_run(copy, cm6):
    found = results_of(check(copy, trust_code=False))
    assert {name for name in found if found[name] == "not checked"} == {"step 0", "replay"}
    report = cm6("verify", copy.path, status=3)
    assert report.splitlines()[-1].startswith("UNPROVEN: the records agree, but 0 of 10 steps were recomputed")
    assert "PASS" not in report
    assert "add --trust-code" in cm6("verify", copy.path, "--full", status=2)
    assert "Say where with --data" in cm6("verify", copy.path, "--data", copy.path, status=2)
    assert "is not a run" in cm6("verify", copy.data, status=2)


@pytest.mark.parametrize("kind", ["board", "looped", "tokens", "own"])
def test_every_kind_passes_in_full_paused_and_after_a_resume_on_two_processes(kind, data, text_data, pair, tmp_path):
    source, *settings = {
        "board": (data,),
        "looped": (data, "model.loops=3"),
        "tokens": (text_data, "model.kind=causal"),
        "own": (pair / "data", f"model.kind={TASKS}:Awkward"),
    }[kind]
    run = Run(tmp_path / "run", source, (*settings, "train.max_steps=7")).train("run.stop_after_step=4")
    paused = verify(run.path, full=True, trust_code=True)
    assert (paused["status"], results_of(paused)["results"]) == ("PASS", "not checked")
    ended = verify(run.torchrun().path, full=True, trust_code=True)
    assert (ended["status"], results_of(ended)["results"]) == ("PASS", "recomputed")


LINKS = {
    "config.yaml": "settings",
    "identity.json": "settings",
    "checkpoints/step-00000000.pt": "step 0",
    "checkpoints/step-00000006.pt": "checkpoints",
    "checkpoints/step-00000010.pt": "checkpoints",
    "exposure_losses.bin": "losses",
    "final_state.npz": "final weights",
    "training_results.json": "results",
    "export/config.json": "export",
    "export/model.safetensors": "export",
    "export/model.onnx": "export",
}


@pytest.mark.parametrize("file", LINKS)
@pytest.mark.parametrize("harm", ["swap", "cut", "remove"])
def test_a_file_that_is_swapped_cut_or_removed_breaks_its_link(copy, file, harm):
    path = copy.path / file
    if harm == "swap":
        shutil.copy(copy.path.parent / "other" / file, path)
    elif harm == "cut":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    else:
        path.unlink()
    deletable = harm == "remove" and file.startswith("checkpoints")
    assert check(copy)["first_broken"] == (None if deletable else LINKS[file])


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json_text(value))


def edit_checkpoint(run, step, change):
    checkpoint = read_checkpoint(run.checkpoint(step))
    change(checkpoint)
    write_checkpoint(run.checkpoint(step), checkpoint)
    return checkpoint


def nudge(checkpoint):
    checkpoint["model"]["net.1.bias"] += 1e-3


def swap_two_losses(run):
    losses = np.memmap(run.losses, "<f4")
    losses[[0, 1]] = losses[[1, 0]]


def reseal_other_data(run):
    tamper = Tamper(run.data)
    getattr(tamper, "train.image")[0] += 1
    tamper.reseal()


def forge_the_end(run):
    run.results.unlink()
    write_results(run, edit_checkpoint(run, 10, nudge))


def forge_the_export(run):
    path = run.path / "export/model.safetensors"
    safetensors.torch.save_file({name: 2 * one for name, one in safetensors.torch.load_file(path).items()}, path)
    edit_json(path.with_name("config.json"), lambda config: config.update(safetensors_sha256=sha256_file(path)))
    sha256 = load_weights(path).sha256
    edit_json(path.with_name("config.json"), lambda config: config.update(final_state_sha256=sha256))


def other_export(run):
    shutil.copytree(run.path.parent / "other/export", run.path / "export", dirs_exist_ok=True)


EDITS = [
    ("curriculum", "sha256 of train.image.npy", lambda run: flip_bit(run.data / "train.image.npy")),
    ("curriculum", "is not the run's", reseal_other_data),
    ("step 0", "net.1.bias comes out differently", lambda run: edit_checkpoint(run, 0, nudge)),
    ("checkpoints", "holds step 3", lambda run: shutil.copy(run.checkpoint(3), run.checkpoint(6))),
    ("checkpoints", "counts", lambda run: edit_checkpoint(run, 3, lambda c: c["exposures"]["counts"].zero_())),
    (
        "checkpoints",
        "were trained on",
        lambda run: edit_checkpoint(run, 3, lambda c: c["proof"]["content"].update(hashes=())),
    ),
    ("losses", "doesn't have the hash", swap_two_losses),
    ("losses", "other losses for step 1", lambda run: np.memmap(run.losses, "<f4")[:1].fill(np.nan)),
    ("replay", "net.1.bias comes out differently", forge_the_end),
    ("results", "train.loss", lambda run: edit_json(run.results, lambda r: r["metrics"]["train"].update(loss=0))),
    ("results", "status.json", lambda run: edit_json(run.status, lambda status: status.update(step=9))),
    ("export", "is another run's", other_export),
    ("export", "the run's weights of step 10", forge_the_export),
    ("export", "of step 5", lambda run: edit_json(run.path / "export/config.json", lambda c: c.update(step=5))),
    ("export", "not reached", lambda run: edit_json(run.path / "export/config.json", lambda c: c.update(step=11))),
]


@pytest.mark.parametrize(("link", "reason", "edit"), EDITS, ids=[f"{link}: {reason}" for link, reason, _ in EDITS])
def test_an_edit_breaks_its_link(copy, cm6, link, reason, edit):
    edit(copy)
    text = cm6("verify", copy.path, "--data", copy.data, "--export", copy.path / "export", "--trust-code", status=1)
    assert reason in text.partition(f"FAIL: the first broken link is {link}: ")[2]


def test_only_a_full_replay_finds_a_forgery_before_the_last_interval(copy):
    edit_checkpoint(copy, 3, nudge)
    assert (check(copy)["status"], check(copy, full=True)["first_broken"]) == ("PASS", "replay")


def test_without_any_checkpoint_a_full_replay_still_proves_the_results(copy):
    shutil.rmtree(copy.checkpoint(0).parent)
    assert [results_of(check(copy, full=full))["results"] for full in (False, True)] == ["not checked", "recomputed"]
    edit_json(copy.results, lambda results: results["metrics"]["validation"]["all"].update(loss=0))
    assert check(copy, full=True)["first_broken"] == "results"


def test_an_export_of_a_step_that_is_no_longer_kept_is_recomputed(copy):
    shutil.rmtree(copy.path / "export")
    write_export(load_weights(copy.checkpoint(6)), copy.path / "export", {})
    copy.checkpoint(6).unlink()
    assert results_of(check(copy))["export"] == "recomputed"


def test_other_bytes_from_another_version_of_torch_are_compared_by_value(copy):
    def elsewhere(checkpoint):
        checkpoint["environment"]["torch"] = "2.0"
        checkpoint["rank_rng"][0]["torch"] = torch.get_rng_state()

    edit_checkpoint(copy, 10, elsewhere)
    assert [check(copy, full=full)["status"] for full in (False, True)] == ["CONSISTENT"] * 2


def test_losses_that_were_lost_before_a_resume_are_said_to_be(run, cm6):
    run.train("run.stop_after_step=2").losses.unlink()
    assert "those of 2 steps were lost" in cm6("verify", run.train("run.stop_after_step=4").path)
