"""What `cm6 mix` reads, reports and refuses."""

import shutil

import numpy as np
import pytest

import cm6 as api
from cm6.data.gate import open_verified
from cm6.text.tokens import prepare_tokens
from tests.api.tasks import some_arrays
from tests.mix.parts import by_passes, by_shares, mixed, part, recipe

CLEAN = """seed: 7
stages:
  - parts:
      a: {passes: 2}
      b: {passes: 0.5}
  - entries: 100
    parts:
      a: {share: 0.7}
      b: {share: 0.3}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    part(tmp_path / "a", 40, 1, held_out=5)
    part(tmp_path / "b", 20, 2, held_out=3)
    (tmp_path / "recipe.yaml").write_text(CLEAN)


def test_a_dry_run_gives_each_parts_entries_passes_and_share_and_writes_nothing(cm6, tmp_path):
    report = cm6("mix", "recipe.yaml", "--dry-run", "--out", "mix", "--json")
    assert report["stages"] == [
        {"a": {"entries": 80, "passes": 2, "share": 8 / 9}, "b": {"entries": 10, "passes": 0.5, "share": 1 / 9}},
        {"a": {"entries": 70, "passes": 1.75, "share": 0.7}, "b": {"entries": 30, "passes": 1.5, "share": 0.3}},
    ]
    assert "2 b 30 1.500 30.0%" in " ".join(cm6("mix", "recipe.yaml", "--dry-run").split())
    assert not (tmp_path / "mix").exists()
    assert cm6("mix", "recipe.yaml", "--out", "mix", "--json") == report
    assert sorted(path.name for path in (tmp_path / "mix").iterdir()) == ["manifest.json", "schedule.bin"]


SAVED = {
    "Notepad": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "other numbers": CLEAN.replace("0.7", "70%").replace("0.3", "3/10").replace("100", "1e2").encode(),
    "other paths": CLEAN.replace(" a:", " ./a/:", 1).replace(" b:", ' "b":').rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_recipe_as_people_save_it_gives_the_clean_ones_mix(cm6, tmp_path, form):
    (tmp_path / "saved.yaml").write_bytes(SAVED[form])
    for name in ("recipe", "saved"):
        cm6("mix", f"{name}.yaml", "--out", name)
    assert (tmp_path / "saved/manifest.json").read_bytes() == (tmp_path / "recipe/manifest.json").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.3", "0.2", "line 6: the shares add up to 0.9"),
        ("passes: 2", "passes: 999999", "train on a sample 1,000,001 times, and the limit is 1,000,000"),
        ("passes: 2", "passes: 1e9", "the limit is 1,000,000"),
        ("passes: 2", "passes: -1", "line 4: passes: expected a number"),
        ("passes: 2", "passes: .nan", "line 4: passes: expected a number"),
        ("passes: 2", "share: 1", "a stage without takes `passes`"),
        ("passes: 0.5", "passes: 0,5", "line 5: 5: unknown key"),
        ("entries: 100", "entries: 1e30", "line 6: entries: too large"),
        ("entries: 100", "entries: 0", "Stage 2 has no samples"),
        ("entries: 100", "entires: 100", "entires: unknown key"),
        ("b: {passes", "a: {passes", "a is repeated"),
        ("b: {passes", "./a: {passes", "in this stage twice"),
        ("b: {passes", "c: {passes", "c is not a curriculum"),
        ("      a", "\ta", "Indent with spaces"),
        (CLEAN, "", "is empty"),
        (CLEAN, "seed: 1", "stages"),
        (CLEAN, "- a", "expected"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause_and_leaves_no_folder(cm6, tmp_path, old, new, cause):
    (tmp_path / "recipe.yaml").write_text(CLEAN.replace(old, new))
    assert cause in cm6("mix", "recipe.yaml", "--out", "mix", status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "recipe.yaml"]


def test_parts_of_other_kinds_shapes_or_tokenizers_are_refused(cm6, data, text_data, tmp_path):
    api.prepare_arrays(some_arrays(9) | {"words": np.zeros((9, 4), np.int32)}, "wider")
    (tmp_path / "other.txt").write_text("one two, buckle my shoe;\nthree four, knock at the door!\n" * 30)
    prepare_tokens(tmp_path / "other.txt", tmp_path / "letters", block_size=8)
    for first, second, cause in (
        ("a", data, "layout"),
        ("a", "wider", "words.shape"),
        (text_data, "letters", "alphabet"),
    ):
        assert cause in cm6("mix", recipe(tmp_path / "r.yaml", by_passes({first: 1, second: 1})), "--out=m", status=2)
        assert not (tmp_path / "m").exists()


def test_a_mix_moves_with_its_parts_and_names_one_that_has_moved_or_changed(cm6, tmp_path):
    cm6("mix", "recipe.yaml", "--out", "mix")
    for name in ("mix", "a", "b"):
        shutil.move(name, tmp_path / "moved" / name)
    assert cm6("inspect", "moved/mix", "--json")["schedule_entries"] == 190
    shutil.rmtree("moved/b")
    assert "The part b of moved/mix is no longer in" in cm6("inspect", "moved/mix", status=2)
    part(tmp_path / "moved/b", 20, 3)
    assert "moved/b has changed since" in cm6("inspect", "moved/mix", status=2)
    assert "has changed since" in cm6("audit", "moved/mix", status=1)


def test_validation_rows_that_another_part_trains_on_are_counted(cm6, tmp_path):
    leaked = some_arrays(5, 1001)
    api.prepare_arrays({name: np.concatenate([rows[:2], some_arrays(9)[name]]) for name, rows in leaked.items()}, "c")
    path = recipe(tmp_path / "r.yaml", by_passes({"a": 1, "b": 1, "c": 1}))
    assert cm6("mix", path, "--dry-run", "--json")["validation_in_other_parts"] == {"a": 2, "b": 0, "c": 0}
    assert "2 validation samples of a are training samples of another part" in cm6("mix", path, "--out", "mix")


def test_a_chess_row_leaks_whichever_source_the_other_part_gave_it(cm6, games, data, tmp_path):
    cm6("prepare", "chess", "--source0", games / "games.pgn", "--validation-share=0", "--seed=5", "--out=all")
    report = cm6("mix", recipe(tmp_path / "r.yaml", by_passes({data: 1, "all": 1})), "--dry-run", "--json")
    assert report["validation_in_other_parts"]["data"] >= 25


@pytest.mark.parametrize("passes", [51, 52])
def test_a_mix_can_be_a_part_and_its_entries_widen_past_255_showings(tmp_path, passes):
    inner = mixed(tmp_path / "inner", by_passes({"a": 5, "b": 1}))
    outer = open_verified(mixed(tmp_path / "outer", by_passes({inner: passes}), by_shares(10, {"b": 1}))).schedule
    assert (outer["ordinal"].max(), outer.itemsize) == (5 * passes - 1, 11 if passes == 51 else 14)
