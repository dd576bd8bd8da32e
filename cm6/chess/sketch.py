"""A small picture of a position and its move, for the dashboard. Unlike notation.py, it needs no python-chess."""

from PIL import Image, ImageDraw, ImageFont

from cm6.chess.context import PIECE
from cm6.types import Array

_SQUARE = 24  # pixels
_LIGHT, _DARK, _OF_THE_MOVE = (240, 217, 181), (181, 136, 99), (120, 190, 110)


def board_sketch(context: Array, move: list[int]) -> tuple[Image.Image, str]:
    """Each piece is its letter on a disc of its colour."""
    image = Image.new("RGB", (8 * _SQUARE, 8 * _SQUARE))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    for square, piece in enumerate((context[:64].astype(int) - PIECE.first).tolist()):
        rank, file = divmod(square, 8)
        left, top = file * _SQUARE, (7 - rank) * _SQUARE
        box = left, top, left + _SQUARE - 1, top + _SQUARE - 1
        draw.rectangle(box, _OF_THE_MOVE if square in move[:2] else _LIGHT if (rank + file) % 2 else _DARK)
        if piece:
            disc, ink = ("white", "black") if piece <= 6 else ("black", "white")
            draw.circle((left + _SQUARE / 2 - 0.5, top + _SQUARE / 2 - 0.5), _SQUARE / 2 - 1.5, disc)
            draw.text((left + _SQUARE / 2, top + _SQUARE / 2), " NBRQK"[(piece - 1) % 6], ink, font, "mm")
    return image, "".join("abcdefgh"[square % 8] + str(square // 8 + 1) for square in move[:2])
