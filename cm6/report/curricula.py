"""The reports of `prepare` and `audit` as text."""

from typing import Any

from cm6.tables import table


def render_counts(report: dict[str, int]) -> str:
    return table((name.replace("_", " "), count) for name, count in report.items())


def render_audit(report: dict[str, Any]) -> str:
    rows = [
        (check["name"], "WARNING" if check["warning"] else "ok" if check["passed"] else "FAILED", check["detail"])
        for check in report["checks"]
    ]
    verdict = "ready for training" if report["status"] == "PASS" else "not ready. Restore it, or prepare it again"
    return f"{table(rows)}\n{report['status']}: the curriculum is {verdict}."
