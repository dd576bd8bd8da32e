"""A metric that only some rows have is their mean alone: in training's reports, in validation and in eval."""

import numpy as np
import pytest
import torch
from torch import nn

import cm6 as api
from cm6.chess.context import NO_EVAL, NO_RESULT
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Recipe
from cm6.data.opening import open_curriculum
from tests.harness import Run

SETTINGS = {"train.micro_batch": 2, "run.device": "cpu", "run.log_every": 1, "run.checkpoint_every": 2}
NAN = float("nan")


class Gaps(api.Task):
    def __init__(self, data, weighted=False):
        super().__init__()
        self.net, self.weighted = nn.Linear(2, 2), weighted

    def forward(self, batch):
        loss, some = self.net(batch["x"]).square(), batch["some"]
        metrics = {"by_row": some[:, 0], "by_target": some, "never": torch.full_like(loss, NAN)}
        return api.Losses(loss, batch["x"] if self.weighted else None, metrics=metrics)

    def report(self, step, scores):
        assert np.isfinite(list(scores.values())).all()


def rows(count, seed):
    rng = np.random.default_rng(seed)
    some = np.where(rng.random((count, 2)) < 0.7, NAN, rng.normal(5, size=(count, 2)))
    return {"x": rng.uniform(0.5, 2, (count, 2)).astype("f4"), "some": some.astype("f4")}


def expected(given, weighted):
    weights, some = given["x"] if weighted else np.ones_like(given["x"]), np.ma.masked_invalid(given["some"])
    by_row = {"by_row": some[:, 0], "by_target": np.ma.average(some, 1, weights)}
    return {name: np.ma.average(one, weights=weights.sum(1)) for name, one in by_row.items() if one.count()}


@pytest.mark.parametrize("weighted", [False, True])
def test_rows_with_nan_are_left_out_of_its_means(cm6, tmp_path, weighted):
    training, held_out = rows(40, 0), rows(15, 1)
    api.prepare_arrays(training, tmp_path / "data", validation=held_out)
    settings = SETTINGS | {"model.options.weighted": weighted}
    api.fit(Gaps, tmp_path / "data", tmp_path / "run", settings | {"run.stop_after_step": 3})
    run = api.fit(Gaps, tmp_path / "data", tmp_path / "run", settings)

    by_step = [
        expected({k: v[ids] for k, v in training.items()}, weighted) for ids in run.exposures()["state"].reshape(-1, 4)
    ]
    assert any("by_row" not in means for means in by_step)
    train = {name: np.mean([means[name] for means in by_step if name in means]) for name in ("by_row", "by_target")}
    metrics, validation = run.results["metrics"], expected(held_out, weighted)
    for found, right in (
        (metrics["train"], train),
        (metrics["validation"]["all"], validation),
        (run.evaluate(), validation),
    ):
        assert {name: found[name] for name in right} == pytest.approx(right, rel=1e-5)
        assert "never" not in found
    assert run.verify(full=True)["status"] == "PASS"
    paired = cm6("eval", run.path, run.path, "--trust-code", "--json")["scores"]["all"]["difference"]
    assert [paired[name] for name in ("loss", "by_row", "by_target")] == [0, 0, 0]


def test_an_infinite_metric_still_stops_the_run(tmp_path):
    training = rows(8, 0)
    training["some"][3] = np.inf
    with pytest.raises(api.RunFailure, match=r"by_row is not finite at step \d, on samples 3\."):
        api.fit(Gaps, training, tmp_path / "run", SETTINGS)


def test_value_loss_is_the_log_loss_of_the_positions_whose_result_is_known(cm6, games, tmp_path):
    pgns = (games / "games.pgn").read_text().split("[Event")
    unfinished = [pgn.replace("1/2-1/2", "*").replace("1-0", "*").replace("0-1", "*") for pgn in pgns]
    (tmp_path / "a.pgn").write_text(
        "[Event".join(pair[n % 2] for n, pair in enumerate(zip(pgns, unfinished, strict=True)))
    )
    recipe = Recipe([tmp_path / "a.pgn"], layout="v2", max_states=300, validation_share=0.4, validation_states=60)
    prepare_chess(recipe, tmp_path / "data", 1)
    settings = "model.value_weight=0.1", "train.max_steps=4", "train.lr=1e-6", "train.muon_lr=1e-6"
    run = Run(tmp_path / "run", tmp_path / "data", settings).train()

    held_out = {name: torch.tensor(one.astype(int)) for name, one in open_curriculum(run.data).held_out()[0].items()}
    known = held_out["result"] != NO_RESULT
    assert (held_out["eval"] == NO_EVAL).all()
    assert 0.2 < known.float().mean() < 0.8
    chances = api.Run(run.path).model().judge(held_out["x"][known, :120])[1]
    right = nn.functional.nll_loss(chances, held_out["result"][known]).item()
    assert run.report["metrics"]["validation"]["all"]["value_loss"] == pytest.approx(right, rel=1e-4)
    assert api.Run(run.path).evaluate()["value_loss"] == pytest.approx(right, rel=1e-4)
    assert run.report["metrics"]["train"]["value_loss"] == pytest.approx(right, rel=0.25)
    assert "value_loss" in cm6("eval", run.path, "--every-checkpoint")
