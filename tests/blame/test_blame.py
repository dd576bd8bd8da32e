"""`cm6 blame` on runs of each kind: its check, its answer, its refusals, and carrying on."""

import shutil

import chess.pgn
import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

import cm6 as api
from cm6.blame import forecasts
from cm6.blame.twin import Twin
from cm6.train import main
from tests.api.conftest import TASKS
from tests.api.tasks import Plain, some_arrays
from tests.harness import Run, contents
from tests.mix.parts import by_passes, mixed

SMALL = {
    "train.micro_batch": 16,
    "train.lr": 0.01,
    "train.warmup_steps": 4,
    "train.adam_epsilon": 1e-3,
    "run.device": "cpu",
}
WRONG = [3, 50, 77]


class Dropping(Plain):
    def __init__(self, data):
        super().__init__(data, hidden=16)
        self.net.insert(3, nn.Dropout(0.3))


def clear(count, seed):
    """Each label lights one line of its image."""
    rows = some_arrays(count, seed)
    rows["image"] = 0.3 * (rows["image"] - rows["label"][:, None, None, None].astype("f4"))
    rows["image"][np.arange(count), 0, rows["label"]] += 1
    return rows


def spoiled():
    rows = clear(100, 0)
    rows["label"][WRONG] = (rows["label"][WRONG] + 1) % 4
    return rows


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On a mix, of which the first part has wrong labels."""
    folder = tmp_path_factory.mktemp("blame")
    api.prepare_arrays(spoiled(), folder / "<a>", validation=clear(60, 1))
    api.prepare_arrays(clear(40, 2), folder / "b")
    data = mixed(folder / "mix", by_passes({folder / "<a>": 8, folder / "b": 4}))
    return api.fit(f"{__file__}:Dropping", data, folder / "run", SMALL | {"run.checkpoint_every": 20}).path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("blame"))


def test_it_finds_wrong_labels_and_its_list_goes_into_a_branch_that_bears_it_out(cm6, run, tmp_path):
    before = contents(run)
    report = cm6("blame", run, "--trust-code", "--json", "--html", tmp_path / "page.html")
    assert {name: content for name, content in contents(run).items() if not name.startswith("blame/")} == before
    assert (report["status"], sorted(one["state"] for one in report["harmful"][:3])) == ("PASS", WRONG)
    fed, first = api.Run(run).exposures(), report["harmful"][0]
    assert first["steps"] == fed["step"][fed["state"] == first["state"]].tolist()
    blame = api.Run(run).blame(trust_code=True)
    assert list(report["parts"].values()) == pytest.approx(
        [blame["forecast"][:100].sum(), blame["forecast"][100:].sum()]
    )
    assert blame.check["lds"] == pytest.approx(spearmanr(blame.check["forecast"], blame.check["real"]).statistic)
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<circle"), "<a>" in page) == (8, False)

    listed = cm6("blame", run, "--trust-code", "--csv", "--top=999").split()[1:]
    assert len(listed) == (blame["forecast"] < 0).sum() < len(blame["forecast"])
    (tmp_path / "worst.csv").write_text(cm6("blame", run, "--trust-code", "--csv", "--top=3"))
    cm6("branch", run, "--without", tmp_path / "worst.csv", "--out", tmp_path / "new")
    assert main(["--config", str(tmp_path / "new/config.yaml")]) == 0
    change = api.Run(run).effect(tmp_path / "new", trust_code=True)["validation"]["mean_change"]
    assert change == pytest.approx(blame["forecast"][WRONG].sum(), rel=0.5)


def test_a_rerun_of_the_check_is_the_branch_from_that_step(cm6, run, tmp_path):
    check = api.Run(run).blame(from_step=12, check=3, trust_code=True).check
    np.savetxt(tmp_path / "set.txt", check["sets"][1], "%d")
    cm6("branch", run, "--without", tmp_path / "set.txt", "--from-step=12", "--out", new := tmp_path / "new")
    assert main(["--config", str(new / "config.yaml")]) == 0
    assert api.Run(run).effect(new, trust_code=True)["validation"]["mean_change"] == pytest.approx(
        check["real"][1], abs=1e-7
    )
    showings = cm6("trace", new, "--state", check["sets"][1][0], "--json")["showings"]
    assert {(one["step"] >= 12, "withheld" in one) for one in showings} == {(True, True), (False, False)}
    assert cm6("verify", new, "--trust-code", "--full", "--json")["status"] == "PASS"
    assert "Give that step as --from-step" in cm6("blame", new, "--trust-code", status=2)
    assert not api.Run(new).blame(from_step=12, check=0, trust_code=True)["forecast"][check["sets"][1]].any()


def test_little_disk_and_a_stop_at_any_step_change_no_byte(cm6, run, monkeypatch):
    expected = cm6("blame", run, "--trust-code", "--csv")
    shutil.rmtree(run / "blame")
    assert "raise --disk" in cm6("blame", run, "--trust-code", "--disk=1e-4", status=2)
    undo, steps, files = Twin.undo, [], []

    def stopping(self, moment, batch, adjoints):
        steps.append(batch.step)
        files.append(len(list(run.glob("blame/*/*"))))
        if len(steps) == 15:
            raise KeyboardInterrupt
        return undo(self, moment, batch, adjoints)

    monkeypatch.setattr(Twin, "undo", stopping)
    monkeypatch.setattr(forecasts, "_SAVE_SECONDS", -1)
    flags = "--trust-code", "--csv", "--disk=8e-4"
    cm6("blame", run, *flags, status=130)
    assert cm6("blame", run, *flags) == expected
    assert (steps[15], steps[-1]) == (steps[14], 1)
    assert 5 < max(files) <= 10


def test_noise_fails_and_names_a_step_from_which_it_passes(cm6, tmp_path):
    settings = SMALL | {"train.lr": 0.3, "train.micro_batch": 2, "train.adam_epsilon": 1e-8}
    api.prepare_arrays(some_arrays(100), tmp_path / "data", validation=some_arrays(60, 1), passes=4)
    run = api.fit(f"{TASKS}:Plain", tmp_path / "data", tmp_path / "run", settings)
    with pytest.raises(api.RunFailure, match="FAIL: the forecasts from step 1 are noise") as failure:
        run.blame()
    text = cm6("blame", run.path, "--trust-code", status=1)
    assert (text.startswith("FAIL"), f"--from-step {failure.value.from_step}." in text, "harmful" in text) == (
        True,
        True,
        False,
    )
    assert cm6("blame", run.path, "--trust-code", "--csv", status=1) == ""
    assert run.blame(from_step=failure.value.from_step).check["lds"] >= 0.7


@pytest.mark.parametrize("settings", [{"train.precision": "bf16"}, {"train.compile": True}], ids=["bf16", "compiled"])
def test_the_twin_draws_the_same_dropout(tmp_path, settings):
    run = api.fit(Dropping, some_arrays(96), tmp_path, SMALL | settings, validation=some_arrays(32, 1), passes=2)
    check = run.blame(check=16).check
    assert np.corrcoef(check["forecast"], check["real"])[0, 1] > 0.97


class Averaging(Plain):
    def after_step(self, step):
        pass


class Rooted(Plain):
    def optimizers(self, settings):
        return torch.optim.RMSprop(self.parameters())


class Bagged(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.bag = nn.EmbeddingBag(9, 1)

    def forward(self, batch):
        return super().forward(batch) * self.bag(batch["words"])[:, 0].exp()


@pytest.mark.parametrize(
    ("task", "message"), [(Averaging, "after_step"), (Rooted, "RMSprop"), (Bagged, "embedding_bag")]
)
def test_what_it_cannot_differentiate_is_refused_by_name(tmp_path, task, message):
    with pytest.raises(api.UserError, match=f"can't differentiate .*{message}"):
        api.fit(task, some_arrays(40), tmp_path, SMALL).blame(some_arrays(2))


def test_bad_questions_and_a_changed_task_are_refused(cm6, run, monkeypatch):
    assert "--trust-code" in cm6("blame", run, status=2)
    for flag, message in {
        "--from-step=99": "from 1 to 30",
        "--check=2": "3 reruns or more",
        "--prompt=a": "needs --text",
    }.items():
        assert message in cm6("blame", run, "--trust-code", flag, status=2)
    monkeypatch.setattr(nn, "GELU", nn.Tanh)
    assert "needs an exact replay" in cm6("blame", run, "--trust-code", status=2)


def test_in_chess_it_names_the_game_that_has_the_move(cm6, data, games, tmp_path):
    run = Run(tmp_path / "run", data, ("model.layers=1", "train.muon_lr=0.002", "train.adam_epsilon=1e-3")).train()
    showing = max(
        cm6("trace", run.path, "--step=15", "--json")["showings"], key=lambda one: one["origin"].get("ply", 0)
    )
    with (games / "games.pgn").open() as file:
        moves = [list(chess.pgn.read_game(file).mainline_moves()) for _ in range(showing["origin"]["game"])][-1]
    board = chess.Board()
    for move in moves[: showing["origin"]["ply"] + 1]:
        board.push(move)
    (tmp_path / "a.pgn").write_text(str(chess.pgn.Game.from_board(board)))
    flags = "--games", tmp_path / "a.pgn", "--last-move", "--from-step=12", "--html", tmp_path / "a.html", "--json"
    report = cm6("blame", run.path, *flags)
    assert report["helpful"][0]["state"] == showing["state"]
    assert report["helpful_sources"][0]["origin"] == {"file": "games.pgn", "game": showing["origin"]["game"]}
    assert (tmp_path / "a.html").read_text().count("<figure>") == 20
