from dataclasses import replace

import chess
import numpy as np
import pytest
import zstandard

from cm6.chess.evaluate.puzzles import read_puzzles
from cm6.chess.play.policy import Policy
from cm6.chess.readers.encoder import decode_position, encode
from cm6.chess.readers.lines import Line, Lines, move_of, target_of
from cm6.data.opening import open_curriculum
from cm6.model.trained import Trained
from cm6.report.intervals import interval
from tests.chess.evaluate import plain
from tests.chess.readers.play import random_line, read_games, rows_of_pgn
from tests.harness import DEVICES, SHARED_DATA, Run, needs_real_data


def model_of(run):
    return Trained(run.path).built()


def plain_grade(model, x, right):
    board = decode_position(x)
    ranked, log_probs = plain.ranking(model, x, board)
    return {
        "top1": ranked[0] in right,
        "top3": bool(right & set(ranked[:3])),
        "legal": plain.unmasked_choice(model, x) in set(map(target_of, board.legal_moves)),
        "loss": -np.log(sum(np.exp(log_probs[move]) for move in right)) / 3,
    }


def assert_agrees(summary, grades):
    assert summary["positions"] == len(grades)
    for name in grades[0]:
        assert summary[name] == pytest.approx(np.mean([grade[name] for grade in grades]), rel=1e-4), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["board", "causal"])
def test_games_agree_with_asking_one_position_at_a_time(cm6, trained, games, tmp_path, kind, device):
    promotions = '[FEN "8/1P4k1/8/8/8/8/5Kp1/8 w - - 0 40"]\n\n40. b8=N g1=Q+ 41. Kxg1 *'
    pgn = "\n\n".join([*map(str, read_games(games / "games.pgn")[: 2 if kind == "board" else 1]), promotions])
    (tmp_path / "test.pgn").write_text(pgn)
    model, rows = model_of(trained(kind)), rows_of_pgn(pgn)
    grades = np.array([plain_grade(model, x, {move_of(y.tolist())}) for x, y in zip(rows.x, rows.y, strict=True)])
    flags = "--games", tmp_path / "test.pgn", "--all-moves", "--keep-trained", "--device", device, "--json"
    report = cm6("eval", trained(kind).path, *flags)["games"]
    assert_agrees(report, grades)
    assert 0 < report["top1"] < report["top3"] < 1
    assert 0 < report["legal"] < 1
    assert_agrees(report["by_phase"]["opening"], grades[rows.phase == 0])
    assert_agrees(report["by_rating"]["400-799"], grades[rows.x[:, 69] == 214 + 12])
    assert report["by_rating"]["unknown"]["positions"] == 3


def test_the_joint_probability_chooses_otherwise_than_the_likeliest_piece(trained):
    """Otherwise the test above could not tell the two apart."""
    model, curriculum, differs = model_of(trained()), open_curriculum(trained().data), 0
    for x in curriculum.val_x[:40]:
        ranked, log_probs = plain.ranking(model, x, decode_position(x))
        pieces = np.bincount([move.from_square for move in log_probs], np.exp(list(log_probs.values())))
        differs += ranked[0].from_square != pieces.argmax()
    assert differs


def test_by_default_the_opening_and_moves_under_30_seconds_are_left_out(cm6, trained, tmp_path):
    clocks = [40] * 11 + [30, 29.9, 5, 45, 5, 5, 5]  # after each move, so before the mover's next
    moves = ("Nf3 Nf6 Ng1 Ng8 " * 5).split()
    timed = " ".join(f"{move} {{[%clk 0:00:{clock:04.1f}]}}" for move, clock in zip(moves, clocks, strict=False))
    late = f'[FEN "{chess.STARTING_FEN[:-1]}5"]\n\ne4 e5 Nf3 *'
    (tmp_path / "test.pgn").write_text(f"{timed} *\n\n1. {' '.join(moves[:12])} *\n\n{late}")

    def positions(*flags):
        return cm6("eval", trained().path, "--games", tmp_path / "test.pgn", "--json", *flags)["games"]["positions"]

    assert positions() == len([10, 11, 12, 13, 16]) + 2 + 1
    assert positions("--all-moves") == 18 + 12 + 3


