"""The reports of `prepare` and `audit` as text."""

from typing import Any

from cm6.tables import Cell, table

STAGE_HEADER = "stage", "part", "entries", "passes", "share"


def render_counts(report: dict[str, int]) -> str:
    return table((name.replace("_", " "), count) for name, count in report.items())


def render_audit(report: dict[str, Any]) -> str:
    rows = [
        (check["name"], "WARNING" if check["warning"] else "ok" if check["passed"] else "FAILED", check["detail"])
        for check in report["checks"]
    ]
    verdict = "ready for training" if report["status"] == "PASS" else "not ready. Restore it, or prepare it again"
    return f"{table(rows)}\n{report['status']}: the curriculum is {verdict}."


def stage_rows(preparation: dict[str, Any]) -> list[tuple[Cell, ...]]:
    """Of a mix. Any other curriculum has none."""
    return [
        (number, name, part["entries"], f"{part['passes']:.3f}", f"{part['share']:.1%}")
        for number, stage in enumerate(preparation.get("stages", ()), 1)
        for name, part in stage.items()
        if part["entries"]
    ]
