"""`cm6 blame` on runs of each kind: its check, its answer, its refusals, and carrying on."""

import base64
import io
import re
import shutil
from collections import Counter

import chess.pgn
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cm6 as api
from cm6.blame.inquiry import Inquiry
from cm6.reruns import progress
from cm6.reruns import rerun as reruns
from cm6.reruns.progress import Progress
from cm6.train import main
from tests.api.tasks import Plain, clear, some_arrays
from tests.harness import DEVICES, Run, contents, flip_bit
from tests.mix.parts import by_passes, mixed

SMALL = {"train.micro_batch": 16, "train.lr": 0.01, "train.warmup_steps": 4, "run.device": "cpu"}
WRONG = [3, 50, 77]


class Dropping(Plain):
    def __init__(self, data):
        super().__init__(data, hidden=16)
        self.net.insert(3, nn.Dropout(0.3))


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
    report = cm6("blame", run, "--trust-code", "--json", "--top=3", "--html", tmp_path / "page.html")
    assert {name: content for name, content in contents(run).items() if not name.startswith("blame/")} == before
    assert (report["status"], sorted(one["state"] for one in report["harmful"])) == ("PASS", WRONG)
    fed, first = api.Run(run).exposures(), report["harmful"][0]
    assert first["steps"] == fed["step"][fed["state"] == first["state"]].tolist()
    blame = api.Run(run).blame(trust_code=True)
    assert list(report["parts"].values()) == pytest.approx(
        [blame["forecast"][:100].sum(), blame["forecast"][100:].sum()]
    )
    assert blame.check["harmful"]["states"] == report["check"]["harmful"]["states"][:2]  # 1% of 140, rounded up

    page = (tmp_path / "page.html").read_text()
    assert page.index("The target") < page.index("The most harmful") < page.index("<h2>The check")
    assert "<a>" not in page
    encoded = re.search(r'base64,([^"]+)', page[page.index("The most harmful") :])[1]
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(encoded))))[..., 0]
    assert np.corrcoef(pixels.ravel(), spoiled()["image"][first["state"]].ravel())[0, 1] > 0.999

    (tmp_path / "worst.csv").write_text(cm6("blame", run, "--trust-code", "--csv", "--top=3"))
    cm6("branch", run, "--without", tmp_path / "worst.csv", "--out", tmp_path / "new")
    assert main(["--config", str(tmp_path / "new/config.yaml")]) == 0
    change = api.Run(run).effect(tmp_path / "new", trust_code=True)["validation"]["mean_change"]
    assert change == pytest.approx(report["check"]["harmful"]["real"], abs=1e-6)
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


@pytest.fixture
def work(monkeypatch):
    """Counts the steps of each stage, saves after each, and interrupts the one that `stop_at` names."""
    counts = Counter()
    counts.stop_at = None

    def advance(self, doing, work=1):
        counts[stage := doing.split()[0]] += 1
        if (stage, counts[stage]) == counts.stop_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    monkeypatch.setattr(reruns, "SAVE_SECONDS", -1)
    return counts


def test_a_stop_in_each_stage_costs_one_step_changes_no_byte_and_keeps_within_the_disk(cm6, run, work, tmp_path):
    flags, unbroken = ("--trust-code", "--csv", "--disk=2e-4", "--from-step=11"), shutil.copytree(run, tmp_path / "b")
    assert "Raise --disk" in cm6("blame", run, "--trust-code", "--disk=1e-5", status=2)
    expected, steps = cm6("blame", unbroken, *flags), work.copy()
    work.clear()
    for work.stop_at in (("replaying", 17), ("walking", 8), ("checking", 45)):
        cm6("blame", run, *flags, status=130)
        assert 5e4 < sum(map(len, contents(run / "blame").values())) < 2e5
    assert [path.name.partition("-ranking-")[2] for path in run.glob("blame/*/*.csv")] == ["not-yet-checked.csv"]
    assert cm6("blame", run, *flags) == expected
    assert work - steps == {"replaying": 1, "walking": 1, "checking": 1}
    assert contents(run / "blame").keys() == contents(unbroken / "blame").keys()


