"""Plots as inline SVG. Their colours and type come from the page's style sheet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

Points = Sequence[tuple[float, float]]
Span = tuple[float, float]

_LEFT, _TOP, _BOTTOM, _MARGIN = 48, 28, 256, 24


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
    title: str,
    lines: Mapping[str, Points],
    steps: int,
    shaded: Sequence[Span],
    percent: bool,
    colours: Sequence[str] = (),
) -> str:
    """Lines over the steps of a run. Sparse ones have their points marked. With `colours`, the page has the key."""
    values = [value for points in lines.values() for _, value in points]
    room = 0.05 * (max(values) - min(values)) or 0.01
    x = _Axis(0, max(steps, 1), _LEFT, 520 - _MARGIN)
    y = _Axis(max(0, min(values) - room), max(values) + room, _BOTTOM, _TOP)
    marks = [_band(x, span, _TOP, _BOTTOM, "theory") for span in shaded]
    for tick in y.ticks():
        label = f"{100 * tick:g}%" if percent else f"{tick:g}"
        marks.append(f'<path class="grid" d="M{x.start} {y.at(tick)}H{x.end}"/>')
        marks.append(_text(_LEFT - 6, y.at(tick) + 4, label, "end"))
    for number, (name, points) in enumerate(lines.items()):
        places = [(x.at(step), y.at(value)) for step, value in points]
        dots = "".join(f'<circle cx="{px}" cy="{py}" r="2.5"/>' for px, py in places) if len(places) < 60 else ""
        line = f'<polyline points="{" ".join(f"{px},{py}" for px, py in places)}"/>'
        style = f'style="color:{colours[number]};fill:currentColor"' if colours else f'class="line{number}"'
        marks.append(f"<g {style}>{line}{dots}{'' if colours else _text(x.end - 90 * number, 16, name, 'end')}</g>")
    marks.append(f'<g class="title">{_text(_LEFT, 16, title, "start")}</g>')
    return _svg(title, 520, 296, [*marks, *_x_labels(x, _BOTTOM, "step")])


def distinct_colours(count: int) -> list[str]:
    return [f"hsl({137 * number + 210} 70% 40%)" for number in range(count)]


def plot_key(names: Sequence[str], colours: Sequence[str]) -> str:
    pairs = zip(names, colours, strict=True)
    return (
        "<p>"
        + " ".join(f'<span style="color:{colour}">&#9679; {escape(name)}</span>' for name, colour in pairs)
        + "</p>"
    )


def interval_plot(title: str, rows: Sequence[tuple[str, float, Sequence[float] | None]]) -> str:
    """A name, a mean and its interval on each line, against a line at 0. The first stands out."""
    values = [0, *(value for _, mean, ends in rows for value in (mean, *(ends or ())))]
    room, bottom = 0.05 * (max(values) - min(values)) or 0.01, _TOP + 28 * len(rows)
    x = _Axis(min(values) - room, max(values) + room, 120, 520 - _MARGIN)
    marks = [f'<g class="title">{_text(0, 16, title, "start")}</g>']
    for tick in x.ticks():
        marks.append(f'<path class="{"grid" if tick else "zero"}" d="M{x.at(tick)} {_TOP}V{bottom}"/>')
        marks.append(_text(x.at(tick), bottom + 16, f"{tick:+g}" if tick else "0"))
    for number, (name, mean, ends) in enumerate(rows):
        y = _TOP + 14 + 28 * number
        bar = f'<polyline points="{" ".join(f"{x.at(end)},{y}" for end in ends or ())}"/>'
        dot, label = f'<circle cx="{x.at(mean)}" cy="{y}" r="4"/>', _text(112, y + 4, name[-18:], "end")
        marks.append(f'<g class="line{int(number == 0)}">{bar}{dot}{label}</g>')
    return _svg(title, 520, bottom + 24, marks)


def timeline(entries: int, windows: Sequence[Span], cursor: int | None) -> str:
    """The whole schedule as a bar, with its theory windows and, for a run, how far it has come."""
    x = _Axis(0, entries, _MARGIN, 1040 - _MARGIN)
    marks = [_band(x, (0, entries), 24, 56, "ordinary")]
    for showing, span in enumerate(windows):
        marks += [_band(x, span, 24, 56, "window"), _text(x.at(sum(span) / 2), 16, f"theory, showing {showing}")]
    if cursor is not None:
        marks.append(_band(x, (0, cursor), 59, 65, "committed"))
    return _svg("The schedule", 1040, 106, [*marks, *_x_labels(x, 66, "entry")])


def _band(x: _Axis, span: Span, top: int, bottom: int, style: str) -> str:
    left, right = map(x.at, span)
    return f'<rect class="{style}" x="{left}" y="{top}" width="{right - left:.1f}" height="{bottom - top}"/>'


def _x_labels(x: _Axis, top: int, name: str) -> list[str]:
    labels = [_text(x.at(tick), top + 16, f"{tick:,.0f}") for tick in x.ticks(least=1)]
    return [*labels, _text((x.start + x.end) / 2, top + 34, name)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(title: str, width: int, height: int, marks: list[str]) -> str:
    attributes = f'class="plot" role="img" aria-label="{escape(title)}" viewBox="0 0 {width} {height}"'
    return f"<svg {attributes}>{''.join(marks)}</svg>"
