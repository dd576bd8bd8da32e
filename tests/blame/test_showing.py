"""How the page draws what a task or a dataset gives it."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

from cm6.blame.showing import as_html, shown_tokens
from cm6.feed.shown import parts_of

COLOURS = np.random.default_rng(0).integers(0, 200, (5, 6, 3), np.uint8)
GREYS = np.linspace(0, 1, 36).reshape(6, 6)


def shown_value(value):
    return as_html(parts_of(value))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (COLOURS, COLOURS),
        (torch.tensor(COLOURS).permute(2, 0, 1) / 255, COLOURS),
        (Image.fromarray(COLOURS), COLOURS),
        (Image.fromarray((63000 * GREYS).astype(np.uint16)), 255 * GREYS[..., None]),
        (Image.fromarray(GREYS.astype(np.float32)), 255 * GREYS[..., None]),
        (4 * GREYS[None] - 2, 255 * GREYS[..., None]),
        ({"pixels": 16 * GREYS.ravel()}, 255 * GREYS[..., None]),
    ],
)
def test_an_image_looks_as_it_should(value, expected):
    encoded = re.search(r'base64,([^"]+)', shown_value(value).html)[1]
    assert abs(np.array(Image.open(io.BytesIO(base64.b64decode(encoded))), float) - expected).max() <= 1


def test_text_stays_text_and_what_is_left_out_is_counted():
    page = shown_value({"<a>": ["<b>"] * 20, "features": GREYS.ravel()}).html
    assert ("<a>" in page, "<b>" in page, "<img" in page, "and 9 more" in page) == (False, False, False, True)
    assert "<b>" not in shown_tokens(["<b>"] * 3, [None, 0, 1]).html
