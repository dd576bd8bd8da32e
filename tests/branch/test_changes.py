"""`cm6 branch --at` changes settings from a step on, and keeps all that came before."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import cm6 as api
from cm6.config.loading import load_config
from cm6.config.settings import BatchSettings
from cm6.data.plan import EMPTY, Plan
from cm6.errors import UserError
from tests.harness import STEPS, Run, slow
from tests.loops import kinds
from tests.loops.kinds import Classifier, points

CHANGES = "train.lr=0.01", "train.weight_decay=0.5", "train.clip_norm=0.1", "train.micro_batch=3"


def sets(*settings):
    return [f"--set={setting}" for setting in settings]


@pytest.mark.parametrize("seed", range(40))
def test_the_steps_are_those_of_a_loop_that_counts(seed):
    rng = np.random.default_rng(seed)
    lanes, a_pass, passes, by_pass = int(rng.integers(1, 4)), int(rng.integers(1, 40)), 3, bool(seed % 2)
    sizes = {int(step): int(rng.integers(1, 6)) for step in sorted({1, *rng.integers(1, 12, 3)})}
    changes = [{"step": step, "micro_batch": size} for step, size in sizes.items()]
    settings = BatchSettings(
        lanes=lanes, micro_batch=2, split=("contiguous", "strided")[seed % 3 == 0], changes=changes
    )
    plan, cursor, step, size = Plan(a_pass * passes, settings, a_pass, by_pass), 0, 0, 0
    while cursor < a_pass * passes:
        size = sizes.get(step := step + 1, size)
        stop = min(cursor + lanes * size, (cursor // a_pass + 1) * a_pass if by_pass else a_pass * passes)
        entries = plan.entries(step)
        assert (entries.shape, sorted(entries[entries != EMPTY])) == ((lanes, size), list(range(cursor, stop)))
        steps, by_lane = plan.locate(entries[entries != EMPTY])
        assert (set(steps), by_lane.tolist()) == ({step}, (entries != EMPTY).nonzero()[0].tolist())
        cursor = stop
    assert plan.steps == step
    for steps in (range(2, step + 1), range(step, 1, -1)):
        assert [one for span in plan.spans(steps) for one in span] == list(steps)
        assert all(len({plan.entries(one).shape for one in span}) <= 1 for span in plan.spans(steps))


class Standard(Classifier):
    optimizers = api.Task.optimizers


def test_a_branch_is_the_plain_loop_that_changes_those_settings_and_keeps_adams_state(cm6, tmp_path):
    data, settings = points(48), {"train.micro_batch": 6, "train.decay_fraction": 1, "run.checkpoint_every": 2}
    run = api.fit(Standard, data, tmp_path / "run", settings | {"run.keep_last": 9}, passes=3, config="plain")
    report = cm6("branch", run.path, "--at=6", *sets(*CHANGES), "--out", tmp_path / "new", "--json")
    assert (report["from_step"], report["first_difference"], report["steps"]) == (4, 6, 5 + 6 + 8)
    branch = api.fit(Standard, data, tmp_path / "new", passes=3)

    plain, fed = run.model(step=0), branch.exposures()
    groups = [{"params": [one for one in plain.parameters() if one.ndim == ndim], "weight_decay": 0} for ndim in (1, 2)]
    optimizer = torch.optim.AdamW(groups)
    for step in range(1, 20):
        ids, is_late = fed["state"][fed["step"] == step], step >= 6
        assert len(ids) == (6 if is_late else 12)
        optimizer.zero_grad()
        plain.mean_loss(default_collate([data[at] for at in ids])).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1 if is_late else np.inf)
        for group in groups:  # The 7 steps that were left have become 14.
            group["lr"] = 0.01 * (13 - 5 - (step - 5) / 2) / 12 if is_late else 0.001 * (13 - step) / 12
        groups[1]["weight_decay"] = 0.5 if is_late else 0.01
        optimizer.step()
    torch.testing.assert_close(branch.model().state_dict(), plain.state_dict())
    np.testing.assert_array_equal(fed["state"], run.exposures()["state"])
    assert branch.verify(full=True)["status"] == "PASS"


@pytest.mark.parametrize(
    "own", ["train.optimizer=batched_muon", slow("train.optimizer=muon"), slow("train.shard=true")]
)
def test_it_ends_as_its_config_does_from_step_0_on_any_processes_and_is_traced_and_verified(run, cm6, tmp_path, own):
    flags = "--at=12", *sets(*CHANGES, "train.muon_lr=0.001"), "--out", tmp_path / "new"
    cm6("branch", run.train(own).path, *flags)
    changes = f"train.changes={load_config(tmp_path / 'new/config.yaml').model_dump(mode='json')['train']['changes']}"
    branch, whole = (Run(tmp_path / name, run.data, (own, changes)) for name in ("new", "whole"))
    assert branch.torchrun("run.stop_after_step=15").train().result == whole.train().result
    assert branch.losses.read_bytes()[: 11 * 16 * 4] == run.losses.read_bytes()[: 11 * 16 * 4]
    assert branch.state == ("finished", 11 + 31)
    traced = cm6("trace", branch.path, "--step=11-12", "--json")["showings"]
    assert [(one["step"], one["lane"]) for one in traced] == [(11, 0)] * 8 + [(11, 1)] * 8 + [(12, 0)] * 3 + [
        (12, 1)
    ] * 3
    assert cm6("verify", branch.path, "--full", "--json")["status"] == "PASS"


def test_a_later_branch_keeps_earlier_changes_and_overrides_later_ones(light, cm6, tmp_path):
    light.train("train.changes=[{step: 4, lr: 1e-2}, {step: 16, lr: 1e-4, clip_norm: 2}, {step: 20, lr: 1}]")
    cm6("branch", light.path, "--at=9", "--set=train.lr=1e-3", "--out", tmp_path / "new")
    expected = {"step": 4, "lr": 1e-2}, {"step": 9, "lr": 1e-3}, {"step": 16, "clip_norm": 2}
    assert load_config(tmp_path / "new/config.yaml").train.changes == expected


def test_with_its_own_optimizer_train_lr_becomes_the_tasks_rate(tmp_path):
    rates = []

    class Noting(Classifier):
        def report(self, step, scores):
            rates.append(scores["train/learning_rate"])

    settings = {"run.log_every": 1, "train.changes": [{"step": 3, "lr": 1e-3}]}
    api.fit(Noting, Classifier.loader(), tmp_path, settings, config="plain")
    assert rates == pytest.approx([0.1, 0.1, 1e-3, 1e-3])


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        (kinds.Weighted, "train.lr=0.5", "the task's own scheduler decides"),
        (Classifier, "train.weight_decay=0.5", "has its own optimizers"),
        (Standard, "train.micro_batch=2", "as for a DataLoader"),
        (Standard, "train.seed=2", "train.seed can't change"),
        (Standard, "train.muon_lr=0.5", "would change nothing"),
    ],
)
def test_what_the_task_or_its_loader_decides_is_refused(cm6, tmp_path, kind, setting, message):
    run = api.fit(kind, DataLoader(points(24), 8), tmp_path / "run")
    assert message in cm6("branch", run.path, "--at=2", f"--set={setting}", "--out", tmp_path / "new", status=2)
    assert not (tmp_path / "new").exists()


def test_a_step_past_the_end_and_malformed_changes_are_refused(light_reference, cm6, tmp_path):
    flags = f"--at={STEPS + 1}", "--set=train.lr=1", "--out", tmp_path / "new"
    assert "has 23 steps" in cm6("branch", light_reference.path, *flags, status=2)
    for changes in ("[{lr: 1}]", "[{step: 2, lr: -1}]", "[{step: 3, lr: 1}, {step: 2, lr: 1}]", "[{step: 2, seed: 1}]"):
        with pytest.raises(UserError, match=r"train\.changes can't be"):
            load_config(None, [f"train.changes={changes}"])


def test_a_list_that_is_given_with_at_is_excluded_from_that_step_on(parent, branch_of, listing):
    flags = "--without", listing(range(100))
    (_, at), (_, since) = (
        branch_of(parent, *flags, f"{flag}=7", name=flag, train=False) for flag in ("--at", "--from-step")
    )
    assert at["first_difference"] == since["first_difference"] == 7
