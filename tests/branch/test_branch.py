"""A branch is only a saving of time: it ends as its config would from step 0."""

import shutil
from itertools import product

import numpy as np
import pytest
import torch

import cm6 as api
from benchmarks.warm import WarmJob
from cm6.train import main
from tests.api.tasks import Plain, some_arrays
from tests.harness import Run
from tests.mix.parts import by_passes, mixed, part, schedule


def from_step_0(branch):
    again = Run(branch.path.with_name("again"), branch.data)
    assert main(["--config", str(branch.config), "--run-dir", str(again.path)]) == 0
    return again


def same_end(first, second):
    return first.result == second.result and first.losses.read_bytes() == second.losses.read_bytes()


def late_states(parent):
    """Four that only step 8 shows."""
    return [state for state in schedule(parent.data)["record"][112:128].tolist() if state < 160][:4]


def test_with_states_withheld(cm6, parent, branch_of, listing):
    branch, report = branch_of(parent, "--without", listing(ids := late_states(parent)))
    assert (report["first_difference"], report["from_step"], report["withheld_states"]) == (8, 6, 4)
    assert same_end(branch, from_step_0(branch))
    assert branch.result[0] != parent.result[0]
    assert cm6("verify", branch.path, "--full", "--trust-code", "--json")["status"] == "PASS"

    ours, theirs = api.Run(branch.path).exposures(), api.Run(parent.path).exposures()
    kept = ~np.isin(theirs["state"], ids)
    assert all((ours[name] == theirs[name][kept]).all() for name in ("step", "lane", "state", "showing"))
    through = ours["step"] <= 8  # Their dropout stays too, so that step's other rows have the losses that they had.
    assert (ours["loss"][through] == theirs["loss"][kept][through]).all()
    assert (branch.report["exposures"]["withheld_entries"], branch.report["exposures"]["decision_exposures"]) == (
        4,
        232,
    )
    assert "withheld" in cm6("trace", branch.path, f"--state={ids[0]}")
    assert "excluded 4 places in the schedule" in " ".join(cm6("inspect", branch.path).split())


def test_on_another_process_count_and_with_no_parent(parent, branch_of, listing, tmp_path):
    copy = Run(shutil.copytree(parent.path, tmp_path / "parent"), parent.data)
    branch, _ = branch_of(copy, "--without", ids := listing(late_states(parent)), train=False)
    shutil.rmtree(copy.path)
    ids.unlink()
    with WarmJob(["--config", str(branch.config)]) as job:
        assert job.wait() == 0, job.output
        assert "Resuming after step 6" in job.output
    assert same_end(branch, from_step_0(branch))


def test_with_a_longer_mix(cm6, parent, branch_of, tmp_path):
    a, b = (parent.data.with_name(name) for name in "ab")
    longer = mixed(tmp_path / "longer", by_passes({a: 1, b: 2}), by_passes({a: 1}))
    branch, report = branch_of(parent, "--data", longer)
    assert (report["first_difference"], report["cause"]) == (14, "the learning rate")
    assert (report["from_step"], report["steps"]) == (12, 25)
    assert same_end(branch, from_step_0(branch))
    assert cm6("verify", branch.path, "--full", "--trust-code", "--json")["status"] == "PASS"


def test_a_list_goes_to_another_mix_only_where_its_ids_mean_the_same(cm6, parent, branch_of, listing, tmp_path):
    a, b, c = *(parent.data.with_name(name) for name in "ab"), part(tmp_path / "c", 30, 3)
    without, _ = branch_of(parent, "--without", listing([3, 170]))
    swapped = mixed(tmp_path / "swapped", by_passes({b: 2, a: 1}))
    for flags in ([without.path], [parent.path, "--without", listing([3])]):
        assert "mean other samples" in cm6("branch", *flags, "--data", swapped, "--out", tmp_path / "no", status=2)
    more = mixed(tmp_path / "more", by_passes({a: 1, b: 2}), by_passes({c: 1}))
    text = cm6("branch", without.path, "--data", more, "--out", tmp_path / "on")
    assert f"WARNING: the list has no sample of {c}. " in text
    on = Run(tmp_path / "on", more)
    assert branch_of(on, "--set", "train.lr=0.01", name="later", train=False)[1]["parts_not_covered"] == [str(c)]
    assert branch_of(on, "--without", listing([4]), name="traced", train=False)[1]["parts_not_covered"] == []