def test_held_out_takes_the_games_that_gave_no_training_state(cm6, trained, games):
    origin = open_curriculum(trained().data).origin
    played = enumerate(read_games(games / "games.pgn"), 1)
    unseen = [game for number, game in played if number not in origin["game"][origin["file"] == 0]]
    report = cm6("eval", trained().path, "--games", games, "--held-out", "--all-moves", "--json")["games"]
    assert (report["games_scored"], report["positions"]) == (len(unseen), sum(game.end().ply() for game in unseen))


def test_on_theory_any_tie_is_right(cm6, trained):
    model, curriculum = model_of(trained()), open_curriculum(trained().data)
    states = np.flatnonzero(curriculum.kind == 1)
    ties = [set(map(move_of, curriculum.ties_of(state).tolist())) for state in states]
    report = cm6("eval", trained().path, "--json")
    assert_agrees(
        report["theory"]["book"], [plain_grade(model, curriculum.x[s], t) for s, t in zip(states, ties, strict=True)]
    )
    at_the_end = trained().report["metrics"]["validation"]["source1"]
    assert report["validation"]["source1"]["loss"] == pytest.approx(at_the_end["loss"], rel=1e-5)


def test_a_run_a_checkpoint_and_a_paused_run_name_their_weights(cm6, trained, run):
    reports = [
        cm6("eval", path, "--theory", "--json") for path in (trained().path, *map(trained().checkpoint, (100, 50)))
    ]
    assert reports[0] == reports[1] | {"path": str(trained().path)}
    assert reports[0]["theory"] != reports[2]["theory"]
    assert reports[0]["final_state_sha256"] == trained().report["final_state_sha256"]
    assert "after step 7." in cm6("eval", run.train("run.stop_after_step=7").path)


def model_move(model, fen, moves):
    line = Line(chess.Board(fen), (2300, 2300))
    for move in [*moves, "0000"]:
        line.play(chess.Move.from_uci(move))
    line.board.pop()
    return plain.ranking(model, encode(Lines.of([line])).x[-1], line.board)[0], line.board


HEADER = "PuzzleId,FEN,Moves,Rating,RatingDeviation,Themes\n"


@pytest.fixture(scope="module")
def puzzles(trained):
    """Made to measure: the model finds both moves of the first band, and misses one in each of the other two."""
    model, rows = model_of(trained()), []
    for seed in range(12):
        board = random_line(seed, 10 + seed).board
        moves, miss = [board.pop().uci()], seed % 3
        for turn in (1, 2):
            ranked, position = model_move(model, board.fen(), moves)
            position.push(ranked[-1 if miss == turn else 0])
            moves += [position.peek().uci(), next(iter(position.legal_moves)).uci()]
        rows.append(f"{seed},{board.fen()},{' '.join(moves[:4])},{800 + 400 * miss + seed},80,short fork\n")
    return HEADER + "".join(rows)


