"""A task's own step and its hooks, beside the rest of cm6: each pair works, or is refused by name."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.optim import SGD
from torch.utils.data import default_collate

import cm6 as api
from cm6.errors import UserError
from tests.loops import kinds
from tests.loops.kinds import Classifier, points

HELD_OUT = points(15, seed=1)


def fit(task, folder, settings=(), **more):
    settings = {"train.lanes": 2, "run.device": "cpu", "run.keep_last": 99, **task.settings, **dict(settings)}
    more = {"validation": task.validation, "passes": task.passes} | more
    return api.fit(task, task.loader(), folder, settings, config="plain", **more)


def assert_same_weights(run, other, **tolerances):
    torch.testing.assert_close(run.model().state_dict(), other.model().state_dict(), **tolerances)


def test_the_default_step_written_out_gives_the_same_weights_and_returns_the_steps_loss(tmp_path):
    returned = []

    class WrittenOut(Classifier):
        def optimize(self, step):
            returned.append((step.number, step.backward().item()))
            step.update()

    own, default = (fit(task, tmp_path / task.__name__, {"train.clip_norm": 0.3}) for task in (WrittenOut, Classifier))
    assert_same_weights(own, default)
    fed = own.exposures()
    assert returned == [(step, pytest.approx(fed["loss"][fed["step"] == step].mean())) for step in range(1, 13)]


def test_accumulating_two_losses_trains_as_their_sum_does(tmp_path):
    class Summed(Classifier):
        def size(self, batch):
            return self.net[0](batch[0]).square().mean(1)

        def forward(self, batch):
            return functional.cross_entropy(self.net(batch[0]), batch[1], reduction="none") + self.size(batch)

    class Accumulating(Summed):
        forward = Classifier.forward

        def optimize(self, step):
            step.backward(self.size)
            assert self.net[2].weight.grad is None
            step.backward(accumulate=True)
            step.update()

    assert_same_weights(fit(Accumulating, tmp_path / "two"), fit(Summed, tmp_path / "one"))


def test_a_batch_is_augmented_once_in_a_step(tmp_path):
    seen = []

    class Twice(kinds.Sam):
        def augment(self, batch):
            return batch[0] + torch.randn_like(batch[0]), batch[1]

        def forward(self, batch):
            seen.append(batch[0].sum().item())
            return super().forward(batch)

    fit(Twice, tmp_path)
    assert seen[-4:-2] == seen[-2:]
    assert len(set(seen[-48:])) == 24


def test_tensorboard_has_each_loss_and_what_report_returns(tmp_path):
    class Showing(kinds.Dcgan):
        def report(self, step, scores):
            return {"samples": self.generator(torch.randn(4, 3, 1, 1)).sigmoid(), "words": "so <b>far", "number": step}

    board = EventAccumulator(str(fit(Showing, tmp_path, {"run.log_every": 4}).path / "tensorboard")).Reload()
    assert [len(board.Scalars(tag)) for tag in ("train/loss", "train/critic_loss", "number")] == [3, 3, 3]
    assert [image.step for image in board.Images("samples")] == [4, 8, 12]
    assert any(tag.startswith("words") for tag in board.Tags()["tensors"])


@pytest.mark.parametrize("kind", [kinds.Dcgan, kinds.Plateau, kinds.Lstm], ids=lambda kind: kind.__name__)
def test_a_branch_ends_as_a_run_that_never_had_the_samples(cm6, tmp_path, kind):
    run = fit(kind, tmp_path / "run", {"run.checkpoint_every": 1})
    fed = run.exposures()
    late = fed["state"][fed["step"] == 3][: 6 if kind is kinds.Lstm else 2]
    np.savetxt(without := tmp_path / "late.txt", late, "%d")
    assert cm6("branch", run.path, "--without", without, "--out", tmp_path / "new", "--json")["from_step"] == 2
    branch, whole = fit(kind, tmp_path / "new"), fit(kind, tmp_path / "whole", {"train.without": without})
    assert branch.results["final_state_sha256"] == whole.results["final_state_sha256"]
    assert branch.results["final_state_sha256"] != run.results["final_state_sha256"]
    assert branch.verify(full=True)["status"] == "PASS"


class Thawing(Classifier):
    """With the standard optimizer. Its first layer joins after step 3, and its last leaves after step 8."""

    optimizers = api.Task.optimizers

    def __init__(self, data):
        super().__init__(data)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        self.net[0].requires_grad_(False)

    def after_step(self, step):
        self.net[0].requires_grad_(step >= 3)
        self.net[4].requires_grad_(step < 8)


@pytest.mark.parametrize("settings", [{}, {"train.shard": True}, {"train.optimizer": "batched_muon"}], ids=str)
def test_the_standard_optimizers_follow_what_after_step_freezes_and_unfreezes(tmp_path, settings):
    settings = settings | {"train.weight_decay": 0, "run.checkpoint_every": 1}
    run = fit(Thawing, tmp_path / "run", settings)
    weights = [run.model(step=step).net for step in range(13)]
    for layer, steps in ((0, range(4, 13)), (4, range(1, 9))):
        moved = [
            step
            for step in range(1, 13)
            if not torch.equal(*(one[layer].weight for one in weights[step - 1 : step + 1]))
        ]
        assert moved == list(steps)
    for stop in (3, 9, None):
        paused = fit(Thawing, tmp_path / "paused", settings | {"run.stop_after_step": stop})
    assert paused.results == run.results
    if "train.optimizer" not in settings:
        plain, fed = run.model(step=0), run.exposures()
        optimizer = torch.optim.Adam(plain.parameters())
        plain.after_step(0)
        for step in range(1, 13):
            optimizer.zero_grad()
            plain.mean_loss(default_collate([points(41)[at] for at in fed["state"][fed["step"] == step]])).backward()
            optimizer.step()
            plain.after_step(step)
        torch.testing.assert_close(run.model().state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["Plateau", "Unfreezing", "Weighted", "Buckets", "Lstm", "T5", "Auroc"])
def test_sharding_changes_no_result(tmp_path, name):
    kind = getattr(kinds, name)
    fit(kind, tmp_path / "sharded", {"train.shard": True, "run.stop_after_step": 6})
    assert_same_weights(fit(kind, tmp_path / "sharded"), fit(kind, tmp_path / "whole"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"), [("Sam", "has its own optimize"), ("Ema", "average of weights in a frozen")]
)
def test_sharding_refuses_by_name_what_needs_whole_weights(tmp_path, name, cause):
    with pytest.raises(UserError, match=rf"train\.shard.*{cause}"):
        fit(getattr(kinds, name), tmp_path, {"train.shard": True})


UNBLAMED = {"Sam": "optimize", "Lstm": "carrie", "T5": "one loss", "Buckets": "order", "Unfreezing": "freez"}


@pytest.mark.parametrize("name", UNBLAMED)
def test_blame_refuses_by_name_what_it_cannot_follow(tmp_path, name):
    kind = getattr(kinds, name)
    with pytest.raises(UserError, match=UNBLAMED[name]):
        fit(kind, tmp_path).blame(kind.loader().dataset[:2])


class Sloped(Classifier):
    """As a physics-informed network does, it takes a gradient in forward."""

    def forward(self, batch):
        x = batch[0].requires_grad_()
        logits = self.net(x)
        (slope,) = torch.autograd.grad(logits[:, 0].sum(), x, create_graph=True)
        return functional.cross_entropy(logits, batch[1], reduction="none") + slope.square().sum(1)


@pytest.mark.parametrize("kind", [kinds.Plateau, kinds.Weighted, kinds.Ema, Sloped], ids=lambda kind: kind.__name__)
def test_blames_forecasts_follow_real_reruns(tmp_path, kind):
    run = fit(kind, tmp_path / "run", validation=HELD_OUT)
    forecast, changes = run.blame(check=0)["forecast"], []
    for state in (forecast.argmin(), forecast.argmax()):
        np.savetxt(without := tmp_path / f"{state}.txt", [state], "%d")
        rerun = fit(kind, tmp_path / f"without {state}", {"train.without": without}, validation=HELD_OUT)
        changes.append(rerun.evaluate()["loss"] - run.evaluate()["loss"])
    assert changes[0] < 0 < changes[1]


def test_a_gradient_in_forward_works_in_validation(tmp_path):
    run = fit(Sloped, tmp_path, validation=HELD_OUT)
    expected = run.model()(default_collate(HELD_OUT)).mean().item()
    assert run.results["metrics"]["validation"]["all"]["loss"] == pytest.approx(expected)


def test_a_sparse_buffer_trains_as_a_dense_one_and_resumes(tmp_path):
    class Graph(Classifier):
        def __init__(self, data, sparse):
            super().__init__(data)
            edges = torch.eye(6).roll(1, 0) + torch.eye(6)
            self.register_buffer("edges", edges.to_sparse() if sparse else edges)

        def forward(self, batch):
            return super().forward(((self.edges @ batch[0].T).T, batch[1]))

    fit(Graph, tmp_path / "sparse", {"model.options.sparse": True, "run.stop_after_step": 5})
    sparse, dense = (
        fit(Graph, tmp_path / name, {"model.options.sparse": name == "sparse"}) for name in ("sparse", "dense")
    )
    torch.testing.assert_close(sparse.model().net.state_dict(), dense.model().net.state_dict())
    assert sparse.verify(full=True)["status"] == "PASS"


def test_a_metric_of_torchmetrics_that_report_computes_changes_nothing(tmp_path):
    from torchmetrics import AUROC

    scores = []

    class Measuring(Classifier):
        def report(self, step, _):
            x, labels = default_collate(HELD_OUT)
            (auroc := AUROC("binary")).update(self.net(x).softmax(1)[:, 1], labels)
            scores.append(auroc.compute().item())

    assert_same_weights(run := fit(Measuring, tmp_path / "with"), fit(Classifier, tmp_path / "without"), rtol=0, atol=0)
    x, labels = default_collate(HELD_OUT)
    assert scores[-1] == pytest.approx(roc_auc_score(labels, run.model().net(x).softmax(1)[:, 1].detach()))


def test_with_after_validation_the_interval_of_validations_is_part_of_the_run(tmp_path):
    fit(kinds.Plateau, tmp_path, {"run.stop_after_step": 5})
    with pytest.raises(UserError, match=r"validate_every is 4 in the run and 3 now"):
        fit(kinds.Plateau, tmp_path, {"run.validate_every": 3})


def test_a_rate_that_after_validation_sets_is_the_new_peak_of_the_decay(tmp_path):
    rates = {}

    class Halving(kinds.Plateau):
        def after_validation(self, step, scores):
            self.plateau.optimizer.param_groups[0]["lr"] /= 2

        def report(self, step, scores):
            rates[step] = scores["train/learning_rate"]

    fit(Halving, tmp_path, {"train.decay_fraction": 1, "run.log_every": 1})
    assert rates == {step: pytest.approx(0.1 / 2 ** ((step - 1) // 4) * (25 - step) / 24) for step in range(1, 25)}


class Mistaken(Classifier):
    def __init__(self, data, mistake):
        super().__init__(data)
        self.mistake, self.turn, self.generator = mistake, 0, np.random.default_rng()

    def clamping(self, batch):
        self.net[0].weight.data.clamp_(-0.1, 0.1)
        return self(batch)

    def optimize(self, step):
        match self.mistake:
            case "a tensor":
                step.backward(torch.ones(()))
            case "across steps":
                step.backward(accumulate=True)
                return
            case "clamping":
                step.backward(self.clamping)
            case "detached":
                step.backward(lambda batch: self(batch).loss.detach())
            case "counting":
                self.turn = 1 - self.turn
            case "another optimizer":
                step.update(SGD(self.parameters(), 0.1))
            case "talking":
                torch.distributed.barrier()
        step.update()


MISTAKES = {
    "a tensor": "Give it a function that takes a batch",
    "across steps": "can't add to the gradient of an earlier step",
    "clamping": r"changes the task's net\.0\.weight",
    "detached": "gave no parameter a gradient",
    "counting": r"changes its turn \(Mistaken\)",
    "another optimizer": r"takes optimizers from step\.optimizers",
    "talking": "barrier",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_an_own_step_is_refused_before_step_1(tmp_path, mistake):
    with pytest.raises(UserError, match=MISTAKES[mistake]):
        fit(Mistaken, tmp_path, {"model.options.mistake": mistake})
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_monitor_that_names_no_score_is_refused_before_step_1(tmp_path):
    with pytest.raises(UserError, match="names 'auc', and the task's scores are auroc, loss"):
        fit(kinds.Auroc, tmp_path, {"train.monitor": "-auc"})


def scalar_task(loss_of, own_step=False):
    class Scalar(Classifier):
        def forward(self, batch):
            return loss_of(self.net(batch[0]), batch[1])

    class InOwnStep(Classifier):
        other = Scalar.forward

        def optimize(self, step):
            step.backward(self.other)
            step.update()

    return InOwnStep if own_step else Scalar


@pytest.mark.parametrize("own_step", [False, True])
def test_a_sum_is_refused_unless_one_lane_has_the_whole_batch(tmp_path, own_step):
    task = scalar_task(nn.CrossEntropyLoss(reduction="sum"), own_step)
    with pytest.raises(UserError, match="returns a sum over its batch"):
        fit(task, tmp_path / "two")
    assert fit(task, tmp_path / "one", {"train.lanes": 1}).results["steps"] == 12


def contrastive(logits, labels):
    return functional.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


def with_divisor(logits, labels):
    weight = torch.tensor([1.0, 9])
    return api.Losses(functional.cross_entropy(logits, labels, weight), weights=weight[labels].sum())


@pytest.mark.parametrize(
    ("loss_of", "is_told"),
    [(lambda *pair: with_divisor(*pair).loss, True), (with_divisor, False), (contrastive, False)],
)
def test_a_weighted_mean_that_lacks_its_divisor_is_told(tmp_path, capsys, loss_of, is_told):
    fit(scalar_task(loss_of), tmp_path)
    assert ("doesn't have its divisor" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize("own_step", [False, True])
def test_a_loss_that_calls_backward_itself_is_refused(tmp_path, own_step):
    def leftover(logits, labels):
        (loss := functional.cross_entropy(logits, labels)).backward(retain_graph=True)
        return loss

    with pytest.raises(UserError, match="calls backward itself"):
        fit(scalar_task(leftover, own_step), tmp_path)


def test_lightnings_methods_are_not_ignored_in_silence(tmp_path, capsys):
    class Hooked(Classifier):
        def on_train_epoch_end(self):
            pass

    class Configuring(Classifier):
        optimizers = api.Task.optimizers

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.1)

    fit(Hooked, tmp_path / "hooked")
    assert "never calls the task's on_train_epoch_end" in capsys.readouterr().err
    with pytest.raises(UserError, match="Rename it to optimizers"):
        fit(Configuring, tmp_path / "configuring")


def test_an_own_step_that_never_updates_is_refused(tmp_path):
    class Forgetful(Classifier):
        def optimize(self, step):
            step.backward()

    with pytest.raises(UserError, match=r"never calls step\.update"):
        fit(Forgetful, tmp_path)


def test_a_wrapped_optimizer_a_kept_metric_and_a_running_best_resume_exactly(tmp_path):
    from torchmetrics import AUROC

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.1})
            self.base = SGD(self.param_groups, momentum=0.9)

        def step(self):
            self.base.step()

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.base.param_groups = self.param_groups

    class Usual(kinds.Auroc):
        passes = 4

        def __init__(self, data):
            super().__init__(data)
            self.auroc, self.best = AUROC("binary"), 0.0

        def optimizers(self, settings):
            return Wrapper(self.parameters())

        def score(self, outputs):
            self.auroc.update(outputs["chance"], outputs["label"])
            return {"auroc": self.auroc.compute()}

        def after_validation(self, step, scores):
            self.best = max(self.best, scores["validation/auroc"])

    fit(Usual, tmp_path / "paused", {"run.stop_after_step": 6})
    paused, straight = fit(Usual, tmp_path / "paused"), fit(Usual, tmp_path / "straight")
    assert (paused.results, paused.results["exact"]) == (straight.results, True)
