"""Real kinds of training script train as their plain loops do, through a pause and on any number of processes."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.job import CHECKOUT
from benchmarks.warm import WarmJob
from tests.harness import DEVICES
from tests.loops import kinds

PAUSE = 6  # in the middle of an epoch
each_kind = pytest.mark.parametrize("kind", kinds.KINDS, ids=lambda kind: kind.__name__)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def straight(tmp_path_factory, device):
    """For a kind, its run that never stopped, and the noise that this drew."""
    folder, made = tmp_path_factory.mktemp("straight"), {}

    def of(kind):
        if kind not in made:
            kinds.DRAWN.clear()
            made[kind] = kinds.fit(kind, folder / kind.__name__, device), [noise.cpu() for noise in kinds.DRAWN]
        return made[kind]

    return of


@pytest.fixture(scope="module")
def moved(tmp_path_factory, device):
    """Every second kind goes from one process to two. The others have begun on two, and are yet to end on one."""
    folder = tmp_path_factory.mktemp("moved")
    for kind in kinds.KINDS[::2]:
        kinds.fit(kind, folder / kind.__name__, device, PAUSE)
    stops = {kind.__name__: PAUSE if number % 2 else None for number, kind in enumerate(kinds.KINDS)}
    with WarmJob(
        [folder, device, json.dumps(stops)], script=Path(kinds.__file__), environment={"PYTHONPATH": str(CHECKOUT)}
    ) as job:
        assert job.wait() == 0, job.output
    return folder


def epochs_of(run, loader):
    fed, steps = run.exposures(), []
    for step in np.unique(fed["step"]):
        states, lanes = (fed[name][fed["step"] == step] for name in ("state", "lane"))
        parts = [states, *(states[lanes == lane] for lane in np.unique(lanes))]
        whole, *by_lane = (loader.collate_fn([loader.dataset[state] for state in part]) for part in parts)
        steps.append(SimpleNamespace(whole=whole, lanes=by_lane))
    size = len(list(loader.batch_sampler))
    assert len(steps) % size == 0
    return [steps[start : start + size] for start in range(0, len(steps), size)]


@each_kind
def test_it_ends_with_the_weights_of_its_plain_loop(straight, kind):
    run, noise = straight(kind)
    torch.manual_seed(0)
    plain, trained = kind(None), run.model()
    first = torch.nn.utils.parameters_to_vector(plain.parameters()).detach()
    plain.noise = lambda *_: noise.pop(0)
    plain.plain(epochs_of(run, kind.loader()))
    assert not noise
    torch.testing.assert_close(dict(trained.named_parameters()), dict(plain.named_parameters()), rtol=1e-4, atol=2e-5)
    assert (torch.nn.utils.parameters_to_vector(plain.parameters()) - first).abs().max() > 0.05
    if kind is kinds.Ema:
        torch.testing.assert_close(trained.ema.state_dict(), plain.ema.state_dict())


@each_kind
def test_it_ends_bitwise_identical_after_a_pause_and_a_move_and_verifies(straight, moved, kind, device):
    run = kinds.fit(kind, moved / kind.__name__, device)
    assert run.results == straight(kind)[0].results
    assert run.results["exact"]
    assert run.verify(full=True)["status"] == "PASS"


def test_a_weighted_samplers_classes_come_as_often_as_its_weights_say(straight):
    states = straight(kinds.Weighted)[0].exposures()["state"]
    assert len(states) == 3 * 50
    assert np.mean(states % 4 == 1) == pytest.approx(90 / 121, abs=0.1)
    assert not np.array_equal(states[:50], states[50:100])


def test_each_step_is_one_of_the_samplers_buckets_and_a_sorted_batch_has_no_loss_under_a_wrong_sample(straight):
    fed, buckets = straight(kinds.Buckets)[0].exposures(), kinds.Buckets.loader().batch_sampler.batches
    steps = [fed["state"][fed["step"] == step].tolist() for step in np.unique(fed["step"])]
    assert sorted(steps[: len(buckets)]) == sorted(steps[len(buckets) :]) == sorted(buckets)
    assert steps[: len(buckets)] != steps[len(buckets) :]
    assert np.isnan(fed["loss"]).all()
