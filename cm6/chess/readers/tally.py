"""What became of the input: the games that were skipped, what went unread in the others, and the files passed over."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cm6.chess.readers.pgn import GameText
from cm6.reading import name_files
from cm6.tables import printable


@dataclass
class Tally:
    games: Counter[str] = field(default_factory=Counter)  # read, and whatever callers add
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    unread: Counter[str] = field(default_factory=Counter)
    first_unread: dict[str, str] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)

    @property
    def used(self) -> int:
        return self.games["read"] - self.games["in_other_shards"] - self.skipped.total()

    def skip(self, reason: str, example: str, count: int = 1) -> None:
        self.skipped[reason] += count
        self.first_skipped.setdefault(reason, example)

    def note(self, reason: str, example: str) -> None:
        self.unread[reason] += 1
        self.first_unread.setdefault(reason, example)

    def note_heading(self, heading: GameText) -> None:
        first_line = heading.movetext[:40].partition("\n")[0]
        self.note("text_between_games", f"{heading.place}: {first_line!r}")

    def add(self, other: "Tally") -> None:
        self.games += other.games
        self.skipped += other.skipped
        self.first_skipped = other.first_skipped | self.first_skipped
        self.unread += other.unread
        self.first_unread = other.first_unread | self.first_unread
        self.passed_over += other.passed_over

    def losses(self) -> dict[str, Any]:
        """The part of a report that says what was in the input and was not used."""
        return {
            "skipped": dict(self.skipped),
            "first_skipped": dict(self.first_skipped),
            "unread": dict(sorted(self.unread.items())),
            "first_unread": dict(sorted(self.first_unread.items())),
            "files_passed_over": sorted(self.passed_over),
        }

    def explain_skips(self) -> str:
        skips = [f"{why}: {count:,}, first {self.first_skipped[why]}" for why, count in self.skipped.items()]
        return "".join(f"\n  {line}" for line in [*map(printable, skips), *unread_lines(self.losses())])

    def explain_none_used(self) -> str:
        advice = "Give standard chess that passes any filters."
        return f"None of the {self.games['read']:,} games is usable. {advice}{self.explain_skips()}"


def unread_lines(report: dict[str, Any]) -> list[str]:
    """For a report that holds `Tally.losses`: all of them but the skipped games."""
    firsts = report["first_unread"]
    lines = [f"Unread ({why}): {count:,}, first {firsts[why]}" for why, count in report["unread"].items()]
    if files := report["files_passed_over"]:
        lines.append(
            f"Passed over in folders and archives: {name_files(files)}. "
            f"To use one of these files, unpack it or name it directly."
        )
    return list(map(printable, lines))
