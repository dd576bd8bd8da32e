"""Real event files, the loss of every exposure and the theory probe, also after a kill."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.custom_scalar import layout_pb2

from benchmarks.job import wait_for
from cm6 import fit
from cm6.dashboard.groups import users_groupings
from cm6.data.opening import open_curriculum
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.run import progress
from cm6.run.trainer import Trainer
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from tests.api.tasks import Plain, clear
from tests.harness import ENTRIES, STEPS, Run, logits


def events_of(run):
    return EventAccumulator(str(run.tensorboard)).Reload()


def all_events(run):
    """By folder."""
    folders = {path.parent for path in run.tensorboard.rglob("events.*")}
    return {str(one.relative_to(run.tensorboard)): EventAccumulator(str(one)).Reload() for one in folders}


def curve(events, tag):
    return [(event.step, event.value) for event in events.Scalars(tag)]


def losses_of(run):
    return np.fromfile(run.losses, "<f4")


@pytest.fixture(scope="module")
def killed(data, tmp_path_factory):
    """Killed twice, each time three steps after a checkpoint, with those steps' events and losses on the disk."""
    often = "run.pictures=true", "run.log_every=1", "run.validate_every=4", "run.probe_every=500"
    run = Run(tmp_path_factory.mktemp("killed") / "run", data, often)
    for step in (4, 14):
        with run.start(fault=["die_after_flushing", step]) as job:
            assert job.wait() == 1
        assert run.checkpoint_steps()[-1] == step - 4
        assert curve(events_of(run), "exposure/cursor")[-1][0] == len(losses_of(run)) // 16 == step - 1
    return run.train()


def test_after_kills_each_step_appears_once(killed):
    for events in all_events(killed).values():
        for tag in events.Tags()["scalars"]:
            steps = [step for step, _ in curve(events, tag)]
            assert steps == sorted(set(steps)), tag
    events = events_of(killed)
    assert [step for step, _ in curve(events, "train/loss")] == list(range(1, STEPS + 1))
    assert [step for step, _ in curve(events, "validation/loss")] == [4, 8, 12, 16, 20, 23]


def test_after_kills_the_exposure_scalars_equal_each_checkpoints_ledger(killed):
    events = events_of(killed)
    for step in (5, 10, 15, 20, STEPS):
        checkpoint = read_checkpoint(killed.checkpoint(step))
        exposures, times_seen = checkpoint["exposures"], Counter(checkpoint["exposures"]["counts"].tolist())
        totals = "cursor", "unique_states_seen", "decision_exposures", "prediction_targets"
        expected = {f"exposure/{name}": exposures[name] for name in totals}
        expected |= {f"seen/{times}_times": times_seen[times] for times in range(4)}
        for cell, counts in checkpoint["breakdown"].items():
            expected |= {f"cell_{name}/{cell}": count for name, count in counts.items()}
        assert len(expected) == 4 + 4 + 3 * 18
        assert {tag: dict(curve(events, tag))[step] for tag in expected} == expected


def test_after_kills_the_losses_and_probes_equal_a_straight_runs(killed, reference):
    assert killed.result == reference.result
    assert killed.losses.read_bytes() == reference.losses.read_bytes()
    assert killed.newest()["metrics"]["probes"] == reference.newest()["metrics"]["probes"]
    by_step = [part.astype(float).mean() for part in np.split(losses_of(killed), range(16, ENTRIES, 16))]
    assert by_step == killed.newest()["metrics"]["steps"]["loss"].tolist()


