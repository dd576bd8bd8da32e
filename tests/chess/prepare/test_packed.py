"""The layout v2 holds what v1 does in a third of the room, and the games' results and evaluations too."""

import shutil

import chess
import numpy as np
import pytest

from cm6.chess.context import DRAW, LOSS, MATE, NO_EVAL, NO_RESULT, WIN, context_hashes, position_hashes
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.prepare.states import inputs_of, new_states
from cm6.chess.readers.lines import Lines
from cm6.data.gather import gather
from cm6.data.opening import open_curriculum
from tests.chess.readers.play import STARTS, random_line, read_games
from tests.harness import Run, Tamper, contents


def everything(folder):
    curriculum = open_curriculum(folder)
    return gather(curriculum, np.arange(len(curriculum.schedule))).rows, curriculum.validation()


@pytest.fixture(scope="module")
def both(games, tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("layouts"), list(map(str, read_games(games / "games.pgn")))
    for source in (0, 1):
        (folder / f"{source}.pgn").write_text("\n\n".join(texts[source::2]))
    for layout in ("v1", "v2"):
        sources = [folder / "0.pgn"], [folder / "1.pgn"], [games / "book.tsv"]
        prepare_chess(Recipe(*sources, layout=layout, validation_share=0.2, validation_states=40), folder / layout, 1)
    return folder / "v1", folder / "v2"


def test_both_layouts_feed_the_same_rows_in_the_same_order(both):
    for wide, packed in zip(*map(everything, both), strict=True):
        assert len(wide["x"]) > 20
        np.testing.assert_equal({name: packed[name] for name in wide}, wide)
    wide, packed = map(open_curriculum, both)
    assert [packed.describe(state, 0) for state in range(100)] == [wide.describe(state, 0) for state in range(100)]


def test_a_state_takes_under_120_bytes_with_the_schedule_of_a_mix_too(both):
    curriculum = open_curriculum(both[1])
    arrays = sum(np.load(path).nbytes for path in both[1].glob("*.npy") if not path.name.startswith("val_"))
    assert curriculum.manifest.theory_states > 0.09 * curriculum.states
    assert (arrays + 2 * curriculum.schedule.nbytes) / curriculum.states < 120


def test_packed_contexts_have_the_hashes_of_their_rows():
    states, hashes = new_states(Lines.of([random_line(seed, 60, fen) for seed, fen in enumerate(STARTS)]), 1)
    np.testing.assert_equal((hashes, states["position"]), (context_hashes(x := inputs_of(states)), position_hashes(x)))


@pytest.mark.parametrize("reader", ["compiled", "python-chess"])
def test_a_state_has_the_result_and_the_evaluation_before_its_move_from_the_movers_side(cm6, tmp_path, reader):
    pgn = """[Result "0-1"]\n\n1. f3 {[%eval -0.7]} e5 {[%clk 0:01:00] [%eval -0.85,20]} 2. g4 {[%eval #-1]} Qh4# 0-1

    1. a3 {[%eval 24,18]} (1. e4 {[%eval 9]}) a6 ½-½\n\n[Result "1-0"]\n\n1. b3 b6 0-1\n\n[Result "1-0"]\n\n1. c3 c6"""
    (tmp_path / "games.pgn").write_text(pgn)
    flags = "--layout=v2", f"--reader={reader}", "--validation-share=0", "--theory-share=0", "--workers=1", "--json"
    report = cm6("prepare", "chess", "--source0", tmp_path / "games.pgn", "--out", tmp_path / "data", *flags)
    assert report["unread"] == {"eval": 1, "result": 1}
    curriculum = open_curriculum(tmp_path / "data")
    found = dict(zip(curriculum.origin[["game", "ply"]].tolist(), curriculum.outcome.tolist(), strict=True))
    assert [found[1, ply] for ply in (1, 2, 3)] == [(WIN, 70), (LOSS, -85), (WIN, MATE - 1)]
    assert [found[game, 1] for game in (2, 3, 4)] == [(DRAW, NO_EVAL), (NO_RESULT, NO_EVAL), (LOSS, NO_EVAL)]


@pytest.mark.parametrize("source", [0, 1])
def test_one_source_keeps_all_its_states_under_its_own_label(cm6, games, tmp_path, source):
    flags = f"--source{source}", games / "games.pgn", "--book", games / "book.tsv", "--workers=1", "--json"
    report = cm6("prepare", "chess", "--layout=v2", "--out", tmp_path / "data", *flags)
    assert report["sources"][1 - source]["plies"] == 0
    assert report["sources"][source]["kept"] > 0.9 * report["sources"][source]["plies"]
    assert set(everything(tmp_path / "data")[0]["x"][:, 72]) == {399 + source}


@pytest.mark.parametrize(
    ("array", "place", "value", "fault"),
    [
        ("context", (3, 5), 13, "sample 3 has a token out of range"),
        ("context", (3, 32), 0, "sample 3 has a token out of range"),
        ("val_context", (3, 42), 0xD0, "validation sample 3 has a token out of range"),
        ("context", (3, slice(32)), 0, "sample 3 is not a legal position"),
        ("outcome", 3, (4, 0), "sample 3 has an unknown result"),
        ("ties", (0, slice(2)), 0, "sample 0 has the illegal target"),
    ],
)
def test_the_audit_finds_a_planted_fault(cm6, both, tmp_path, array, place, value, fault):
    tamper = Tamper(shutil.copytree(both[1], tmp_path / "data"))
    getattr(tamper, array)[place] = value
    tamper.reseal()
    assert fault in cm6("audit", tamper.folder, status=1)


def test_runs_on_either_layout_are_alike_and_train_on_from_each_other(cm6, both, tmp_path):
    settings = "train.max_steps=4", "train.lanes=1", "train.micro_batch=64", "model.layers=1"
    wide, packed = (Run(tmp_path / data.name, data, settings).train() for data in both)
    assert wide.final_state.read_bytes() == packed.final_state.read_bytes()
    for query in (("--fen", chess.STARTING_FEN), ("--step", 2), ("--games", both[0].parent / "1.pgn")):
        assert cm6("trace", packed.path, *query) == cm6("trace", wide.path, *query)
    child = Run(tmp_path / "child", both[1], settings).train(f"train.init_from={wide.path}")
    assert contents(child.path)["final_state.npz"] != wide.final_state.read_bytes()
