import os
import random
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch.nn import functional

from cm6.data.gather import gather
from cm6.data.plan import EMPTY
from cm6.distributed.world import join_world
from cm6.feed.prefetch import Feeder
from cm6.hardware.randomness import drawing_from, seeded_state
from cm6.model.building import build_task
from cm6.run.context import build_context
from cm6.run.trainer import Trainer
from tests.harness import DEVICES, ENTRIES, STEPS, logits


@contextmanager
def trainer_of(config):
    with join_world(timedelta(minutes=1)) as world:
        yield Trainer(build_context(config, world), {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["board", "causal"])
@pytest.mark.parametrize("micro_batch", [4, 17, 179])
def test_a_short_last_step_with_an_empty_lane_has_the_gradient_of_one_batch(run, device, kind, micro_batch):
    settings = f"model.kind={kind} train.lanes=4 train.micro_batch={micro_batch} run.device={device}".split()
    config = run.load(*settings, "model.dropout=0", "train.clip_norm=", "train.optimizer=muon", "train.precision=fp32")
    with trainer_of(config) as trainer:
        context = trainer.context
        last = context.plan.steps
        with Feeder(context.curriculum, context.plan, range(4), "blank", context.loader).batches(last) as batches:
            trainer.train_step.backward(next(batches))

    rows = gather(context.curriculum, np.arange(context.plan.cursor(last - 1), ENTRIES)).rows
    assert (context.plan.entries(last) == EMPTY).all(axis=1).any()
    plain = build_task(config.model, context.curriculum.manifest.rows, config.train.seed)
    x, y = (torch.tensor(slots.astype(int)) for slots in rows.values())
    functional.cross_entropy(logits(plain, x).flatten(0, 1), y.flatten()).backward()
    for ours, expected in zip(trainer.task.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad)


def test_each_lane_has_its_own_streams_and_they_carry_on():
    cpu = torch.device("cpu")

    def draw(state):
        with drawing_from(state, cpu):
            return random.random(), np.random.rand(), torch.rand(1).item()

    lanes = [seeded_state(0, lane, cpu) for lane in range(2)]
    draws = [draw(lanes[lane]) for lane in (0, 1, 0, 1)]
    assert len({number for three in draws for number in three}) == 12
    alone = seeded_state(0, 1, cpu)
    assert [draw(alone), draw(alone)] == draws[1::2]


def test_a_lane_draws_what_plain_generators_would_whichever_of_them_its_steps_use():
    state, choices = seeded_state(0, 0, torch.device("cpu")), random.Random(0)
    python, numpy = random.Random(), np.random.RandomState()
    python.setstate(state["python"])
    numpy.set_state(state["numpy"])
    pairs = [(random.random, python.random), (random.gauss, python.gauss), (np.random.randn, numpy.randn)]
    for _ in range(2000):
        with drawing_from(state, torch.device("cpu")):
            for ours, plain in choices.choices(pairs, k=choices.randrange(3)):
                assert ours() == plain()


def test_validation_equals_scoring_one_state_at_a_time(reference):
    with trainer_of(reference.load()) as trainer:
        curriculum, model = trainer.context.curriculum, trainer.task.eval()
    model.load_state_dict(reference.newest()["model"])
    losses, hits = [], []
    for x, y in zip(curriculum.val_x.tolist(), curriculum.val_y.tolist(), strict=True):
        found = logits(model, torch.tensor([x]))[0]
        losses.append(functional.cross_entropy(found, torch.tensor(y)).item())
        hits.append(found.argmax(1).tolist() == y)
    expected = {"states": 30, "loss": pytest.approx(np.mean(losses)), "accuracy": np.mean(hits)}
    assert reference.report["metrics"]["validation"]["all"] == expected


@pytest.mark.parametrize("optimizer", ["batched_muon", "muon", "adamw"])
def test_every_weight_learns_and_the_loss_falls(run, optimizer):
    run.train(f"train.optimizer={optimizer}", "train.lr=0.02")
    first, last = (torch.load(run.checkpoint(step), weights_only=True) for step in (0, STEPS))
    assert all(not torch.equal(weight, last["model"][name]) for name, weight in first["model"].items())
    losses = last["metrics"]["steps"]["loss"]
    assert losses[-5:].mean() < 0.85 * losses[0]


def test_clipping_bounds_the_gradient_and_the_norm_is_reported_before_it(run):
    with (
        trainer_of(run.load("train.clip_norm=0.01", "train.optimizer=muon")) as trainer,
        trainer.batches() as batches,
    ):
        norm = trainer.train_step(next(batches)).gradient_norm
    clipped = torch.cat([weight.grad.flatten() for weight in trainer.task.parameters()]).norm()
    assert norm > 0.1
    assert clipped.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("kind", ["board", "causal"])
def test_compiling_gives_one_graph_for_the_model_and_one_for_the_update_which_serve_the_short_step_too(
    run, kind, monkeypatch
):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda model, options, **rest: compile(model, backend=backend, **rest))
    assert run.train("train.compile=true", f"model.kind={kind}").state == ("finished", STEPS)
    assert len(graphs) == 2


def test_a_workspace_for_cublas_in_the_environment_cannot_change_a_result(run, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with trainer_of(run.load()):
        assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ


@pytest.mark.cuda
def test_a_step_never_waits_for_the_gpu(run):
    assert_never_waits(run.load("run.device=cuda"))


def assert_never_waits(config):
    with trainer_of(config) as trainer, trainer.batches() as batches:
        for _ in range(3):  # At first, cm6 looks for hidden state.
            trainer.advance(next(batches))
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.advance(next(batches))
            with pytest.raises(RuntimeError, match="synchroniz"):
                trainer.record()
        finally:
            torch.cuda.set_sync_debug_mode("default")
