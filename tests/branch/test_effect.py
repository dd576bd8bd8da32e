import numpy as np
import pytest
import torch

import cm6 as api
from cm6.effect.verdict import judged
from tests.api.conftest import TASKS
from tests.api.tasks import Plain, some_arrays
from tests.harness import Run


@pytest.fixture
def planted(tmp_path):
    """Rows 0 to 11 are a kind of image that no other row has. Returns the run and all rows."""
    rows = some_arrays(200)
    rows["image"][:12, 0, :2] -= 9
    rows["label"][:12] = 2
    api.prepare_arrays(rows, tmp_path / "data", validation=some_arrays(40, 1), passes=4)
    return Run(tmp_path / "run", tmp_path / "data", (f"model.kind={TASKS}:Plain", "train.lr=0.02")).train(), rows


def test_a_planted_effect_stands_out_from_its_placebos_and_a_placebos_does_not(
    cm6, planted, branch_of, listing, tmp_path
):
    (run, rows), flags = planted, ("--without", listing(range(12)))
    branch, _ = branch_of(run, *flags, name="<b>")
    placebos = [branch_of(run, *flags, f"--placebo={seed}", name=f"placebo{seed}")[0].path for seed in (1, 2, 3)]
    report = cm6("effect", run.path, branch.path, *placebos, "--trust-code", "--json", "--html", tmp_path / "e.html")

    batch = {name: torch.from_numpy(array[:12]) for name, array in rows.items()}
    before, after = (api.Run(one.path).model(Plain)(batch).detach().numpy() for one in (run, branch))
    mean, reach = float((after - before).mean()), 2.201 * float(np.std(after - before, ddof=1)) / 12**0.5
    assert report["withheld"]["mean_change"] == pytest.approx(mean, rel=1e-4)
    assert report["withheld"]["interval"] == pytest.approx([mean - reach, mean + reach], abs=0.02 * reach)
    validation = [one.report["metrics"]["validation"]["all"]["loss"] for one in (run, branch)]
    assert report["validation"]["mean_change"] == pytest.approx(validation[1] - validation[0], abs=1e-6)
    assert len(report["placebos"]) == 3
    own = {name: torch.from_numpy(array[np.loadtxt(placebos[0] / "without.txt", int)]) for name, array in rows.items()}
    before, after = (api.Run(path).model(Plain)(own).mean().item() for path in (run.path, placebos[0]))
    assert report["placebos"][0]["own"]["mean_change"] == pytest.approx(after - before, rel=1e-3)
    assert report["beyond_placebos"]["own"]
    page = (tmp_path / "e.html").read_text()
    assert (page.count("<svg"), page.count("<circle"), page.count("<b>")) == (3, 12, 0)

    others = cm6("effect", run.path, *placebos, branch.path, "--trust-code", "--json")
    assert others["beyond_placebos"] == {"own": False, "validation": False}
    assert "own excluded samples" not in cm6("effect", run.path, branch.path, "--trust-code")
    for few in (placebos[:2], placebos[:1] * 3):
        assert "Can't tell" in cm6("effect", run.path, branch.path, *few, "--trust-code")
    smaller, _ = branch_of(run, "--without", listing(range(20, 25)), name="smaller")
    assert "is not a placebo for this branch" in cm6(
        "effect", run.path, branch.path, smaller.path, "--trust-code", status=2
    )


def test_effect_runs_no_code_unasked_and_needs_ended_runs_of_one_model(cm6, parent, reference, branch_of, listing):
    branch, _ = branch_of(parent, "--set=train.lr=0.1", train=False)
    assert "has not ended" in cm6("effect", parent.path, branch.path, "--trust-code", status=2)
    assert "--trust-code" in cm6("effect", parent.path, parent.path, status=2)
    assert "excludes no sample" in cm6("effect", parent.path, parent.path, "--trust-code", status=2)
    for name, cause in (("train.lr=0.1", "train.lr is"), ("run.deadline=0s", "steps is 15 in the run")):
        other, _ = branch_of(parent, "--without", listing([3]), f"--set={name}", name=name)
        assert cause in cm6("effect", parent.path, other.path, "--trust-code", status=2)
    assert "must be a branch of" in cm6("effect", reference.path, parent.path, status=2)


@pytest.mark.parametrize("placebos", [3, 5, 20])
def test_a_verdict_on_nothing_is_rare(placebos):
    rng, lists = np.random.default_rng(0), np.arange(placebos + 1)[:, None]
    runs = (
        [{name: {"mean_change": 1 + rng.normal()} for name in ("own", "validation")} for _ in lists] for _ in range(600)
    )
    assert 0.02 < np.mean([any(judged(changed, lists)["beyond_placebos"].values()) for changed in runs]) < 0.07