def test_the_slices_are_means_of_the_right_exposures(killed, data):
    events, curriculum, losses = events_of(killed), open_curriculum(data), losses_of(killed)
    expected = {}
    for entry, (state, showing, _) in enumerate(curriculum.schedule.tolist()):
        kind = ("ordinary", "book", "exact")[curriculum.kind[state]]
        phase = ("opening", "middlegame", "endgame")[curriculum.phase[state]]
        names = [f"source_{curriculum.source[state]}", f"phase_{phase}", f"kind_{kind}"]
        for name in names if kind == "ordinary" else [*names, f"showing_{showing}"]:
            expected.setdefault(name, {}).setdefault(entry // 16 + 1, []).append(losses[entry])
    assert len(expected) == 11
    for name, steps in expected.items():
        assert dict(curve(events, f"loss/{name}")) == pytest.approx({step: np.mean(at) for step, at in steps.items()})
    shares = {step: share for step, share in curve(events, "schedule/theory_share") if share}
    assert shares == {3: 4 / 16, 4: 1, 5: 10 / 16, 11: 12 / 16, 12: 1, 13: 2 / 16, 18: 4 / 16, 19: 1, 20: 10 / 16}


def test_after_kills_each_named_line_shows_its_own_samples(killed, data):
    lines, curriculum = all_events(killed), open_curriculum(data)
    for step in (10, STEPS):
        counts = read_checkpoint(killed.checkpoint(step))["exposures"]["counts"].numpy()
        expected = {("seen/twice", "1 Overview/samples by times seen"): np.mean(counts == 2)}
        for number, name in enumerate(("opening", "middlegame", "endgame")):
            own = counts[curriculum.phase == number]
            expected[f"phase/{name}", "2 Data seen/phase: epochs"] = own.mean()
            expected[f"phase/{name}", "2 Data seen/phase: share seen"] = np.mean(own > 0)
        assert {key: dict(curve(lines[key[0]], key[1]))[step] for key in expected} == pytest.approx(expected)
    for line, tag, documented in (
        ("training", "1 Overview/loss", "train/loss"),
        ("validation", "1 Overview/accuracy", "validation/accuracy"),
        ("kind/book", "3 Loss by data/loss by kind", "loss/kind_book"),
    ):
        assert curve(lines[line], tag) == curve(lines["."], documented)


def test_every_tag_has_a_description(killed):
    described = {}
    for path in killed.tensorboard.rglob("events.*"):
        for value in (value for event in LegacyEventFileLoader(str(path)).Load() for value in event.summary.value):
            described.setdefault((path, value.tag), value.metadata.summary_description)
    assert {tag for (_, tag), text in described.items() if len(text) < 20} == {"custom_scalars__config__"}
    assert any("`endgame, exact`" in text for (_, tag), text in described.items() if tag == "cell_unique_states/0/2/2")


def test_a_dataset_is_charted_by_the_users_labels_and_its_hardest_samples_are_shown(tmp_path):
    rows = clear(64, seed=0)
    names = np.array(["T-shirt/top", "../up", "<b>", ""])[rows["label"]]
    rows["label"][7] = (rows["label"][7] + 1) % 4
    settings = {"train.micro_batch": 8, "train.lr": 0.03, "run.log_every": 4}
    run = RunFolder(
        (trained := fit(Plain, rows, tmp_path / "run", settings, passes=10, group_by={"class": names})).path
    )
    lines, fed = all_events(run), trained.exposures()
    assert ([path.name for path in tmp_path.iterdir()], sum(name.startswith("class/") for name in lines)) == (
        ["run"],
        4,
    )
    own = (names[fed["state"]] == "<b>") & (fed["step"] > 36)
    assert curve(lines["class/<b>"], "3 Loss by data/loss by class")[-1] == (40, pytest.approx(fed["loss"][own].mean()))
    assert curve(lines["."], "exposure/class_<b>")[-1] == (40, 10 * np.sum(names == "<b>"))
    assert sorted(lines["."].Tags()["images"]) == ["1 Overview/coverage", "3 Loss by data/hardest samples"]
    (hardest,) = lines["."].Tensors("3 Loss by data/hardest samples/text_summary")
    assert hardest.tensor_proto.string_val[0].split()[0] == b"7,"

    without = RunFolder(fit(Plain, rows, tmp_path / "without", settings | {"run.pictures": False}, passes=10).path)
    assert (events_of(without).Tags()["images"], without.results.read_bytes()) == ([], run.results.read_bytes())


def test_many_labels_become_twelve_groups_and_labels_of_another_length_are_refused():
    labels = np.repeat(np.arange(30), np.arange(30) + 1)
    grouping = users_groupings({"class": labels}, len(labels), {})["class"]
    shown = np.array(grouping.names)[grouping.of(np.arange(len(labels)))]
    assert shown.tolist() == [str(label) if label >= 19 else "all others" for label in labels]
    with pytest.raises(UserError, match="one class for each of the 9 training samples"):
        users_groupings({"class": labels}, 9, {})


def test_the_accuracy_of_the_slices_adds_up_to_the_whole(trained):
    """A report with no theory has as many rows from one source as from the other."""
    events = events_of(trained())
    whole, first, second = (
        dict(curve(events, tag)) for tag in ("train/accuracy", "accuracy/source_0", "accuracy/source_1")
    )
    steps = [step for step, share in curve(events, "schedule/theory_share")[:-1] if share == 0]
    assert any(first[step] != second[step] for step in steps)
    assert [(first[step] + second[step]) / 2 for step in steps] == pytest.approx([whole[step] for step in steps])


def test_every_chart_of_the_layout_has_a_line_and_the_config_is_there(run):
    events = events_of(run.train("run.probe_every=500"))
    tags = {tag for one in all_events(run).values() for tag in one.Tags()["scalars"]}
    layout = layout_pb2.Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    charts = [chart for category in layout.category for chart in category.chart]
    assert len(charts) == 26
    for chart in charts:
        assert any(re.match(chart.multiline.tag[0], tag) for tag in tags), chart.title
    assert b"micro_batch: 8" in events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert b"showing 1: steps 11 to 13" in events.Tensors("theory_windows/text_summary")[0].tensor_proto.string_val[0]


def test_a_resume_cuts_the_losses_back_to_its_cursor_and_marks_lost_ones_unknown(light, light_reference, capsys):
    light.train("run.stop_after_step=12").checkpoint(12).unlink()
    assert len(losses_of(light.train("run.stop_after_step=11"))) == 11 * 16
    light.losses.write_bytes(light.losses.read_bytes()[:41])
    assert light.train().result == light_reference.result
    assert "lacks the losses of 166 samples that were trained on earlier" in capsys.readouterr().err
    expected = losses_of(light_reference)
    expected[10 : 11 * 16] = np.nan
    np.testing.assert_array_equal(losses_of(light), expected)


def test_probes_come_at_the_edges_of_each_window_and_change_nothing(new_run, reference):
    assert sorted(reference.newest()["metrics"]["probes"]) == [0, 2, 5, 10, 13, 17, 20, STEPS]
    never, always = new_run("run.probe_every=").train(), new_run("run.probe_every=1").train()
    assert [len(run.newest()["metrics"]["probes"]) for run in (never, always)] == [0, STEPS + 1]
    assert never.result == always.result == reference.result


def test_the_probe_counts_any_tie_as_right(trained):
    run = trained()
    curriculum, model = open_curriculum(run.data), Trained(run.path).built()
    losses, right, first_right = [], [], []
    for state in np.flatnonzero(curriculum.kind == 1):
        ties = curriculum.ties_of(state).tolist()
        found = logits(model, torch.tensor([curriculum.x[state, :120].tolist() + tie[:2] for tie in ties]))
        chances = [row.softmax(1)[range(3), tie].prod() for row, tie in zip(found, ties, strict=True)]
        losses.append(-np.log(sum(chances).item()) / 3)
        right.append(any(row.argmax(1).tolist() == tie for row, tie in zip(found, ties, strict=True)))
        first_right.append(found[0].argmax(1).tolist() == ties[0])
    assert right != first_right
    expected = {"states": len(right), "loss": np.mean(losses), "accuracy": np.mean(right)}
    assert run.newest()["metrics"]["probes"][run.state[1]]["book"] == pytest.approx(expected, rel=1e-4)


def test_tensorboards_fast_loader_shows_nothing_past_a_resume(new_light, tmp_path):
    """It ignores the mark of a restart, and drops a tag's points only when that tag comes again."""
    run = new_light("run.log_every=1", "run.validate_every=4").train("run.stop_after_step=9")
    run.train("run.stop_after_step=7", "run.log_every=7", resume=run.checkpoint(5))
    command = [sys.executable, "-m", "tensorboard.main", "--load_fast=true", "--host=127.0.0.1", "--port=0"]
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen([*command, "--logdir", run.tensorboard], stderr=file)

    def steps(tag):
        with (
            suppress(HTTPError),
            build_opener(ProxyHandler({})).open(f"{url}data/plugin/scalars/scalars?run=.&tag={tag}") as reply,
        ):
            return [step for _, step, _ in json.load(reply)]

    try:
        url = wait_for(lambda: re.search(r"http://127\S+", log.read_text()), "TensorBoard", seconds=60)[0]
        wait_for(lambda: steps("train/loss") == [1, 2, 3, 4, 5, 7], "the steps that count", seconds=20, pause=0.2)
        assert steps("validation/loss") == [4]
    finally:
        server.terminate()
        server.wait()


def test_the_events_can_be_removed_under_a_live_run(light, light_reference, monkeypatch):
    advance = Trainer.advance

    def tidying(trainer, *arguments, **options):
        if trainer.step == 12:
            shutil.rmtree(light.tensorboard)
        advance(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "advance", tidying)
    assert light.train().result == light_reference.result
    events = events_of(light)
    assert [step for step, _ in curve(events, "train/loss")] == [15, 20, STEPS]
    assert "config/text_summary" in events.Tags()["tensors"]


def test_an_event_that_a_kill_cut_off_hides_no_later_one(light):
    (path,) = light.train("run.stop_after_step=5").tensorboard.glob("events.*")
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:20])
    light.train("run.stop_after_step=6")
    assert path.read_bytes() == whole


def test_the_progress_line_forgets_the_time_that_compiling_took(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 120, 140]).__next__))
    line = progress.Progress(step=0, cursor=0, steps=100)
    for step in (20, 40):
        line.show(step, 50 * step, {"loss": 1.0})
    assert capsys.readouterr().out.endswith("  50 samples/s  ETA 01:00\n")
