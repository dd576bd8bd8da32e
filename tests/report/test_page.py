import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest

from benchmarks.job import is_alive, wait_for
from cm6.data.opening import open_curriculum
from tests.harness import Run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = Counter(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data + " "


@pytest.fixture
def page_of(cm6, tmp_path):
    def page_of(folder):
        cm6("inspect", folder, "--html", tmp_path / "pages/report.html")
        return Page(tmp_path / "pages/report.html")

    return page_of


def test_a_runs_page_has_its_plots_and_boards_and_needs_nothing_else(page_of, reference):
    page = page_of(reference.path)
    assert (page.tags["figure"], page.tags["polyline"], page.tags["script"]) == (12, 6, 0)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "step 23, at place 360 of 360" in page.text


def test_the_hardest_states_and_the_loss_by_showing_come_from_the_loss_file(cm6, reference, data):
    report, curriculum = cm6("inspect", reference.path, "--json"), open_curriculum(data)
    losses, schedule = np.fromfile(reference.losses, "<f4"), curriculum.schedule
    assert [at["loss"] for at in report["hardest"]] == sorted(losses[180:].tolist(), reverse=True)[:12]
    book = curriculum.kind[schedule["record"]] == 1
    expected = [losses[book & (schedule["ordinal"] == showing)].mean() for showing in range(3)]
    assert report["loss_by_showing"]["book"] == pytest.approx(expected)
    assert [(at["first_entry"], at["last_entry"]) for at in report["theory_windows"]] == [
        (44, 73),
        (164, 193),
        (284, 313),
    ]


def test_a_curriculum_and_a_run_at_any_stage_have_a_page(page_of, cm6, new_run, data):
    assert "theory, showing 2" in page_of(data).text
    assert "at place 0 of 360" in page_of(new_run("run.deadline=2001-01-01T00:00").train().path).text
    run = new_run().train("run.stop_after_step=1")
    assert "at place 16 of 360" in page_of(run.path).text
    assert "validation at step 4 30" in page_of(run.train("run.validate_every=4", "run.stop_after_step=6").path).text
    for step in run.train().checkpoint_steps():
        run.checkpoint(step).write_bytes(b"")
    assert "validation at step 23 30" in page_of(run.path).text
    short = new_run("train.max_steps=12").train()
    assert "at place 192 of 360" in page_of(short.path).text
    assert "showing 1 164 193 11 12 showing 2 284 313 never never" in " ".join(cm6("inspect", short.path).split())


def test_a_live_run_can_be_inspected(cm6, run, tmp_path):
    with run.start(fault=["hold", 8, str(tmp_path / "never")]) as job:
        run.wait_for_step(5)
        report = cm6("inspect", run.path, "--json")
        workers = job.workers().values()
    wait_for(lambda: not any(map(is_alive, workers)), "the workers to die")
    assert (report["live"], report["status"]["state"]) == (True, "running")
    assert "killed" in cm6("inspect", run.path)
    assert report["exposures"]["cursor"] in (0, 80)


def test_names_of_files_stay_text(page_of, cm6, games, tmp_path):
    source = shutil.copy(games / "games.pgn", tmp_path / "<script>a&b.pgn")
    cm6("prepare", "chess", "--source0", source, "--max-states", 100, "--theory-share", 0, "--out", tmp_path / "data")
    page = page_of(Run(tmp_path / "<img src=x>", tmp_path / "data").train().path)
    assert (page.tags["script"], page.tags["img"]) == (0, 0)
    assert "<script>a&b.pgn, game" in page.text
    assert "cm6 run: <img src=x>" in page.text


def test_a_page_is_never_written_over_another_kind_of_file(cm6, own_data):
    assert "ends in .html" in cm6("inspect", own_data, "--html", own_data / "manifest.json", status=2)
