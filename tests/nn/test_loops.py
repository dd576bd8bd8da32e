import json
import random
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from cm6.chess.play.uci import serve
from cm6.data.opening import open_curriculum
from cm6.hardware.randomness import seeded_state
from cm6.nn.trunk import Trunk, even_trajectory, short_trajectory, with_elapsed
from tests.chess.model.test_models import model
from tests.harness import logits

VECTORS = json.loads((Path(__file__).parent.parent / "vectors/trajectories.json").read_text())
CPU = torch.device("cpu")


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["unit"])
def test_short_trajectories_equal_the_reference(case):
    random.seed(case["seed"])
    assert [short_trajectory(case["max_loops"]) for _ in case["first_draws"]] == case["first_draws"]


def test_a_budget_takes_even_steps_on_the_grid_with_the_larger_first():
    for loops in range(2, 13):
        for budget in range(1, loops + 1):
            trajectory = even_trajectory(loops, budget, CPU).tolist()
            sizes = [size for _, size in trajectory]
            assert (len(sizes), sum(sizes), sorted(sizes, reverse=True)) == (budget, loops, sizes)
            assert sizes[0] - sizes[-1] <= 1
            assert list(map(tuple, trajectory)) == with_elapsed(sizes)


@pytest.fixture(params=["board", "causal"])
def looped(request):
    net = model(kind=request.param, loops=4)
    torch.nn.init.normal_(net.trunk.modulation.out.weight, generator=torch.Generator().manual_seed(0))
    return net


@pytest.fixture
def rows(data):
    curriculum = open_curriculum(data)
    return [torch.tensor(slots[:6].astype(int)) for slots in (curriculum.x, curriculum.y)]


def test_the_objective_and_its_gradient_are_as_designed(looped, rows):
    (x, y), short = rows, torch.tensor(with_elapsed([3, 1]))
    answer = looped({"x": x, "y": y, "short": short})
    loss, objective = answer.loss, answer.objective
    full, brief = (looped.trunk(looped.embed(x), None, path) for path in (torch.tensor(with_elapsed([1] * 4)), short))
    losses = [functional.cross_entropy(looped.predict(h, x).flatten(0, 1), y.flatten()) for h in (full, brief)]
    expected = losses[0] + 0.1 * losses[1] + 0.1 * functional.mse_loss(brief, full.detach())
    torch.testing.assert_close((loss.mean(), objective.mean()), (losses[0], expected))
    weights = list(looped.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(total, weights) for total in (objective.mean(), expected)))


def test_both_elapsed_time_and_step_size_reach_the_blocks(looped, rows):
    h = looped.embed(rows[0])
    plain, later, longer = (looped.trunk(h, None, torch.tensor([step])) for step in ((0, 1), (1, 1), (0, 2)))
    assert not torch.allclose(plain, later)
    assert not torch.allclose(plain, longer)


def test_looping_lets_no_prediction_see_its_target(looped, rows):
    x = rows[0]
    for slot in (120, 121):
        changed = x.clone()
        changed[:, slot] ^= 1
        assert torch.equal(logits(looped, changed)[:, : slot - 119], logits(looped, x)[:, : slot - 119])
    torch.testing.assert_close(looped.judge(x[:, :120])[0](x[:, None, 120:])[:, 0], logits(looped, x))


def test_each_lane_draws_its_trajectories_from_its_own_generator(run, monkeypatch):
    drawn, forward = [], Trunk.forward

    def spy(trunk, h, mask=None, trajectory_S2=None):
        if trajectory_S2 is not None:
            drawn.append(trajectory_S2[:, 1].tolist())
        return forward(trunk, h, mask, trajectory_S2)

    monkeypatch.setattr(Trunk, "forward", spy)
    run.train("model.loops=6", "train.max_steps=5")
    del drawn[:-10]  # those of the checks before step 1
    for lane in range(2):
        random.setstate(seeded_state(0, lane, CPU)["python"])
        assert drawn[lane::2] == [short_trajectory(6) for _ in range(5)]


def test_eval_and_uci_take_a_smaller_budget(run, reference, cm6):
    run.train("model.loops=3")

    def loss(*flags):
        return cm6("eval", run.path, "--theory", "--json", *flags)["theory"]["book"]["loss"]

    def answer(loops):
        lines = []
        serve(run.path, ["go"], lines.append, loops=loops)
        return lines

    assert loss() == loss("--loops", 3) != loss("--loops", 2) != loss("--loops", 1)
    assert answer(None) == answer(3) != answer(1)
    assert "from 1 to 3" in cm6("eval", run.path, "--loops", 4, status=2)
    assert "this one was not" in cm6("eval", reference.path, "--loops", 1, status=2)