def test_a_list_is_refused_by_a_curriculum_that_it_was_not_made_for(cm6, parent, branch_of, tmp_path, capsys):
    a, b = (parent.data.with_name(name) for name in "ab")
    (listed := tmp_path / "ids.csv").write_text(cm6("trace", parent.path, "--step=8", "--csv"))
    without, _ = branch_of(parent, "--without", listed, train=False)
    curricula = {
        mixed(tmp_path / "other", by_passes({part(tmp_path / "c", 160, 3): 1, b: 2})): False,
        mixed(tmp_path / "swapped", by_passes({b: 2, a: 1})): False,
        mixed(tmp_path / "longer", by_passes({a: 1, b: 2}), by_passes({a: 1})): True,
    }
    for number, ((data, fits), file) in enumerate(product(curricula.items(), (listed, without.without))):
        flags = "--data", data, "--run-dir", tmp_path / f"run{number}", "--set", f"train.without={file}"
        assert main(["--config", str(parent.config), *map(str, flags)]) == (0 if fits else 2)
        assert ("its ids mean other samples" in capsys.readouterr().err) != fits
    other = Run(tmp_path / "run", next(iter(curricula)), parent.settings).train()
    assert "mean other samples" in cm6("branch", other.path, "--without", listed, "--out", tmp_path / "no", status=2)


@pytest.mark.parametrize(
    ("setting", "first", "start"),
    [
        ("train.decay_fraction=0.4", 11, 9),
        ("train.max_steps=10", 10, 9),
        ("train.lr=0.01", 1, 0),
        ("train.seed=5", 1, 0),
    ],
)
def test_with_another_decay_length_or_setting(parent, branch_of, setting, first, start):
    branch, report = branch_of(parent, "--set", setting)
    assert (report["first_difference"], report["from_step"]) == (first, start)
    assert same_end(branch, from_step_0(branch))
    assert branch.result[0] != parent.result[0]


def test_more_steps_than_the_schedule_has_are_refused_and_a_run_that_was_cut_short_is_extended(
    parent, branch_of, cm6, tmp_path
):
    refusal = cm6("branch", parent.path, "--set=train.max_steps=30", "--out", tmp_path / "no", status=2)
    assert "train.max_steps is 30, but the schedule ends after step 15" in refusal
    assert not (tmp_path / "no").exists()
    short, _ = branch_of(parent, "--set=train.max_steps=10", name="short")
    longer, report = branch_of(short, "--set=train.max_steps=15", name="longer")
    assert (report["steps"], longer.result[0]) == (15, parent.result[0])


def test_a_checkpoint_past_the_first_difference_would_be_noticed(parent, branch_of, monkeypatch):
    monkeypatch.setattr("cm6.branch.branching.first_difference", lambda *_: (13, "a mistake"))
    branch, _ = branch_of(parent, "--set=train.decay_fraction=0.4")
    assert branch.result[0] != from_step_0(branch).result[0]


def test_an_empty_list_gives_the_parents_weights(parent, branch_of, listing):
    branch, report = branch_of(parent, "--without", listing([]))
    assert report["first_difference"] is None
    assert branch.result[0] == parent.result[0]
    assert same_end(branch, from_step_0(branch))


def test_a_withheld_rows_content_changes_nothing(parent, listing, tmp_path):
    """State 0 is the one that blank rows are otherwise made of."""

    def weights(name, image, *settings):
        rows = some_arrays(42)
        rows["image"][[0, 17]] = image
        api.prepare_arrays(rows, tmp_path / f"{name} data")
        return Run(tmp_path / name, tmp_path / f"{name} data", parent.settings).train(*settings).result[0]

    without = f"train.without={listing([0, 17])}"
    assert weights("zero", 0, without) == weights("huge", 1e30, without)
    assert weights("kept zero", 0) != weights("kept one", 1)


def test_the_loss_keeps_its_divisor_and_a_whole_step_can_be_withheld(parent, listing, tmp_path):
    rows = {name: array.repeat(32, 0) for name, array in some_arrays(1).items()}
    api.prepare_arrays(rows, data := tmp_path / "alike")
    plain, ids = (parent.settings[0].replace("Awkward", "Plain"),), schedule(data)["record"]
    full = Run(tmp_path / "full", data, plain).train()
    less = Run(tmp_path / "less", data, plain).train(f"train.without={listing([*ids[:4], *ids[16:]])}")
    norms = [run.newest()["metrics"]["steps"]["gradient_norm"].tolist() for run in (full, less)]
    assert norms[1] == pytest.approx([0.75 * norms[0][0], 0])


@pytest.mark.parametrize("optimizer", ["batched_muon", "adamw"])
def test_a_step_with_no_sample_leaves_a_built_in_model_as_it_is(new_run, reference, listing, optimizer):
    fed = api.Run(reference.path).exposures()
    settings = f"train.without={listing(fed['state'][fed['step'] == 3])}", f"train.optimizer={optimizer}"
    run = new_run().train(*settings, "run.checkpoint_every=1", "run.stop_after_step=4")
    before, empty, after = (torch.load(run.checkpoint(step))["model"] for step in (2, 3, 4))
    torch.testing.assert_close(empty, before, rtol=0, atol=0)
    assert not any(torch.equal(after[name], empty[name]) for name in after if name.endswith("qkv.weight"))


