"""Losses that a refactor must leave alone. A change that means to move them also measures the docs' figures again."""

import pytest

from tests.harness import FOUR_LANES, Run

# The first step's loss, the mean over all steps, and the last validation loss.
GOLDEN = {
    "board": (1.76646, 1.04942, 0.68504),
    "causal": (4.33305, 3.28576, 2.92359),
    "looped": (1.64531, 1.03904, 0.67391),
    "muon": (1.76646, 1.08245, 0.70986),
    "batched_muon": (1.76646, 1.08246, 0.70993),
    "tokens": (3.29435, 1.99244, 1.30351),
}
SETTINGS = {
    "causal": ("model.kind=causal",),
    "looped": ("model.loops=3",),
    "muon": ("train.optimizer=muon",),
    "batched_muon": ("train.optimizer=batched_muon",),
    "tokens": ("model.kind=causal",),
}


def losses(folder, data, *settings):
    run = Run(
        folder, data, ("model.dropout=0", "train.optimizer=adamw", "train.lr=0.01", *FOUR_LANES, *settings)
    ).train()
    steps = run.newest()["metrics"]["steps"]["loss"]
    return steps[0].item(), steps.mean().item(), run.report["metrics"]["validation"]["all"]["loss"]


@pytest.mark.parametrize("name", GOLDEN)
def test_the_losses_are_the_recorded_ones(tmp_path, data, text_data, name):
    """Other CPUs round differently, and torch's Muon is in bf16."""
    found = losses(tmp_path, text_data if name == "tokens" else data, *SETTINGS.get(name, ()))
    assert found == pytest.approx(GOLDEN[name], rel=3e-3 if name == "muon" else 1e-4)


def test_one_more_step_of_warm_up_is_noticed(tmp_path, data):
    assert losses(tmp_path, data, "train.warmup_steps=6") != pytest.approx(GOLDEN["board"], rel=1e-4)