def test_questions_share_the_states_and_damaged_work_is_done_again(run, work):
    def ask(rows):
        work.clear()
        return api.Run(run).blame(rows, check=0, trust_code=True)["forecast"]

    first, work.stop_at = ask(clear(2, 5)), ("walking", 9)
    with pytest.raises(KeyboardInterrupt):
        ask(clear(2, 6))
    assert list(run.glob("blame/unfinished-*/*"))
    work.stop_at = None
    ask(clear(2, 7))
    assert (work, list(run.glob("blame/unfinished-*"))) == ({"walking": 30}, [])
    assert (np.array_equal(ask(clear(2, 5)), first), work) == (True, {})
    for path in (*run.glob("blame/answers/*.safetensors"), *run.glob("blame/*/gains-7.safetensors")):
        flip_bit(path)
    assert (np.array_equal(ask(clear(2, 5)), first), work) == (True, {"replaying": 30, "walking": 30})


def test_a_log_file_gets_lines_of_progress(run, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", -1)
    api.Run(run).blame(trust_code=True)
    said = capsys.readouterr().err
    shares = list(map(int, re.findall(r"(\d+)% is done", said)))
    assert ("will take about" in said, "\r" in said, shares[0] < 5, shares[-1]) == (True, False, True, 100)


def test_a_list_that_fails_is_left_out_and_if_both_do_a_later_step_is_named(cm6, run, monkeypatch):
    real_changes, flags = Inquiry.real_changes, (run, "--trust-code", "--top=3")
    best = api.Run(run).blame(check=0, trust_code=True)["forecast"].argmax()
    monkeypatch.setattr(Inquiry, "real_changes", lambda _, step, ids, targets: np.array([float(best in ids)]))
    report = cm6("blame", *flags, "--json")
    assert (report["status"], "helpful" in report, "harmful" in report) == ("PASS", True, False)
    assert cm6("blame", *flags, "--csv") == "state,forecast,curriculum\n"
    assert len(cm6("blame", run, "--trust-code", "--csv").split()) == 141
    cm6("blame", *flags, "--check=0")
    assert [path.name.partition("-ranking-")[2] for path in run.glob("blame/*/*.csv")] == ["helpful-passed.csv"]

    monkeypatch.setattr(Inquiry, "real_changes", lambda *given: real_changes(*given) * (given[1] > 20))
    with pytest.raises(api.RunFailure, match=r"FAIL: .* from step 1\. .* --from-step 24\.") as failure:
        api.Run(run).blame(top=3, trust_code=True)
    assert (failure.value.from_step, failure.value.check["passed"]) == (24, False)
    assert "Most harmful" not in cm6("blame", *flags, status=1)
    assert cm6("blame", *flags, "--csv", status=1) == ""
    assert [path.name.partition("-ranking-")[2] for path in run.glob("blame/*/*.csv")] == ["failed.csv"]


def test_on_other_hardware_the_baseline_is_a_rerun_there(run, tmp_path, monkeypatch, capsys):
    here = api.Run(shutil.copytree(run, tmp_path / "here")).blame(top=3, trust_code=True)
    monkeypatch.setattr(nn, "GELU", lambda: torch.nn.modules.GELU("tanh"))  # for another way to round
    with pytest.raises(api.UserError, match="Step 1 gives another gradient"):
        api.Run(run).blame(trust_code=True)
    monkeypatch.setattr("cm6.hardware.device.Hardware.name", "cpu (another)")
    there = api.Run(run).blame(top=3, trust_code=True)
    assert "the check will compare with a rerun here" in capsys.readouterr().err
    np.testing.assert_allclose(there["forecast"], here["forecast"], atol=1e-3 * abs(here["forecast"]).max())
    np.testing.assert_allclose(there.check["real"], here.check["real"], rtol=0.01)


class Shown(Dropping):
    def forward(self, batch):
        return super().forward(dict(zip(("image", "label"), batch, strict=True)))

    def show(self, sample):
        return [Image.new("RGB", (999, 9)), f"<b>class {sample[1]}</b>"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_on_a_dataset_gets_a_page_with_the_tasks_own_view(tmp_path, workers):
    training, validation = (list(zip(rows["image"], rows["label"], strict=True)) for rows in (spoiled(), clear(60, 1)))
    run = api.fit(Shown, training, tmp_path / "run", SMALL | {"run.workers": workers}, validation=validation, passes=8)
    with pytest.raises(api.UserError, match=r"ends in \.html"):
        run.blame(html=tmp_path / "run/config.yaml")
    assert sorted(run.blame(top=3, html=tmp_path / "a.html").check["harmful"]["states"]) == WRONG
    page = (tmp_path / "a.html").read_text()
    for label, state in re.findall(r"&lt;b&gt;class (\d)&lt;/b&gt;</pre><figcaption>.+? sample (\d+)", page)[:3]:
        assert (int(state) in WRONG, int(label)) == (True, training[int(state)][1])
    assert page.count("<img") == page.count("&lt;b&gt;class") >= 9


class Attending(Dropping):
    def forward(self, batch):
        lines = batch["image"].repeat(1, 1, 1, 4)[..., :8]
        mixed = nn.functional.scaled_dot_product_attention(
            *[lines + self.net[1].bias[:8]] * 3, dropout_p=0.1 * self.training
        )
        return super().forward(batch | {"image": batch["image"] + mixed[..., :6] / 4})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("task", "compiled"), [(Attending, False), (Dropping, True)], ids=["attention", "compiled"])
def test_with_dropout_in_bf16_reruns_confirm_the_wrong_labels(tmp_path, task, compiled, device):
    settings = SMALL | {"train.precision": "bf16", "train.compile": compiled, "run.device": device}
    harmful = (
        api.fit(task, spoiled(), tmp_path, settings, validation=clear(60, 1), passes=8).blame(top=3).check["harmful"]
    )
    assert (sorted(harmful["states"]), harmful["passed"]) == (WRONG, True)
    assert harmful["real"] == pytest.approx(harmful["forecast"], rel=0.5)


def test_with_each_every_sample_has_its_own_check(run):
    blame = api.Run(run).blame(clear(3, 4), each=True, from_step=16, trust_code=True)
    for forecasts, row in zip(blame["forecast"], blame.check["rows"], strict=True):
        assert row["helpful"]["states"] == (-forecasts).argsort()[:2].tolist()
        assert row["helpful"]["real"] == pytest.approx(row["helpful"]["forecast"], rel=0.5)


class SlowlyAveraged(api.Task):
    """Its layers' gains all begin at 1, and their averages stay near that."""

    def __init__(self, data):
        super().__init__()
        layers = [part for _ in range(3) for part in (nn.Linear(36, 36), nn.LayerNorm(36))]
        self.net = nn.Sequential(nn.Flatten(), *layers, nn.Linear(36, 4))
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.995)).requires_grad_(False)

    def forward(self, batch):
        return api.cross_entropy((self.net if self.training else self.ema)(batch["image"]), batch["label"])

    def after_step(self, step):
        self.ema.update_parameters(self.net)


