"""No report takes a fine-tune's own run for all that its model has seen."""

import json
import shutil

import pytest

from cm6 import Run as Opened
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Recipe
from tests.harness import Run

SHORT = ("train.max_steps=4",)


@pytest.fixture(scope="module")
def family(games, reference, tmp_path_factory):
    """The first ten steps of the reference, a child on its curriculum, and that one's child on two states."""
    folder = tmp_path_factory.mktemp("family")
    shutil.copytree(reference.path, folder / "parent")
    Run(folder / "child", reference.data, SHORT).train(
        f"train.init_from={folder / 'parent/checkpoints/step-00000010.pt'}"
    )
    prepare_chess(Recipe([games / "games.pgn"], max_states=2, seed=5), folder / "other")
    Run(folder / "grandchild", folder / "other").train(f"train.init_from={folder / 'child'}")
    return folder


@pytest.fixture
def moved(family, tmp_path):
    yield family.rename(tmp_path / "moved")
    (tmp_path / "moved").rename(family)


def steps_in(part):
    return [showing["step"] for showing in part["answer"]["showings"]]


def test_trace_follows_the_chain_up_to_the_step_that_was_taken(family, reference, cm6, games):
    seen, unseen = (
        next(s for s in cm6("trace", reference.path, "--step", step, "--json")["showings"] if s["kind"] == "ordinary")
        for step in (8, 16)
    )
    by_position = cm6("trace", family / "grandchild", "--fen", seen["fen"], "--json")
    assert [(part["step"], part["found"]) for part in by_position["earlier_training"]] == [(4, True), (10, True)]
    assert (by_position["showings"], 8 in steps_in(by_position["earlier_training"][1])) == ([], True)
    for showing, steps in ((seen, [8]), (unseen, [])):
        (parent,) = cm6("trace", family / "child", "--state", showing["state"], "--json")["earlier_training"]
        assert steps_in(parent) == steps
    by_games = cm6("trace", family / "grandchild", "--games", games / "games.pgn", "--json")
    assert by_games["earlier_training"][1]["answer"]["context_trained"] > 100 > by_games["context_trained"]
    assert cm6("trace", family / "grandchild", "--state", 0).count("NOT checked") == 2


def test_every_report_and_an_export_tell_of_it(family, cm6, tmp_path):
    child, told = family / "child", f"10 steps in {family / 'parent'}"
    cm6("export", child, "--out", tmp_path / "export")
    for command in ("inspect", "trace --step=1", "eval", "verify --full"):
        assert told in cm6(*command.split(), child)
    assert Opened(tmp_path / "export").earlier_training == Opened(child).earlier_training != []
    of_export = Run(tmp_path / "run", family / "other").train(f"train.init_from={tmp_path / 'export'}")
    assert told in cm6("verify", of_export.path, "--full")


def test_a_family_that_moves_together_is_found_and_a_parent_that_is_gone_was_last_seen(family, moved, cm6):
    assert f"10 steps in {moved / 'parent'}" in cm6("inspect", moved / "child")
    alone = shutil.copytree(moved / "grandchild", moved.parent / "alone")
    text = cm6("trace", alone, "--data", moved / "other", "--fen", "8/8/8/8/8/8/8/K1k5 w -")
    assert f"10 steps last seen in {family / 'parent'}.\nIt was NOT checked" in text
    assert "last seen" in cm6("verify", alone, "--data", moved / "other", "--full")


def test_a_lineage_that_is_cut_short_breaks_its_link(family, cm6, tmp_path):
    path = shutil.copytree(family / "grandchild", tmp_path / "run") / "lineage.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"ancestors": record["ancestors"][:1]}))
    assert cm6("verify", path.parent, "--json", status=1)["first_broken"] == "earlier training"


def test_a_child_is_measured_at_a_resume_with_neither_its_parent_nor_its_step_0(reference, new_run, tmp_path):
    parent = shutil.copy(reference.checkpoint(5), tmp_path / "parent.pt")
    straight, run = (new_run(*SHORT, f"train.init_from={parent}") for _ in range(2))
    straight.train(), run.train("run.stop_after_step=3")
    parent.unlink()
    run.checkpoint(0).unlink()
    assert run.train().result == straight.result
    assert run.newest()["proof"]["seams"] == ((3, True),)
