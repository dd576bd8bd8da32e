"""The report of `cm6 eval` as text."""

from typing import Any

from cm6.report.earlier import earlier_text
from cm6.tables import Cell, printable, table


def render_evaluation(report: dict[str, Any]) -> str:
    parts = [f"The weights after step {report['step']:,}. Intervals are 95%."]
    if other := report.get("other"):
        parts.append(f"Under each line is the paired difference of {printable(other['path'])} from it.")
    parts += [
        f"Before its run, the model had {earlier_text(ancestor)}. What this run holds out, that may have seen."
        for ancestor in report.get("earlier_training", ())
    ]
    if games := report.get("games"):
        moves = "every move" if games["all_moves"] else "without the first 10 plies and moves under 30 seconds"
        skipped = "".join(f"; {count:,} skipped ({reason})" for reason, count in sorted(games["skipped"].items()))
        parts.append(f"{games['games_scored']:,} of {games['games_read']:,} games, {moves}{skipped}.")
        by_rating = {f"rating {band}": score for band, score in games["by_rating"].items()}
        parts.append(_moves_table("Games", {"all": games} | games["by_phase"] | by_rating))
    parts += [_moves_table(name.capitalize(), report[name]) for name in ("validation", "theory") if report.get(name)]
    scored = {"games": games or {}} | report.get("validation", {})
    if values := {name: score["value"] for name, score in scored.items() if "value" in score}:
        parts.append(_value_table(values))
    if puzzles := report.get("puzzles"):
        scores = {"all": puzzles} | {f"rating {band}": score for band, score in puzzles["by_rating"].items()}
        parts.append(table(_rows(scores, "puzzles", ("solved",)), ("Puzzles", "puzzles", "solved")))
    return "\n\n".join(parts)


def _moves_table(title: str, scores: dict[str, dict[str, Any]]) -> str:
    rows = _rows(scores, "positions", ("top1", "top3", "legal", "loss"))
    return table(rows, (title, "positions", "top-1", "top-3", "unmasked is legal", "loss"))


def _value_table(values: dict[str, dict[str, Any]]) -> str:
    rows: list[tuple[Cell, ...]] = []
    for name, value in values.items():
        for label, own in ((name, value), ("  material and ratings", value["baseline"])):
            rows.append((label, value["positions"], _figure(own, "log_loss"), f"{own['calibration_error']:.1%}"))
        for label, key in (("  the model's less that", "less_baseline"), ("  difference", "difference")):
            rows += [(label, "", _figure(value[key], "log_loss", "+"), "")] if key in value else []
    return table(rows, ("Win, draw or loss", "positions", "log loss", "calibration error"))


def _rows(scores: dict[str, dict[str, Any]], count: str, keys: tuple[str, ...]) -> list[tuple[Cell, ...]]:
    rows: list[tuple[Cell, ...]] = []
    for name, score in scores.items():
        rows.append((name, score[count], *(_figure(score, key) for key in keys)))
        if "difference" in score:
            rows.append(("  difference", "", *(_figure(score["difference"], key, "+") for key in keys)))
    return rows


def _figure(score: dict[str, Any], key: str, sign: str = "") -> str:
    scale, digits, unit = (1, 3, "") if key.endswith("loss") else (100, 1, "%")
    ends = (" to " if sign else "-").join(f"{scale * end:{sign}.{digits}f}" for end in score[f"{key}_interval"] or ())
    return f"{scale * score[key]:{sign}5.{digits}f}{unit}" + (f" ({ends})" if ends else "")