def test_a_target_that_reads_only_a_slow_average_gets_an_answer(tmp_path):
    run = api.fit(SlowlyAveraged, spoiled(), tmp_path, SMALL | {"train.lr": 0.002}, validation=clear(60, 1), passes=6)
    harmful = run.blame(top=3).check["harmful"]
    assert (sorted(harmful["states"]), harmful["passed"]) == (WRONG, True)


class Rooted(Plain):
    def optimizers(self, settings):
        return torch.optim.RMSprop(self.parameters())


class Narrow(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))


class Rounding(Plain):
    def forward(self, batch):
        loss = super().forward(batch)
        return loss + ((1e9 * loss.double()).sin() / 2).detach()


class Blind(Plain):
    def forward(self, batch):
        return super().forward(batch) * self.training


class Wandering(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.shift = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, batch):
        return super().forward(batch) * self.shift.exp().sum()

    def after_step(self, step):
        self.shift.normal_(std=0.1).cumsum_(0).add_(step)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Rooted, "can't follow the optimizer RMSprop"),
        (Narrow, "gain is torch.bfloat16"),
        (Rounding, "don't change smoothly"),
        (Blind, "has no gradient"),
        (Wandering, "depends on shift, which the task's after_step changes"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name_before_the_long_work(tmp_path, task, message, work):
    with pytest.raises(api.UserError, match=message):
        api.fit(task, some_arrays(40), tmp_path, SMALL | {"train.micro_batch": 1}).blame(some_arrays(2))
    assert work.total() <= 10 * (task is Wandering)


def test_bad_questions_are_refused(cm6, run):
    assert "--trust-code" in cm6("blame", run, status=2)
    for flag, message in {
        "--from-step=99": "from 1 to 30",
        "--check=2": "3 placebos or more",
        "--check=200": "too few samples",
        "--top=0": "--top must be",
        "--prompt=a": "needs --text",
        "--instead=a": "needs --text",
        "--by-token": "for a run on text",
    }.items():
        assert message in cm6("blame", run, "--trust-code", flag, status=2)


def test_in_chess_it_names_the_game_that_has_the_move(cm6, data, games, tmp_path):
    run = Run(tmp_path / "run", data, ("model.layers=1",)).train()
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
    assert (tmp_path / "a.html").read_text().count("<figure") == 1 + len(report["helpful"] + report.get("harmful", []))