def solve(cm6, run, path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return cm6("eval", run.path, "--puzzles", path, "--json")["puzzles"]


def test_every_move_of_the_solver_must_match(cm6, trained, puzzles, tmp_path):
    report = solve(cm6, trained(), tmp_path / "p.csv", puzzles)
    assert (report["puzzles"], report["solved"]) == (12, 1 / 3)
    by_rating = {band: part["solved"] for band, part in report["by_rating"].items()}
    assert by_rating == {"800-1199": 1, "1200-1599": 0, "1600-1999": 0}

    early, flags = trained().checkpoint(0), ("--puzzles", tmp_path / "p.csv", "--json")
    alone, paired = (cm6("eval", *models, *flags)["puzzles"] for models in ([early], [trained().path, early]))
    assert paired["difference"]["solved"] == pytest.approx(alone["solved"] - 1 / 3)
    assert paired["difference"]["solved"] < 0


@pytest.mark.parametrize(
    ("listed", "played", "solved"),
    [("a1a8", "b1b8", 1), ("a1a7 g8f8 b1b8", "a1a8", 1), ("a1a8", "a1a7", 0), ("a1a7 g8f8 b1b8", "b1b7", 0)],
)
def test_any_mate_solves_a_puzzle_there_and_then(cm6, trained, tmp_path, monkeypatch, listed, played, solved):
    favourite = target_of(chess.Move.from_uci(played))
    read = Policy.read
    monkeypatch.setattr(Policy, "read", lambda *a: replace(read(*a), scores=(a[2] == favourite).all(axis=2) - 2.0))
    row = f"1,7k/5ppp/8/8/8/8/8/RR4K1 b - - 0 1,h8g8 {listed},1500,80,mate"
    assert solve(cm6, trained(), tmp_path / "p.csv", HEADER + row)["solved"] == solved


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("excel.csv", lambda text: text.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig")),
        ("no-header.csv", lambda text: text.removeprefix(HEADER)),
        ("pandas.csv", lambda text: "".join(f"{n or ''},{line}\n" for n, line in enumerate(text.splitlines()))),
        ("titled.csv", lambda text: "My puzzles,,,\n,,,\n" + text + ",,,\n"),
        ("dump.csv.zst", lambda text: zstandard.compress(text.encode())),
    ],
)
def test_puzzles_as_people_save_them_score_the_same(cm6, trained, puzzles, tmp_path, name, saved):
    clean = solve(cm6, trained(), tmp_path / "clean.csv", puzzles)
    assert solve(cm6, trained(), tmp_path / name, saved(puzzles)) == clean


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--puzzles", f"{HEADER}1,{chess.STARTING_FEN},e2e4 e2e4,900", "line 2: illegal uci"),
        ("--puzzles", f"{HEADER}1,{chess.STARTING_FEN},e2e4,900", "and then the solver's"),
        ("--puzzles", f"{HEADER}1,{chess.STARTING_FEN},e2e4 e7e5,1.500", "'1.500' is not a plain whole number"),
        ("--puzzles", f"{HEADER}1,{chess.STARTING_FEN}", "the row ends early"),
        ("--puzzles", f"1,{chess.STARTING_FEN},e2e4 e7e5,900\n2,8/8,e2e4 e7e5,900", "line 2: the FEN"),
        ("--puzzles", "1. e4 e5 *", "has no puzzles"),
        ("--games", "1. e4 e5 *", "Pass --all-moves"),
        ("--games", '[Variant "Atomic"]\n\n1. e4 *', "variant: 1"),
    ],
)
def test_input_that_cannot_be_scored_is_refused(cm6, reference, tmp_path, flag, content, message):
    (tmp_path / "input").write_text(content)
    assert message in cm6("eval", reference.path, flag, tmp_path / "input", status=2)


def test_a_curriculum_with_nothing_to_score_is_refused(cm6, games, tmp_path):
    flags = "--max-states", 50, "--theory-share", 0, "--validation-share", 0, "--out", tmp_path / "data"
    cm6("prepare", "chess", "--source0", games, *flags)
    run = Run(tmp_path / "run", tmp_path / "data").train()
    assert "no theory and no validation set" in cm6("eval", run.final_state, status=2)


@pytest.mark.parametrize("count", [10, 60])
def test_intervals_cover_the_truth_when_moves_of_a_game_are_alike(count):
    rng, games, covered = np.random.default_rng(0), np.repeat(np.arange(count), 30), []
    assert interval(games[:270] > 3, games[:270]) is None
    for _ in range(1000):
        hits = rng.random(len(games)) < rng.beta(2, 3, count)[games]
        ends = interval(hits, games), interval(hits.astype(float), games), interval(hits, np.arange(len(hits)))
        covered.append([low < 0.4 < high for low, high in ends])
    by_game, of_a_mean, as_if_independent = np.mean(covered, axis=0)
    assert 0.92 < by_game < 0.98
    assert 0.92 < of_a_mean < 0.98
    assert as_if_independent < 0.75


@needs_real_data
def test_the_real_puzzles_all_read():
    assert sum(1 for _ in read_puzzles(SHARED_DATA / "puzzles/lichess_puzzles.csv")) == 10_140
