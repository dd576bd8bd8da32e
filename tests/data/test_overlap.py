"""A validation row that training has too is left out where cm6 made the split, and else counted and set apart."""

import numpy as np
import pytest
import torch

import cm6 as api
from cm6.data.opening import open_curriculum
from tests.api.tasks import Plain, some_arrays
from tests.harness import Run


def joined(*parts):
    return {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}


def test_a_users_rows_are_counted_and_the_unseen_ones_are_scored_apart(tmp_path, capsys):
    training, unseen = some_arrays(20), some_arrays(5, seed=1)
    validation = joined({name: rows[3:6] for name, rows in training.items()}, unseen)
    assert api.prepare_arrays(training, tmp_path / "data", validation=validation)["validation_in_training"] == 3
    assert "WARNING: 3 of the 8 validation samples are training samples too" in capsys.readouterr().err
    run = api.fit(Plain, tmp_path / "data", tmp_path / "run")
    scores = run.results["metrics"]["validation"]
    expected = run.model()({name: torch.tensor(rows) for name, rows in unseen.items()}).mean().item()
    assert (scores["all"]["states"], scores["unseen"]) == (8, {"states": 5, "loss": pytest.approx(expected)})


def test_validating_on_the_training_data_is_not_silent_and_a_clean_split_is(tmp_path, capsys):
    assert "validation_in_training" not in api.prepare_arrays(
        some_arrays(9), tmp_path / "a", validation=some_arrays(9, 1)
    )
    assert not capsys.readouterr().err
    assert api.prepare_arrays(some_arrays(9), tmp_path / "b", validation=some_arrays(9))["validation_in_training"] == 9


@pytest.mark.parametrize("passes", [1, 2])
def test_windows_of_a_texts_last_tenth_that_training_has_are_left_out(cm6, tmp_path, passes):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 1600))
    (tmp_path / "a.txt").write_text(text[:1440] + text[:80] + text[1520:])
    cm6("prepare", "tokens", tmp_path / "a.txt", "--block-size=16", f"--passes={passes}", "--out", tmp_path / "data")
    curriculum = open_curriculum(tmp_path / "data")
    scored = ["".join("abcdefgh"[token] for token in row) for row in curriculum.held_out()[0]["x"]]
    assert scored[-4:] == [text[start : start + 16] for start in range(1520, 1584, 16)]
    assert len(scored) == curriculum.manifest.validation_states - 4


def test_a_mix_leaves_out_what_cm6_held_out_of_one_part_and_another_trains_on(cm6, games, data, tmp_path):
    other = tmp_path / "other"
    cm6("prepare", "chess", "--source0", games / "games.pgn", "--validation-share=0", "--seed=5", "--out", other)
    (tmp_path / "r.yaml").write_text(
        f"stages:\n  - parts:\n      {data}: {{passes: 1}}\n      {other}: {{passes: 1}}\n"
    )
    report = cm6("mix", tmp_path / "r.yaml", "--out", tmp_path / "mix", "--json")
    left = report["validation_states"] - report["validation_in_training"]
    assert left <= 5 < report["validation_states"]
    run = Run(tmp_path / "run", tmp_path / "mix").train("train.max_steps=1")
    assert run.report["metrics"]["validation"].get("all", {"states": 0})["states"] == left
    assert sum(part["positions"] for part in cm6("eval", run.path, "--json")["validation"].values()) == left


def test_a_mix_keeps_the_rows_that_a_user_gave(cm6, tmp_path):
    api.prepare_arrays(some_arrays(9), tmp_path / "a", validation=joined(some_arrays(4, 1), some_arrays(2, 2)))
    api.prepare_arrays(some_arrays(4, 1), tmp_path / "b")
    parts = "".join(f"      {tmp_path / name}: {{passes: 1}}\n" for name in "ab")
    (tmp_path / "r.yaml").write_text(f"stages:\n  - parts:\n{parts}")
    cm6("mix", tmp_path / "r.yaml", "--out", tmp_path / "mix")
    rows, flags = open_curriculum(tmp_path / "mix").held_out()
    assert (len(rows["label"]), flags["unseen"].tolist()) == (6, [False] * 4 + [True] * 2)
