import chess
import pytest

from cm6.chess.readers.lines import target_of
from cm6.data.opening import open_curriculum
from tests.chess.readers.play import read_games
from tests.harness import STEPS, Run, flip_bit, spied


@pytest.mark.parametrize("split", ["contiguous", "strided"])
def test_a_step_lists_what_two_real_ranks_fed_to_the_model(cm6, run, data, tmp_path, split):
    """The spy sees only rows. Contexts are unique, so they give the ids without any help from the trainer."""
    run.torchrun(f"train.split={split}", fault=["spy", str(tmp_path)])
    state_of = {tuple(x[:120]): state for state, x in enumerate(open_curriculum(data).x.tolist())}
    calls = [iter(spied(tmp_path, rank)) for rank in range(2)]
    for step in range(1, STEPS + 1):
        fed = [
            (step, lane, state_of[tuple(x[:120])], tuple(y), loss)
            for lane in range(2)
            for x, y, loss in zip(*next(calls[lane]), strict=True)
            if any(x)
        ]
        traced = cm6("trace", run.path, "--step", step, "--json")["showings"]
        assert len(fed) == (16 if step < STEPS else 8)
        assert fed == [
            (at["step"], at["lane"], at["state"], target_of(chess.Move.from_uci(at["target"])), at["loss"])
            for at in traced
        ]


def test_a_steps_positions_and_targets_are_those_of_their_origins(cm6, reference, games):
    played = read_games(games / "games.pgn")
    for at in cm6("trace", reference.path, "--step", 1, "--json")["showings"]:
        node = list(played[at["origin"]["game"] - 1].mainline())[at["origin"]["ply"]]
        assert (at["origin"]["file"], at["fen"], at["target"]) == ("games.pgn", node.parent.board().fen(), node.uci())
    assert f"{at['fen']}" in cm6("trace", reference.path, "--step", 1).splitlines()[16]


def test_a_state_shows_what_is_committed_what_is_not_and_what_will_never_come(cm6, run, data):
    state = open_curriculum(data).schedule["record"][50]
    run.train("train.max_steps=15", "run.stop_after_step=12")

    def traced():
        showings = cm6("trace", run.path, "--state", state, "--json")["showings"]
        return [(at["showing"], at["step"], at["lane"], at["loss"] is not None, at["committed"]) for at in showings]

    assert traced() == [(0, 4, 0, True, True), (1, 11, 1, True, True), (2, None, None, False, False)]
    flip_bit(run.checkpoint(12), run.checkpoint(12).read_bytes().index(b"order_hash"))
    assert traced()[1] == (1, 11, 1, True, False)


def test_a_fen_finds_every_state_of_its_position_whatever_its_counters(cm6, trained):
    run = trained()
    curriculum = open_curriculum(run.data)
    board = chess.Board()
    board.push_san("e4")
    for fen, ply in ((chess.STARTING_FEN.replace("0 1", "7 30"), 0), (board.fen(en_passant="fen"), 1)):
        showings = cm6("trace", run.path, "--fen", fen, "--json")["showings"]
        expected = [
            entry
            for entry, state in enumerate(curriculum.schedule["record"])
            if curriculum.origin["ply"][state] == ply
            and (ply == 0 or curriculum.x[state, 117:119].tolist() == [12, 28])
        ]
        assert [at["entry"] for at in showings] == expected
        assert len(expected) > 1
    assert "doesn't have this position" in cm6("trace", run.path, "--fen", "7k/8/8/8/8/8/8/RRR4K w - -")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (["--step", 0], "from 1 to 23"),
        (["--step", 24], "from 1 to 23"),
        (["--state", 300], "from 0 to 299"),
        (["--fen", "8/8/8 w - -"], "can't be read"),
        (["--fen", chess.STARTING_BOARD_FEN], "in quotes"),
    ],
)
def test_a_bad_query_is_refused(cm6, reference, query, message):
    assert message in cm6("trace", reference.path, *query, status=2)


def test_a_moved_curriculum_can_be_named_and_another_is_refused(cm6, own_data, trained, tmp_path):
    run = Run(tmp_path / "run", own_data).train("run.stop_after_step=1")
    moved = own_data.rename(tmp_path / "moved")
    assert "Say where it is with --data" in cm6("trace", run.path, "--step", 1, status=2)
    assert "Say where it is with --data" in cm6("inspect", run.path)
    assert "is not the curriculum" in cm6("trace", run.path, "--step", 1, "--data", trained().data, status=2)
    assert "16 committed" in cm6("trace", run.path, "--step", 1, "--data", moved)


def test_overlap_with_games_equals_a_count_by_fen(cm6, run, games, tmp_path):
    run.train("run.stop_after_step=12")
    fed = [at for step in range(1, 13) for at in cm6("trace", run.path, "--step", step, "--json")["showings"]]
    seen = {(chess.Board(at["fen"]).epd(), at["target"]) for at in fed}
    moves = [
        (node.parent.board().epd(), node.uci()) for game in read_games(games / "games.pgn") for node in game.mainline()
    ]

    report = cm6("trace", run.path, "--games", games / "games.pgn", "--json")
    assert report["plies"] == len(moves)
    assert report["position_trained"] == sum(epd in dict(seen) for epd, _ in moves)
    assert report["move_trained"] == sum(move in seen for move in moves)
    assert sum(at["kind"] == "ordinary" for at in fed) <= report["context_trained"] < report["move_trained"]
    curriculum = open_curriculum(run.data)
    kept = sorted(zip(curriculum.origin.tolist(), curriculum.kind.tolist(), strict=True))
    last = {game: (ply, kind) for (file, game, ply), kind in kept if file == 0}
    had = [last[game] for game in {at["origin"]["game"] for at in fed if at["kind"] != "book"}]
    assert report["games_trained"] == sum(ply >= 10 for ply, _ in had)

    (tmp_path / "others.pgn").write_text((games / "games.pgn").read_text().replace('"600"', '"900"'))
    others = cm6("trace", run.path, "--games", tmp_path / "others.pgn", "--json")
    assert (others["move_trained"], others["context_trained"]) == (report["move_trained"], 0)
    assert others["games_trained"] == sum(ply >= 40 or (ply >= 10 and kind == 2) for ply, kind in had)
    assert f"{report['games_trained']} of the 30 usable games" in cm6("trace", run.path, "--games", games / "games.pgn")
