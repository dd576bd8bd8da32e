"""Runs on mixes of each kind of rows."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cm6 as api
from cm6.data.gather import gather
from cm6.data.opening import open_curriculum
from tests.api.conftest import TASKS
from tests.api.tasks import some_arrays
from tests.harness import Run, Tamper, flip_bit
from tests.mix.parts import by_passes, by_shares, mixed, part, schedule

PLAIN = f"model.kind={TASKS}:Plain"


@pytest.fixture(scope="module")
def on_a_mix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    big, small = part(folder / "big", 60, 1, held_out=9), part(folder / "small", 12, 2, held_out=5)
    mix = mixed(folder / "mix", by_passes({big: 2, small: 1}), by_shares(60, {big: 0.6, small: 0.4}))
    return Run(folder / "run", mix, (PLAIN, "run.log_every=2")).train()


def test_the_ledger_and_the_validation_are_by_part(on_a_mix):
    report = on_a_mix.report
    assert {name: cell["decision_exposures"] for name, cell in report["breakdown"].items()} == {
        "part/big": 156,
        "part/small": 36,
    }
    loss = {name: scores["loss"] for name, scores in report["metrics"]["validation"].items()}
    assert loss["part_big"] != loss["part_small"]
    assert loss["all"] == pytest.approx((9 * loss["part_big"] + 5 * loss["part_small"]) / 14)


def test_the_dashboard_inspect_and_trace_are_by_part_and_pass(cm6, on_a_mix, tmp_path):
    tags = EventAccumulator(str(on_a_mix.tensorboard)).Reload().Tags()["scalars"]
    assert {"loss/part_small", "loss/pass_2", "validation/loss_part_big"} <= set(tags)
    fed = api.Run(on_a_mix.path).exposures()
    means = [fed["loss"][(fed["state"] >= 60) & (fed["showing"] == number)].mean() for number in range(3)]
    assert cm6("inspect", on_a_mix.path, "--json")["loss_by_showing"]["small"] == pytest.approx(means)
    assert "small" in cm6("inspect", on_a_mix.path, "--html", tmp_path / "page.html")
    assert "small" in cm6("inspect", on_a_mix.data, "--html", tmp_path / "page.html")
    showings = cm6("trace", on_a_mix.path, "--state=63", "--json")["showings"]
    assert [(at["part"], at["pass"], at["origin"]["row"]) for at in showings] == [("small", n, 3) for n in range(3)]


def test_a_mix_feeds_its_parts_own_rows(on_a_mix):
    found = gather(open_curriculum(on_a_mix.data), np.arange(192).reshape(4, -1))
    assert (found.ids.ravel() == schedule(on_a_mix.data)["record"]).all()
    for name, rows in found.rows.items():
        assert (rows == np.concatenate([some_arrays(60, 1)[name], some_arrays(12, 2)[name]])[found.ids]).all()


def test_a_staged_mix_resumes_on_two_processes_to_the_same_bytes_and_verifies(cm6, on_a_mix, tmp_path):
    run = Run(tmp_path / "run", on_a_mix.data, (PLAIN, f"run.stage_dir={tmp_path / 'stage'}"))
    assert run.train("run.stop_after_step=7").torchrun().result == on_a_mix.result
    assert len(list(tmp_path.glob("stage/*/*/*.npy"))) == 12
    assert cm6("verify", run.path, "--full", "--trust-code", "--json")["status"] == "PASS"


def test_a_damaged_part_is_refused_before_the_first_step(own_data, tmp_path):
    run = Run(tmp_path / "run", mixed(tmp_path / "mix", by_passes({own_data: 2})))
    flip_bit(own_data / "x.npy")
    with pytest.raises(api.UserError, match=r"x\.npy has changed"):
        run.train()


def test_passes_on_prepare_chess_trains_traces_and_scores(cm6, games, tmp_path):
    flags = "--source0", games / "games.pgn", "--book", games / "book.tsv", "--max-states=100", "--validation-share=0.2"
    cm6("prepare", "chess", *flags, "--out", tmp_path / "once")
    cm6("prepare", "chess", *flags, "--out", tmp_path / "twice", "--passes=2")
    once, twice = schedule(tmp_path / "once"), schedule(tmp_path / "twice")
    assert len(twice) == 2 * len(once)
    assert (twice[: len(once)] == once).all()
    assert (Tamper(tmp_path / "twice").x == Tamper(tmp_path / "once").x).all()

    run = Run(tmp_path / "run", tmp_path / "twice").train()
    first = cm6("trace", run.path, "--step=1", "--json")["showings"][0]
    assert {at["pass"] for at in cm6("trace", run.path, "--fen", first["fen"], "--json")["showings"]} == {0, 1}
    assert "Validation" in cm6("eval", run.path)
    cm6("inspect", run.path, "--html", tmp_path / "page.html")
    assert cm6("verify", run.path, "--full", "--json")["status"] == "PASS"


@pytest.mark.parametrize("how", ["passes", "mix"])
def test_further_passes_and_a_mix_keep_the_theory_probe(cm6, games, data, reference, tmp_path, how):
    if how == "mix":
        mixed(tmp_path / "data", by_passes({data: 2}))
    else:
        flags = "--book", games / "book.tsv", "--max-states=300", "--validation-share=0.2", "--validation-states=30"
        cm6("prepare", "chess", "--source0", games / "games.pgn", *flags, "--passes=2", "--out", tmp_path / "data")
    run = Run(tmp_path / "run", tmp_path / "data", ("run.probe_every=500", "train.max_steps=6")).train()
    assert run.newest()["metrics"]["probes"][0] == reference.newest()["metrics"]["probes"][0] != {}
    assert "Theory probe, accuracy" in cm6("inspect", run.path, "--html", tmp_path / "page.html")
    assert "cell_decision_exposures/0/0/1" in EventAccumulator(str(run.tensorboard)).Reload().Tags()["scalars"]


def test_inspect_lists_a_state_once_among_the_hardest(cm6, on_a_mix):
    hardest = [showing["state"] for showing in cm6("inspect", on_a_mix.path, "--json")["hardest"]]
    assert len(set(hardest)) == len(hardest) > 3


def test_passes_on_prepare_tokens_trains_and_samples(cm6, text_data, tmp_path):
    cm6("prepare", "tokens", text_data.parent / "rhyme.txt", "--block-size=8", "--passes=1.5", "--out", tmp_path / "d")
    run = Run(tmp_path / "run", tmp_path / "d", ("model.kind=causal",)).train()
    assert run.report["exposures"]["decision_exposures"] == round(1.5 * open_curriculum(tmp_path / "d").states)
    assert cm6("sample", run.path, "--prompt=one", "--tokens=5").startswith("one")
    assert cm6("verify", run.path, "--full", "--json")["status"] == "PASS"


@pytest.mark.parametrize("passes", ["0", "-1", "nan", "1e7", "5e5"])
def test_passes_past_the_limit_leave_no_folder(cm6, games, tmp_path, passes):
    flags = "--source0", games / "games.pgn", "--book", games / "book.tsv", f"--passes={passes}"
    assert "1,000,000" in cm6("prepare", "chess", *flags, "--out", tmp_path / "data", status=2)
    assert not list(tmp_path.iterdir())
