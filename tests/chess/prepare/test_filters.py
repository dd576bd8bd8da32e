import pytest

from cm6.chess.prepare.recipe import Filters
from cm6.data.gate import open_verified

MOVES = ["a3 a6 b3 b6", "c3 c6 d3 d6", "e3 e6 f3 f6", "g3 g6 h3 h6", "a4 a5 b4 b5"]
TAGS = [
    {"White": "Ann", "Black": "Bob", "WhiteElo": 1500, "BlackElo": 1600, "TimeControl": "60+0"},
    {"White": "Bob", "Black": "ann", "WhiteElo": 1600, "BlackElo": 2000, "TimeControl": "180+2"},
    {"White": "Bot", "Black": "Cy", "WhiteElo": 2400, "BlackElo": 2200, "TimeControl": "600", "WhiteTitle": "BOT"},
    {"White": "Cy", "Black": "Bob", "WhiteElo": "?", "BlackElo": 1600},
    {
        "White": "Di",
        "Black": "Annie",
        "WhiteElo": 900,
        "BlackElo": 900,
        "TimeControl": "1/86400",
        "BlackType": "program",
    },
]
ALL = range(4)


@pytest.fixture
def prepare(cm6, tmp_path):
    """Source 1 is larger, so that all that passes the filters of source 0 is kept."""
    games = (
        "".join(f'[{k} "{v}"]\n' for k, v in tags.items()) + f"\n{moves} *\n\n"
        for tags, moves in zip(TAGS, MOVES, strict=True)
    )
    # The first position of each game must be a context of its own, which its ratings see to.
    (tmp_path / "0.pgn").write_text("".join(games).replace("a3 a6", "a3 {[%clk 0:00:29.9]} a6 {[%clk 0:00:30]}"))
    (tmp_path / "1.pgn").write_text("1. " + "Nf3 Nf6 Ng1 Ng8 " * 10)

    def prepare(*flags, status=0):
        sources = "--source0", tmp_path / "0.pgn", "--source1", tmp_path / "1.pgn", "--validation-share", "0"
        return cm6("prepare", "chess", *sources, "--out", tmp_path / "out", "--json", *flags, status=status)

    return prepare


@pytest.mark.parametrize(
    ("flags", "kept", "skipped"),
    [
        ("", dict.fromkeys(range(1, 6), ALL), {}),
        ("--min-rating0 1600", {2: ALL, 3: ALL}, {"rating": 3}),
        ("--max-rating0 1600", {1: ALL, 5: ALL}, {"rating": 3}),
        ("--min-rating0 1500 --max-rating0 2000", {1: ALL, 2: ALL}, {"rating": 3}),
        ("--time-control0 Blitz correspondence", {2: ALL, 5: ALL}, {"time_control": 3}),
        ("--time-control0 60 --time-control0 600+0", {1: ALL, 3: ALL}, {"time_control": 3}),
        ("--no-bots", {1: ALL, 2: ALL, 4: ALL}, {"bot": 2}),
        ("--player0 ANN", {1: [0, 2], 2: [1, 3]}, {"player": 3}),
        ("--player0 ann bob", {1: ALL, 2: ALL, 4: [1, 3]}, {"player": 2}),
        ("--skip-plies 3", {game: [3] for game in range(1, 6)}, {}),
        ("--skip-plies 3 --skip-plies0 2", {game: [2, 3] for game in range(1, 6)}, {}),
        ("--skip-plies1 2", dict.fromkeys(range(1, 6), ALL), {}),
        ("--min-clock 30", dict.fromkeys(range(2, 6), ALL) | {1: [0, 1, 3]}, {}),
    ],
)
def test_a_filter_keeps_just_the_moves_that_it_should(prepare, tmp_path, flags, kept, skipped):
    report = prepare(*flags.split())
    curriculum = open_verified(tmp_path / "out")
    expected = {(0, game, ply) for game, plies in kept.items() for ply in plies}
    assert set(curriculum.origin[curriculum.source == 0].tolist()) == expected
    assert (report["skipped"], report["plies"]) == (skipped, 4 * len(kept) + 40)
    assert report["plies"] - report["plies_filtered_out"] == len(expected) + report["sources"][1]["plies"]
    assert any(curriculum.manifest.preparation["filters"]) == bool(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--player Anne", "player: 6, first 0.pgn, line 1: the players are 'Ann' and 'Bob'"),
        ("--min-rating 1000", "Source 1 has no usable training game"),
        ("--skip-plies 4", "The filters on moves left out 24 of 60 plies"),
        ("--min-rating 2000 --max-rating 1000", "--min-rating is above --max-rating"),
        ("--time-control fast", "--time-control takes ultrabullet, bullet"),
    ],
)
def test_filters_that_leave_nothing_are_explained(prepare, tmp_path, flags, message):
    assert message in prepare(*flags.split(), status=2)
    assert not (tmp_path / "out").exists()


def test_a_filter_for_a_source_that_is_not_given_is_refused(cm6, games):
    flags = "--source0", games, "--dry-run", "--skip-plies1", "8"
    assert "filters the files of --source1" in cm6("prepare", "chess", *flags, status=2)


@pytest.mark.parametrize(
    ("tags", "since", "before"),
    [
        ({"date": "2022.03.01"}, True, False),
        ({"date": "2022-2-28"}, False, True),
        ({"date": "2022.02.28", "utcdate": "2022.03.01"}, True, False),
        ({"date": "2021.??.??"}, False, True),
        ({"date": "2022.03.??"}, True, False),
        *(({"date": date}, False, False) for date in ("2022", "????.??.??", "01.03.2022")),
    ],
)
def test_a_game_is_never_both_before_a_day_and_since_it(tags, since, before):
    filters = Filters(since="2022.03.01"), Filters(before="2022-03-01")
    assert [own.refusal(tags, (1500, 1500), None) is None for own in filters] == [since, before]
