"""A DataLoader's batches become the steps, and an epoch ends its last step."""

import numpy as np
import pytest
import torch
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, default_collate

import cm6
from cm6.errors import UserError
from tests.loops.kinds import Buckets, Classifier, points

DATA = points(41)


def fit(data, folder, settings=(), task=Classifier, **more):
    return cm6.fit(task, data, folder, {"run.device": "cpu", **dict(settings)}, config="plain", **more)


def batches_of(run):
    """For each step, the samples of each of its lanes."""
    fed = run.exposures()
    steps = ((fed["state"][at], fed["lane"][at]) for at in (fed["step"] == step for step in np.unique(fed["step"])))
    return [[states[lanes == lane].tolist() for lane in np.unique(lanes)] for states, lanes in steps]


def test_eight_epochs_of_32_samples_are_eight_steps_that_each_have_every_sample_once(tmp_path):
    steps = batches_of(fit(points(32), tmp_path, passes=8))
    assert [[sorted(lane) for lane in lanes] for lanes in steps] == [[list(range(32))]] * 8


def test_dropping_the_tail_drops_each_epochs(tmp_path):
    steps = batches_of(fit(DATA, tmp_path, {"train.micro_batch": 6, "train.tail": "drop"}, passes=2))
    assert [list(map(len, lanes)) for lanes in steps] == [[6, 6]] * 6
    assert len(np.unique(steps[:3])) == len(np.unique(steps[3:])) == 36 < len(np.unique(steps))


@pytest.mark.parametrize("seed", range(6))
def test_each_batch_of_any_size_is_one_step_whose_lanes_share_it_evenly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    batches, lanes = [rng.integers(41, size=size).tolist() for size in rng.integers(1, 15, 5)], seed % 4 + 1
    run = fit(DataLoader(DATA, batch_sampler=batches), tmp_path, {"train.lanes": lanes}, passes=2)
    assert (
        batches_of(run) == [[part.tolist() for part in np.array_split(one, lanes) if len(part)] for one in batches] * 2
    )

    plain = run.model(step=0)
    optimizer = plain.optimizers(None)
    for batch in [*DataLoader(DATA, batch_sampler=batches)] * 2:
        optimizer.zero_grad()
        plain.mean_loss(batch).backward()
        optimizer.step()
    torch.testing.assert_close(run.model().state_dict(), plain.state_dict())


def test_with_a_distributed_sampler_each_lane_gets_the_batches_that_its_rank_would(tmp_path):
    def loader(rank):
        return DataLoader(DATA, 4, sampler=DistributedSampler(DATA, num_replicas=3, rank=rank, seed=5))

    expected, loaders = [], [loader(rank) for rank in range(3)]
    for epoch in range(2):
        for one in loaders:
            one.sampler.set_epoch(epoch)
        expected += map(list, zip(*(one.batch_sampler for one in loaders), strict=True))
    assert batches_of(fit(loader(1), tmp_path, passes=2)) == expected


def test_the_launch_says_which_numbers_of_processes_the_lanes_allow(tmp_path, capsys):
    assert fit(DataLoader(DATA, 12), tmp_path / "one").config.train.lanes == 1
    fit(DataLoader(DATA, 12), tmp_path / "six", {"train.lanes": 6})
    assert "can resume on 1, 2, 3 or 6 process" in capsys.readouterr().out


def test_the_order_depends_on_the_seed_alone_and_the_loader_is_left_as_it_was(tmp_path):
    generator = torch.Generator().manual_seed(3)
    loader, before = DataLoader(DATA, 12, shuffle=True, generator=generator), generator.get_state()
    first, again, other = (
        batches_of(fit(loader, tmp_path / str(number), {"train.seed": seed}, passes=2))
        for number, seed in enumerate((0, 0, 1))
    )
    assert first == again != other
    assert first[:4] != first[4:]
    assert torch.equal(generator.get_state(), before)


def test_samplers_that_split_one_dataset_keep_its_ids_and_validate_once_an_epoch(tmp_path, capsys):
    training, held_out = (DataLoader(DATA, 8, sampler=SubsetRandomSampler(ids)) for ids in (range(30), range(30, 41)))
    run = fit(training, tmp_path, validation=held_out, passes=2)
    said = capsys.readouterr()
    assert sorted(run.exposures()["state"]) == sorted([*range(30)] * 2)
    loss = run.model().mean_loss(default_collate(DATA[30:])).item()
    assert run.results["metrics"]["validation"] == {"all": {"states": 11, "loss": pytest.approx(loss)}}
    assert run.evaluate(held_out)["loss"] == pytest.approx(loss)
    assert ("step 4  validation" in said.out, said.err) == (True, "")


def test_a_resume_with_other_batches_is_refused(tmp_path):
    fit(DataLoader(DATA, 12, shuffle=True), tmp_path, {"run.stop_after_step": 2})
    with pytest.raises(UserError, match="gives other batches than the run began with"):
        fit(DataLoader(DATA, 13, shuffle=True), tmp_path)
    assert fit(DATA, tmp_path).results["steps"] == 4


def test_a_collate_function_that_sorts_is_found_with_a_dataset_too(tmp_path):
    loader = Buckets.loader()
    run = fit(loader.dataset, tmp_path, {"train.micro_batch": 8}, Buckets, collate=loader.collate_fn)
    assert np.isnan(run.exposures()["loss"]).all()
    assert np.isfinite(run.results["metrics"]["train"]["loss"])


SCHEDULERS = {
    "the MNIST example's": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.7),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 2]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 3),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_for_epochs_is_refused_and_with_every_pass_moves_once_an_epoch(tmp_path, name):
    rates = []

    class Scheduled(Classifier):
        wrapped = staticmethod(lambda scheduler: scheduler)

        def optimizers(self, settings):
            assert (settings.steps, settings.steps_per_pass) == (123, 41)
            return (optimizer := SGD(self.parameters(), 0.1)), self.wrapped(SCHEDULERS[name](optimizer))

        def report(self, step, scores):
            rates.append(scores["train/learning_rate"])

    with pytest.raises(UserError, match=r"looks written for epochs.*cm6\.every_pass"):
        fit(DataLoader(DATA), tmp_path, task=Scheduled, passes=3)
    assert not list(tmp_path.glob("checkpoints/*"))

    Scheduled.wrapped = staticmethod(cm6.every_pass)
    fit(DataLoader(DATA), tmp_path, {"run.log_every": 1}, Scheduled, passes=3)
    scheduler, expected = SCHEDULERS[name](SGD([torch.zeros(1)], 0.1)), []
    for _ in range(3):
        expected += scheduler.get_last_lr() * 41
        scheduler.optimizer.step()
        scheduler.step()
    assert rates == expected


def test_epochs_of_different_lengths_each_end_with_a_validation(tmp_path):
    validated = []

    class Growing:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ([index] for index in range(3 + self.epoch))

    class Noting(Classifier):
        def after_validation(self, step, scores):
            validated.append(step)

    fit(DataLoader(DATA, batch_sampler=Growing()), tmp_path, task=Noting, validation=points(5, seed=1), passes=3)
    assert validated == [3, 7, 12]