def test_a_placebo_withholds_as_many_others_from_the_same_steps(parent, branch_of, listing):
    fed = api.Run(parent.path).exposures()
    first_steps = fed["step"][np.unique(fed["state"], return_index=True)[1]]
    path, lists = listing(ids := [*late_states(parent), 3, 170]), []
    for number, seed in enumerate((1, 1, 2)):
        placebo, _ = branch_of(parent, "--without", path, f"--placebo={seed}", name=f"p{number}", train=False)
        lists.append(np.loadtxt(placebo.without, int).tolist())
        assert not set(ids) & set(lists[-1])
        doses = ([(state >= 160, np.sum(fed["state"] == state)) for state in one] for one in (ids, lists[-1]))
        assert sorted(next(doses)) == sorted(next(doses))
        assert np.abs(np.sort(first_steps[lists[-1]]) - np.sort(first_steps[ids])).max() <= 1
    assert lists[0] == lists[1] != lists[2]


def test_a_branch_of_a_branch_keeps_its_list(parent, branch_of, listing):
    first, _ = branch_of(parent, "--without", listing([3]), name="first")
    second, report = branch_of(first, "--without", listing(late_states(parent)))
    assert (report["withheld_states"], report["first_difference"]) == (5, 8)
    assert same_end(second, from_step_0(second))


def test_a_games_trace_is_a_list_and_chess_branches_too(cm6, reference, games, branch_of, tmp_path):
    (tmp_path / "some.pgn").write_text("[Event".join((games / "games.pgn").read_text().split("[Event")[:6]))
    (tmp_path / "ids.csv").write_text(cm6("trace", reference.path, "--games", tmp_path / "some.pgn", "--csv"))
    branch, report = branch_of(reference, "--without", tmp_path / "ids.csv")
    assert report["withheld_states"] > 10
    assert same_end(branch, from_step_0(branch))
    before, after = (cm6("trace", run.path, "--games", tmp_path / "some.pgn", "--json") for run in (reference, branch))
    assert after["context_trained"] == 0 < before["context_trained"]
    assert 1 < cm6("effect", reference.path, branch.path, "--json")["withheld"]["groups"] < report["withheld_states"]


def test_tokens_branch_too(text_data, branch_of, listing, tmp_path):
    run = Run(tmp_path / "run", text_data, ("model.kind=causal",)).train()
    branch, report = branch_of(run, "--without", listing(schedule(text_data)["record"][200:203]))
    assert report["from_step"] == 10
    assert same_end(branch, from_step_0(branch))


def test_a_run_does_not_resume_with_another_list(parent, listing, tmp_path):
    run = Run(tmp_path / "run", parent.data, (*parent.settings, f"train.without={listing([1])}"))
    run.train("run.stop_after_step=2")
    listing([2])
    with pytest.raises(api.UserError, match=r"train\.without"):
        run.train()


def test_bad_input_is_refused_and_leaves_no_folder(cm6, parent, listing, tmp_path):
    bare = Run(shutil.copytree(parent.path, tmp_path / "bare"), parent.data)
    for step in (0, 3, 6):
        bare.checkpoint(step).unlink()
    for run, flags, cause in (
        (parent, ["--without", listing([5, 198], "far")], "has the id 198, and the curriculum's last sample id is 197"),
        (parent, ["--without", listing(range(198), "all")], "nothing to train on"),
        (parent, ["--without", listing(range(150), "most"), "--placebo=1"], "too few comparable samples"),
        (parent, ["--without", tmp_path / "none"], "none"),
        (parent, ["--placebo=1"], "--without FILE"),
        (parent, ["--set=train.decoy=1"], "train.decay"),
        (bare, ["--without", listing(late_states(parent))], "step 8, and"),
    ):
        assert cause in cm6("branch", run.path, "--out", tmp_path / "new", *flags, status=2)
        assert not list(tmp_path.glob("*new*"))
    assert "exists" in cm6("branch", parent.path, "--out", bare.path, status=2)


def test_where_rows_act_on_each_other_a_withheld_one_moves_no_later_steps_dropout(tmp_path):
    drawn = {"all": [], "without": []}

    class Drawing(Plain):
        rows_interact = True

        def forward(self, batch):
            drawn[name].append(torch.rand(len(batch["label"])).tolist())
            return super().forward(batch)

    (tmp_path / "ids.txt").write_text("")
    for name in drawn:
        settings = {"train.lanes": 1, "train.micro_batch": 4, "train.without": tmp_path / "ids.txt"}
        first = api.fit(Drawing, some_arrays(12), tmp_path / name, settings).exposures()["state"][0]
        (tmp_path / "ids.txt").write_text(f"{first}")
    assert [len(draws) for draws in drawn["without"][-3:]] == [3, 4, 4]
    assert drawn["all"][-2:] == drawn["without"][-2:]
    assert drawn["all"][-1] != drawn["all"][-2]
