"""Draws the coverage of the data, and the hardest samples. Both are sized to be read in one of TensorBoard's cards."""

import textwrap
from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cm6.dashboard.coverage import Coverage
from cm6.feed.shown import Parts

_WIDTH, _MARGIN, _LINE, _LABELS = 880, 12, 32, 290  # pixels, about twice those of a card
_NEVER, _LIGHTEST, _DARKEST = (226, 226, 226), (190, 220, 245), (8, 60, 130)
_COLUMNS, _SIDE = 4, 192  # of a grid of images
_CHARACTERS, _TEXT_LINES = 68, 3  # of a sample's text


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(24)


def _page(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (_WIDTH, height + 2 * _MARGIN), "white")
    draw = ImageDraw.Draw(image)
    draw.font = _font()
    return image, draw


def _cut(text: str, characters: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= characters else line[: characters - 3] + "..."


def coverage_picture(coverage: Coverage) -> Image.Image:
    """A bar for each group, divided by how often its samples have been seen."""
    bars = list(coverage.whole.shares().items())
    for axis, tally in coverage.by_grouping.items():
        bars += [(f"{axis}: {name}", shares) for name, shares in tally.shares().items()]
    blues = np.linspace(_DARKEST, _LIGHTEST, len(coverage.bands.names) - 1, dtype=int)[::-1]
    colours = [_NEVER, *map(tuple, blues.tolist())]
    image, draw = _page(_LINE * (len(bars) + 2) + _MARGIN)
    draw.text((_MARGIN, _MARGIN), "How often the samples have been trained on:", "black")
    left = float(_MARGIN)
    for name, colour in zip(coverage.bands.names, colours, strict=True):
        label = name.replace(" to ", "-").replace(" times", "x")
        draw.rectangle((left, _MARGIN + _LINE + 4, left + 20, _MARGIN + _LINE + 24), colour)
        draw.text((left + 26, _MARGIN + _LINE), label, "black")
        left += 50 + draw.textlength(label)
    for row, (name, shares) in enumerate(bars, 2):
        top, edges = 2 * _MARGIN + row * _LINE, _LABELS + (_WIDTH - _LABELS - _MARGIN) * np.cumsum([0, *shares])
        draw.text((_MARGIN, top), _cut(name, 23), "black")
        for start, stop, share, colour in zip(edges, edges[1:], shares, colours, strict=False):
            if share:
                draw.rectangle((start, top, stop, top + _LINE - 5), colour)
            if stop - start > 64:
                draw.text((start + 4, top), f"{share:.0%}", "white" if sum(colour) < 400 else "black")
    return image


def samples_picture(samples: Sequence[tuple[str, Parts]]) -> Image.Image:
    """Each with its caption: a grid if they have images, and otherwise a list of their texts."""
    if not all(parts.images for _, parts in samples):
        return _listed(samples)
    width, height = (_WIDTH - _MARGIN) // _COLUMNS, _SIDE + 2 * _LINE + _MARGIN
    image, draw = _page(height * -(-len(samples) // _COLUMNS))
    for place, (caption, parts) in enumerate(samples):
        left, top = _MARGIN + place % _COLUMNS * width, _MARGIN + place // _COLUMNS * height
        own = parts.images[0][1].convert("RGB")
        size = [max(1, round(side * _SIDE / max(own.size))) for side in own.size]
        image.paste(own.resize(size, Image.Resampling.BOX), (left, top))
        for line, text in enumerate((caption, parts.text)):
            draw.text((left, top + _SIDE + line * _LINE), _cut(text, 17), "black")
    return image


def _listed(samples: Sequence[tuple[str, Parts]]) -> Image.Image:
    lines = []
    for caption, parts in samples:
        wrapped = textwrap.wrap(_cut(parts.text, 1000), _CHARACTERS, max_lines=_TEXT_LINES, placeholder=" ...")
        lines += [(caption, _DARKEST), *((line, (0, 0, 0)) for line in wrapped)]
    image, draw = _page(_LINE * len(lines))
    for number, (line, colour) in enumerate(lines):
        draw.text((_MARGIN, _MARGIN + number * _LINE), line, colour)
    return image
