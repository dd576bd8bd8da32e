"""Reports as aligned text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Cell = str | int

SHARES = "accuracy", "top1", "top3", "legal", "solved"  # the measures that are shown in percent


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    extras: Sequence[str] = ()  # on a page, markup for one more cell in each of the first rows

    def __str__(self) -> str:
        return table(self.rows, self.header) if self.rows else ""


def table(rows: Iterable[Sequence[Cell]], header: Sequence[str] = ()) -> str:
    """A column with any number in it is set to the right.

    >>> print(table([("games", 1200), ("plies", 96000)]))
    games   1,200
    plies  96,000
    """
    cells = [header, *rows] if header else list(rows)
    columns = []
    for column in zip(*cells, strict=True):
        texts = [f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in column]
        align = str.rjust if any(isinstance(cell, int) for cell in column) else str.ljust
        width = max(map(len, texts))
        columns.append([align(text, width) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str, keep: str = "") -> str:
    """Text from a user's file must not be able to steer the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() or character in keep else "?" for character in text)


def rate_text(rate: float) -> str:
    """Whole, unless it is small.

    >>> rate_text(12345.6), rate_text(0.123)
    ('12,346', '0.12')
    """
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def not_measured_text(gaps: list[str]) -> str:
    """For people. The stored values call a resume a seam."""
    return " and ".join(gaps).replace("the seam", "the resume")


def share_text(share: float) -> str:
    """Of a part that is not the whole.

    >>> share_text(0.9999), share_text(0.00123)
    ('99%', '0.12%')
    """
    return f"{min(100 * share, 99):.2g}%"


def measure_text(name: str, value: float) -> str:
    """The mean of the loss or of a task's metric."""
    return f"{value:.1%}" if name in SHARES else f"{value:.4f}"
