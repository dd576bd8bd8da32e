"""The report of `prepare chess` as text."""

from datetime import timedelta
from typing import Any

from cm6.chess.readers.tally import unread_lines
from cm6.tables import Cell, table


def render_preparation(report: dict[str, Any]) -> str:
    games: list[tuple[Cell, ...]] = [
        ("read", report["games_read"], ""),
        ("used", report["games_used"], f"{report['plies']:,} plies"),
        ("  held out", report["validation_games"], f"for {report['validation_states']:,} validation states"),
    ]
    if "test_games" in report:
        games.append(("  kept for testing", report["test_games"], ""))
    if report["games_cut_at_null_move"]:
        games.append(("  cut at a null move", report["games_cut_at_null_move"], ""))
    if report["plies_filtered_out"]:
        games.append(("  plies filtered out", report["plies_filtered_out"], ""))
    for reason, count in sorted(report["skipped"].items()):
        games.append((f"skipped: {reason}", count, f"first: {report['first_skipped'][reason]}"))
    states: list[tuple[Cell, ...]] = [
        (f"source {number}", source["kept"], f"of {source['plies']:,} plies; {source['cut']:,} cut")
        for number, source in enumerate(report["sources"])
        if source["kept"]
    ]
    for pool, count in report["theory"].items():
        states.append(
            (f"theory: {pool}", count, f"of {report['book_positions']:,} positions" if pool == "book" else "")
        )
    states.append(("all", report["states"], f"in {report['schedule_entries']:,} schedule entries"))
    notes = unread_lines(report)
    if report["too_few_to_hold_out"]:
        notes.append("No game is held out, since a source would have had none left to train on.")
    if report["dealt_by_move"]:
        notes.append("The games are too few to deal to two sources, so their moves were dealt.")
    if estimate := report.get("estimate"):
        notes.append(_estimate_text(estimate))
    parts = table(games, ("Games", "", "")), "\n".join(notes), table(states, ("Training states", "", ""))
    return "\n\n".join(filter(None, parts))


def _estimate_text(estimate: dict[str, float]) -> str:
    cost = (
        f"{estimate['disk_bytes'] / 1e6:,.0f} MB on disk and {timedelta(seconds=round(estimate['seconds']))} to prepare"
    )
    if estimate["sampled_share"] == 1:
        return f"It takes {cost}."
    return (
        f"All figures are estimates, from the first {100 * estimate['sampled_share']:.2g}% of each file "
        f"and without books, tablebases and filters on dates: about {cost}."
    )
