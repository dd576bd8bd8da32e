"""`cm6 effect --without`, beside the branches that it stands for."""

import numpy as np
import pytest
import torch

import cm6 as api
from cm6.effect.verdict import judged
from cm6.train import main
from tests.api.conftest import TASKS
from tests.api.tasks import Plain, some_arrays
from tests.harness import Run


def odd_rows(count, seed):
    """A kind of image that no other row has."""
    rows = some_arrays(count, seed)
    rows["image"][:, 0, :2] -= 9
    return rows | {"label": np.full(count, 2)}


@pytest.fixture
def run(tmp_path):
    """Rows 0 to 11 are odd."""
    odd, others = odd_rows(12, 0), some_arrays(188, 2)
    rows = {name: np.concatenate([odd[name], others[name]]) for name in odd}
    api.prepare_arrays(rows, tmp_path / "data", validation=some_arrays(40, 1), passes=4)
    settings = f"model.kind={TASKS}:Plain", "train.lr=0.02", "run.checkpoint_every=10", "run.keep_last=9"
    np.savetxt(tmp_path / "odd.txt", range(12), "%d")
    return Run(tmp_path / "run", tmp_path / "data", settings).train().path


@pytest.mark.parametrize("flags", [(), ("--from-step=14",)])
def test_its_change_on_new_rows_is_that_of_the_trained_branch(cm6, run, tmp_path, flags):
    np.savez(tmp_path / "new.npz", **(new := odd_rows(20, 5)))
    listed, target = ("--without", tmp_path / "odd.txt", *flags), ("--rows", tmp_path / "new.npz", "--trust-code")
    report = cm6("effect", run, *listed, *target, "--json", "--html", tmp_path / "e.html")
    assert main(["--config", cm6("branch", run, *listed, "--out", tmp_path / "branch", "--json")["config"]]) == 0
    batch = {name: torch.from_numpy(array) for name, array in new.items()}
    before, after = (api.Run(path).model(Plain)(batch).mean().item() for path in (run, tmp_path / "branch"))
    assert report["target"]["change"] == pytest.approx(after - before, rel=1e-4)
    assert (len(report["target"]["placebo_changes"]), report["target"]["beyond_placebos"]) == (4, True)
    assert not report["target"]["chosen_by_blame"]
    assert (tmp_path / "e.html").read_text().count("<svg") == 4

    trained = cm6("effect", run, tmp_path / "branch", *target, "--json")
    assert [trained[name] for name in ("withheld", "validation")] == [report["withheld"], report["validation"]]
    assert trained["target"]["change"] == report["target"]["change"]
    own = api.Run(run, task=Plain).effect(without=range(12), rows=new, from_step=14 if flags else 1)
    assert own["target"] | {"about": ""} == report["target"] | {"about": ""}


def test_it_says_its_cost_first_and_warns_if_blame_chose_the_list_on_that_target(cm6, run, tmp_path, capsys):
    worst, asked = tmp_path / "worst.csv", api.Run(run, task=Plain)
    worst.write_text(cm6("blame", run, "--trust-code", "--csv", "--top=5%", "--check=0"))
    assert len(worst.read_text().splitlines()) == 1 + 10
    report = asked.effect(without=worst, placebos=3)
    said = capsys.readouterr().err
    assert said.index("blame never saw") < said.index(f"That is {report['steps']} steps") < said.index("will take")
    assert (report["target"]["chosen_by_blame"], "blame never saw" in report["verdict"]) == (True, True)
    assert not asked.effect(without=worst, rows=some_arrays(30, 7), placebos=0)["target"]["chosen_by_blame"]


def test_what_can_have_no_answer_is_refused(cm6, run, tmp_path):
    listed = "--trust-code", "--without", tmp_path / "odd.txt"
    assert "Name either" in cm6("effect", run, "--trust-code", status=2)
    assert "Name either" in cm6("effect", run, run, *listed, status=2)
    assert "3 or more" in cm6("effect", run, *listed, "--placebos=2", status=2)
    assert "--from-step" in cm6("effect", run, *listed, "--from-step=9999", status=2)
    for ids, cause in (([True, False], "not a mask"), ([9999], "9,?999"), ([], "none of the listed")):
        with pytest.raises(api.UserError, match=cause):
            api.Run(run, task=Plain).effect(without=ids)


@pytest.mark.parametrize("placebos", [3, 4, 10])
def test_the_verdict_on_a_target_is_false_about_one_time_in_twenty(placebos):
    rng, lists, verdicts = np.random.default_rng(0), np.arange(placebos + 1)[:, None], []
    for ours, *others in rng.normal(1, 3, (1500, placebos + 1)):
        target = {"about": "it", "change": ours, "placebo_changes": others}
        verdicts.append(judged([{"own": None, "validation": None}], lists, target)["target"]["beyond_placebos"])
    assert 0.025 < np.mean(verdicts) < 0.055
