"""A report as text, and the same as one page with plots, which needs no other file and runs no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from cm6.errors import UserError
from cm6.files import atomic_write
from cm6.tables import Cell, Table

_STYLE = Path(__file__).with_name("page.css")

Points = Sequence[tuple[float, float]]
Span = tuple[float, float]

_LEFT, _TOP, _BOTTOM, _MARGIN = 48, 28, 256, 24


class Markup(str):
    """A heading or a picture, which only the page has."""


Part = Markup | Table | str


def heading(text: str, about: str = "") -> Markup:
    return Markup(f"<h2>{escape(text)}</h2>" + f"<p>{escape(about)}</p>" * bool(about))


@dataclass(frozen=True)
class Page:
    title: str
    parts: Sequence[Part]

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (str(part) for part in self.parts if not isinstance(part, Markup))))

    def html(self) -> str:
        title, body = escape(self.title), "\n".join(map(_html, self.parts))
        return (
            f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
            f"<style>{_STYLE.read_text()}</style></head>\n"
            f"<body><h1>{title}</h1>{body}</body></html>\n"
        )

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(self.html().encode(errors="replace"))


def page_path(path: Path, flag: str) -> Path:
    """Refuse a name that may be that of other data."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{flag} would write {path}. Give a name that ends in .html.")
    return path


def _html(part: Part) -> str:
    if isinstance(part, str):
        return part if isinstance(part, Markup) else f"<p>{escape(part)}</p>" * bool(part)
    numeric = [any(isinstance(cell, int) for cell in column) for column in zip(*part.rows, strict=True)]

    def cells(tag: str, row: Sequence[Cell]) -> str:
        styles = (' class="number"' if right else "" for right in numeric)
        texts = (f"{cell:,}" if isinstance(cell, int) else escape(cell) for cell in row)
        return "".join(f"<{tag}{style}>{text}</{tag}>" for text, style in zip(texts, styles, strict=True))

    rows = [cells("td", row) + "".join(part.extras[index : index + 1]) for index, row in enumerate(part.rows)]
    lines = "".join(f"<tr>{row}</tr>" for row in ([cells("th", part.header)] if part.header and rows else []) + rows)
    return f"<section><table>{lines}</table></section>" if rows else ""


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # in the picture
    end: float

    def at(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, least: float = 0) -> list[float]:
        rough = max((self.high - self.low) / 6, least)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough)
        return [gap * count for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def line_plot(
    title: str, lines: Sequence[tuple[str, Points]], steps: int, shaded: Sequence[Span] = (), first: int = 0
) -> Markup:
    """Named lines over the steps of a run, with their key. Sparse ones have their points marked."""
    if not (values := [value for _, points in lines for _, value in points]):
        return Markup()
    room = 0.05 * (max(values) - min(values)) or 0.01
    x = _Axis(first, max(steps, first + 1), _LEFT, 520 - _MARGIN)
    y = _Axis(max(min(values) - room, min(0, *values)), max(values) + room, _BOTTOM, _TOP)
    marks = [_band(x, span, _TOP, _BOTTOM, "shaded") for span in shaded]
    for tick in y.ticks():
        label = f"{100 * tick:g}%" if title == "Accuracy" else f"{tick:g}"
        marks.append(f'<path class="grid" d="M{x.start} {y.at(tick)}H{x.end}"/>')
        marks.append(_text(_LEFT - 6, y.at(tick) + 4, label, "end"))
    colours = [f"color:hsl({137 * number + 210} 70% 40%)" for number in range(len(lines))]
    for colour, (_, points) in zip(colours, lines, strict=True):
        places = [(x.at(step), y.at(value)) for step, value in points]
        dots = "".join(f'<circle cx="{px}" cy="{py}" r="2.5"/>' for px, py in places) if len(places) < 60 else ""
        line = f'<polyline points="{" ".join(f"{px},{py}" for px, py in places)}"/>'
        marks.append(f'<g style="{colour};fill:currentColor">{line}{dots}</g>')
    drawn = ((colour, name) for colour, (name, points) in zip(colours, lines, strict=True) if points)
    key = (f'<span style="{colour}">&#9679; {escape(name)}</span>' for colour, name in drawn)
    return _half(title, 296, [*marks, *_x_labels(x, _BOTTOM, "step")], " ".join(key))


def interval_plot(title: str, rows: Sequence[tuple[str, float, Sequence[float] | None]], marked: int = 1) -> Markup:
    """A name, a mean and its interval on each line, against a line at 0. The first so many stand out."""
    values = [0, *(value for _, mean, ends in rows for value in (mean, *(ends or ())))]
    room, bottom = 0.05 * (max(values) - min(values)) or 0.01, _TOP + 28 * len(rows)
    x = _Axis(min(values) - room, max(values) + room, 120, 520 - _MARGIN)
    marks = []
    for tick in x.ticks():
        marks.append(f'<path class="{"grid" if tick else "zero"}" d="M{x.at(tick)} {_TOP}V{bottom}"/>')
        marks.append(_text(x.at(tick), bottom + 16, f"{tick:+g}" if tick else "0"))
    for number, (name, mean, ends) in enumerate(rows):
        y = _TOP + 14 + 28 * number
        bar = f'<polyline points="{" ".join(f"{x.at(end)},{y}" for end in ends or ())}"/>'
        dot, label = f'<circle cx="{x.at(mean)}" cy="{y}" r="4"/>', _text(112, y + 4, name[-18:], "end")
        marks.append(f'<g class="line{int(number < marked)}">{bar}{dot}{label}</g>')
    return _half(title, bottom + 24, marks)


def timeline(entries: int, windows: Mapping[str, Span], cursor: int | None) -> Markup:
    """The whole schedule as a bar, with its named windows and, for a run, how far it has come."""
    x = _Axis(0, entries, _MARGIN, 1040 - _MARGIN)
    marks = [_band(x, (0, entries), 24, 56, "whole")]
    for name, span in windows.items():
        marks += [_band(x, span, 24, 56, "window"), _text(x.at(sum(span) / 2), 16, name)]
    if cursor is not None:
        marks.append(_band(x, (0, cursor), 59, 65, "committed"))
    return Markup(_svg("The schedule", 1040, 106, [*marks, *_x_labels(x, 66, "entry")]))


def _band(x: _Axis, span: Span, top: int, bottom: int, style: str) -> str:
    left, right = map(x.at, span)
    return f'<rect class="{style}" x="{left}" y="{top}" width="{right - left:.1f}" height="{bottom - top}"/>'


def _x_labels(x: _Axis, top: int, name: str) -> list[str]:
    labels = [_text(x.at(tick), top + 16, f"{tick:,.0f}") for tick in x.ticks(least=1)]
    return [*labels, _text((x.start + x.end) / 2, top + 34, name)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _half(title: str, height: int, marks: list[str], key: str = "") -> Markup:
    """Two fit side by side."""
    titled = [*marks, f'<g class="title">{_text(_LEFT, 16, title, "start")}</g>']
    return Markup(f'<div class="half">{_svg(title, 520, height, titled)}<p>{key}</p></div>')


def _svg(title: str, width: int, height: int, marks: list[str]) -> str:
    attributes = f'class="plot" role="img" aria-label="{escape(title)}" viewBox="0 0 {width} {height}"'
    return f"<svg {attributes}>{''.join(marks)}</svg>"
