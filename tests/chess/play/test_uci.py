import subprocess
import sys
from collections import Counter

import chess
import chess.engine
import numpy as np
import pytest

from benchmarks.match import engine_command, play_match
from cm6.chess.play.policy import Policy
from cm6.chess.play.uci import serve
from cm6.errors import UserError
from cm6.model.trained import Trained
from tests.chess.evaluate import plain
from tests.chess.readers.play import random_line, rows_of, rows_of_pgn


@pytest.fixture
def talk(trained):
    def talk(*commands):
        lines = []
        serve(trained().path, commands, lines.append)
        return lines

    return talk


def best_moves(lines):
    return [line.split()[1] for line in lines if line.startswith("bestmove")]


def test_the_handshake_needs_neither_torch_nor_weights(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from cm6.cli import main; sys.exit(main())"
    commands = b"\xef\xbb\xbf\r\nuci\r\nsetoption name UCI_Opponent value none 1500 human R\xe9ti\r\nquit\r\n"
    done = subprocess.run([sys.executable, "-c", code, "uci", tmp_path], input=commands, capture_output=True)
    assert (done.returncode, done.stdout.splitlines()[-1], done.stderr) == (0, b"uciok", b"")


@pytest.mark.slow
def test_whole_games_through_python_chess_have_only_legal_moves(trained):
    outcomes = play_match(engine_command(trained().path), None, games=4, seed=0)
    assert outcomes.total() == 4


def test_the_model_is_fed_the_rows_that_training_makes_of_the_same_game(talk, monkeypatch):
    fed, read = [], Policy.read
    monkeypatch.setattr(Policy, "read", lambda policy, x, m: fed.append(x[0, :120].tolist()) or read(policy, x, m))
    moves = ["g1f3", "g8f6", "f3g1", "f6g8"] + [move.uci() for move in random_line(3, 60).board.move_stack]
    left = [600 - 9 * ply for ply in range(-2, len(moves))]
    text = " ".join(f"{move} {{[%clk 0:{s // 60}:{s % 60}]}}" for move, s in zip(moves, left[2:], strict=True))
    left[:2] = 900, 900
    commands = []
    for ply in range(len(moves)):
        mine, theirs = (1500, 2100) if ply % 2 else (2100, 1500)
        own, other = ("btime", "wtime") if ply % 2 else ("wtime", "btime")
        commands += [f"setoption name Rating value {mine}", f"setoption name UCI_Opponent value FM {theirs} human A B"]
        commands += [f"position startpos moves {' '.join(moves[:ply])}", f"go {other} 1 {own} {1000 * left[ply]}"]
    talk(*commands)
    expected = rows_of_pgn(f'[WhiteElo "2100"]\n[BlackElo "1500"]\n[TimeControl "900+0"]\n\n{text}')
    assert fed == expected.x[:, :120].tolist()
    talk("setoption name source value 1", "setoption name OpponentRating value 800", "go")
    assert fed[-1][69:73] == [214 + 46, 295 + 16, 69, 400]


def chances_at_the_start(run):
    x = rows_of(chess.Board(), [chess.Move.null()]).x[0]
    x[69:71] = 214 + 46, 295 + 46
    found = plain.log_probs(Trained(run.path).built(), x, chess.Board().legal_moves)
    return {move.uci(): log_prob for move, log_prob in found.items()}


def test_temperature_0_always_plays_the_likeliest_move(talk, trained):
    chances = chances_at_the_start(trained())
    assert best_moves(talk(*["go"] * 20)) == [max(chances, key=chances.get)] * 20


@pytest.mark.slow
def test_a_temperature_samples_from_the_tempered_probabilities_and_a_seed_repeats_it(talk, trained):
    options = "setoption name Temperature value 0.5", "setoption name Seed value 1"
    moves = best_moves(talk(*options, *["go"] * 1000))
    weights = {move: np.exp(log_prob / 0.5) for move, log_prob in chances_at_the_start(trained()).items()}
    shares = Counter(moves)
    assert len(shares) > 2
    for move, weight in weights.items():
        assert shares[move] / 1000 == pytest.approx(weight / sum(weights.values()), abs=0.05)
    assert best_moves(talk(*options, *["go"] * 50)) == moves[:50]


@pytest.mark.parametrize(("go", "release"), [("go infinite", "stop"), ("go ponder wtime -5", "ponderhit")])
def test_an_open_ended_search_answers_only_when_told_to(talk, go, release):
    answers = [line.split()[0] for line in talk(go, "isready", release, "isready") if not line.startswith("info")]
    assert answers == ["readyok", "bestmove", "readyok"]


@pytest.mark.parametrize(
    ("commands", "move"),
    [
        (["go searchmoves a2a3"], "a2a3"),
        (["position startpos moves f2f3 e7e5 g2g4 d8h4", "go"], "0000"),
        (["position fen 7k/8/8/8/8/8/6q1/7K w - - 0 1", "go depth 5"], "h1g2"),
        (["position fen 7k/8/8/8/8/8/6q1/7K w - -", "", "debug on", "joho go"], "h1g2"),
        (["position startpos moves e2e4 0000", "go searchmoves e4e5"], "e4e5"),
        (["position startpos moves e2e5", "go"], "0000"),
        (["position fen 8/8/8/8/8/8/8/8 w - - 0 1", "go"], "0000"),
        (["position", "go"], "0000"),
        (["position nonsense", "position startpos", "go wtime x searchmoves h2h3"], "h2h3"),
    ],
)
def test_odd_commands_get_one_answer(talk, commands, move):
    assert best_moves(talk(*commands)) == [move]


@pytest.mark.parametrize(
    "option",
    [
        *("Temperature value nan", "Rating value 9000", "Rating", "Rating value", "Contempt value 16"),
        *("UCI_Elo value 4001", "UCI_LimitStrength value 1200", "MultiPV value 0", "MultiPV value 1000000000000"),
        *("Threads value 1000000", "Hash value 1e99", pytest.param(f"Seed value {'9' * 5000}", id="Seed")),
    ],
)
def test_a_bad_option_is_told_and_changes_nothing(talk, option):
    complaint, *rest = talk(f"setoption name {option}", "go")
    assert complaint.startswith("info string error")
    assert rest == talk("go")


@pytest.mark.parametrize("number", ["wtime 1e308", "wtime nan", "depth 1000000000001", "nodes -1e99", "movetime"])
def test_a_bad_number_after_go_is_told_and_left_out(talk, number):
    complaint, *rest = talk(f"go {number}")
    assert complaint.startswith(f"info string error: {number.split()[0]} takes a number up to 1000000000000")
    assert rest == talk("go")


def test_uci_elo_is_the_rating_only_while_the_strength_is_limited(talk, monkeypatch):
    fed, read = [], Policy.read
    monkeypatch.setattr(Policy, "read", lambda policy, x, m: fed.append(x[0, 69:71].tolist()) or read(policy, x, m))
    limit, elo = "setoption name UCI_LimitStrength value ", "setoption name UCI_Elo value 1200"
    game = "isready", "position startpos moves e2e4", "go nodes 1", "quit"
    assert talk("uci", limit + "true", elo, *game) == talk("uci", "setoption name Rating value 1200", *game)
    talk("setoption name Rating value 2000", elo, "go", limit + "True", "go", limit + "false", "go")
    assert fed == [[214 + rating // 50, 295 + rating // 50] for rating in (1200, 1200, 2000, 1200, 2000)]


def listed(lines):
    """Each move of the info lines, with its score."""
    return [(line.split()[-1], int(line.split("score cp ")[1].split()[0])) for line in lines if " pv " in line]


def test_the_lines_go_by_probability_and_that_of_the_first_is_told(talk, trained):
    chances = chances_at_the_start(trained())
    likeliest = sorted(chances, key=chances.get, reverse=True)
    assert listed(talk("setoption name MultiPV value 500", "go")) == [(move, 0) for move in likeliest]
    lines = talk(f"go searchmoves {likeliest[2]}")
    share = np.exp(chances[likeliest[2]] - np.logaddexp.reduce(list(chances.values())))
    assert float(lines[1].removeprefix("info string probability ")) == pytest.approx(share, abs=6e-4)


@pytest.mark.parametrize(
    ("fen", "move", "score"),
    [
        pytest.param("k7/8/8/8/8/8/7P/r6K w", "h1g2", "cp -400", id="a forced move in a lost position"),
        pytest.param("R6k/7p/8/8/8/8/8/K7 b", "h8g7", "cp -400", id="the same for Black"),
        pytest.param("3qk3/p7/8/8/8/8/P7/3QK3 w", "d1d8", "cp 0", id="a trade"),
        pytest.param("3q3k/p7/8/8/8/8/P7/3QK3 w", "d1d8", "cp 900", id="a free queen"),
        pytest.param("3r3k/p7/8/8/8/8/P7/3R3K w", "h1h2", "cp -500", id="a rook left hanging"),
        pytest.param("3r3k/p7/8/8/8/2P5/P7/3R3K w", "d1d4", "cp 100", id="a guarded rook"),
        pytest.param("7k/8/8/8/1p6/8/P7/7K w", "a2a4", "cp -100", id="en passant"),
        pytest.param("7k/P7/8/8/8/8/8/7K w", "a7a8q", "cp 900", id="a promotion"),
        pytest.param("7k/8/6K1/8/8/8/8/5Q2 w", "f1f7", "cp 0", id="stalemate"),
        pytest.param("7k/8/8/8/8/8/p7/1BN4K w", "c1a2", "cp 600", id="enough to mate"),
        pytest.param("7k/8/8/8/8/8/p7/2N4K w", "c1a2", "cp 0", id="too little to mate"),
        pytest.param("7k/8/6K1/8/8/8/8/5Q2 w", "f1f8", "mate 1", id="mate"),
        pytest.param("rnbqkbnr/pppp1ppp/8/4p3/8/5P2/PPPPP1PP/RNBQKBNR w", "g2g4", "mate -1", id="fool's mate"),
    ],
)
def test_without_a_value_head_the_score_is_the_material_after_any_exchange(talk, fen, move, score):
    assert f" score {score} nodes 1 pv {move}" in talk(f"position fen {fen} - - 0 1", f"go searchmoves {move}")[0]


def test_the_first_line_has_the_move_that_was_drawn(talk):
    options = "MultiPV value 2", "Temperature value 5", "Seed value 1"
    lines = talk(*(f"setoption name {option}" for option in options), *["go"] * 20)
    first, second = ([move for move, _ in listed(lines)[start::2]] for start in (0, 1))
    assert first == best_moves(lines)
    assert len(set(first)) > 2 >= len(set(second))


def test_python_chess_configures_and_analyses(trained, talk):
    board, limit = chess.Board(), chess.engine.Limit(nodes=1)
    expected = listed(talk("setoption name Rating value 1200", "setoption name MultiPV value 3", "go"))

    def found(infos):
        return [(info["pv"][0].uci(), info["score"].relative.score()) for info in infos]

    with chess.engine.SimpleEngine.popen_uci(engine_command(trained().path), timeout=120) as engine:
        engine.configure({"UCI_LimitStrength": True, "UCI_Elo": 1200, "Threads": 4, "UCI_ShowWDL": True})
        assert found(engine.analyse(board, limit, multipv=3)) == expected
        assert found([engine.analyse(board, limit)]) == expected[:1]
        with engine.analysis(board, multipv=2) as analysis:
            assert found([analysis.get(), analysis.get()]) == expected[:2]
        assert analysis.wait().move.uci() == expected[0][0]
        for fen, score in ("7k/6Q1/6K1/8/8/8/8/8 b - -", "#-0"), ("7k/5Q2/6K1/8/8/8/8/8 b - -", "0"):
            assert str(engine.analyse(chess.Board(fen), limit)["score"].relative) == score


def test_eval_refuses_a_rating_past_the_limit(cm6, trained):
    assert "from 0 to 4,000" in cm6("eval", trained().path, "--rating", 4001, status=2)


def test_weights_from_a_later_cm6_are_refused_and_leave_no_gui_waiting(cm6, trained, tmp_path):
    cm6("export", trained().path, "--out", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"layers"', '"experts": 8, "layers"'))
    with pytest.raises(UserError, match=r"doesn't understand the run's model\.experts"):
        serve(tmp_path / "model.safetensors", ["isready"], print)


def test_missing_weights_are_told_to_the_gui_too(tmp_path):
    lines = []
    with pytest.raises(UserError, match="holds no weights"):
        serve(tmp_path, ["uci", "isready"], lines.append)
    assert lines[-2] == "uciok"
    assert "holds no weights" in lines[-1]
