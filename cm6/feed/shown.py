"""A sample as people are shown it: its images, and the rest as text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from cm6.data.manifest import TICKET
from cm6.feed.fetcher import Fetcher
from cm6.feed.loader import Loader
from cm6.task import Task
from cm6.types import Array, Rows
from cm6.users_code import in_users_code

_LARGEST_SIDE, _MOST_CHARACTERS, _MOST_PARTS, _MOST_NUMBERS = 256, 4000, 12, 12
_CHANNELS = 1, 3, 4


@dataclass(frozen=True)
class Parts:
    images: list[tuple[str, Image.Image]]  # each with its name
    text: str


def shown_samples(task: Task, loader: Loader, rows: Rows) -> list[Parts]:
    """Each as the task's `show` says, which gets a dict of its arrays, or the dataset's item."""
    if TICKET in rows and loader.datasets:
        with loader.on_one_worker().reading(_items, rows[TICKET][:, None]) as items:
            samples = list(items)
    else:
        samples = [dict(zip(rows, map(np.array, values), strict=True)) for values in zip(*rows.values(), strict=True)]
    with torch.no_grad(), in_users_code():
        return [parts_of(task.show(sample)) for sample in samples]


def _items(fetcher: Fetcher, tickets: Array) -> Any:
    return fetcher.using_items(tickets, lambda _, items: items[0] if isinstance(items, list) else items)


def parts_of(value: Any) -> Parts:
    """Its images, and a line for each other part."""
    images, lines, parts = [], [], list(_parts(value, ""))
    for name, part in parts[:_MOST_PARTS]:
        if image := _image(name, part):
            images.append((name, image))
        else:
            lines.append(f"{name}: " * bool(name) + _text(part))
    return Parts(images, "\n".join(lines + [f"and {len(parts) - _MOST_PARTS:,} more"] * (len(parts) > _MOST_PARTS)))


def _parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _parts(part, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list | tuple) and not (
        len(value) > 2 and all(isinstance(one, int | float) for one in value)
    ):
        for part in value:
            yield from _parts(part, name)
    elif isinstance(value, torch.Tensor):
        yield name, (value.float() if value.is_floating_point() else value).detach().cpu().to_dense().numpy()
    else:
        yield name, np.array(value) if isinstance(value, list | tuple) else value


def _text(part: Any) -> str:
    if isinstance(part, np.ndarray):
        return np.array2string(part, 1000, precision=3, threshold=_MOST_NUMBERS, edgeitems=3)
    text = str(part)
    return text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)


def _image(name: str, part: Any) -> Image.Image | None:
    if isinstance(part, Image.Image) and part.mode.startswith(("I", "F")):  # Pillow would cut its values off at 255.
        part = np.array(part)
    if isinstance(part, np.ndarray) and (pixels := _pixels(name, part)) is not None:
        part = Image.fromarray(pixels)
    if not isinstance(part, Image.Image):
        return None
    (image := part.convert("RGBA" if part.mode == "RGBA" else "RGB")).thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return image


def _pixels(name: str, array: Array) -> Array | None:
    """In bytes, with any channels last. A flat array is a square image only if its name says so."""
    side = math.isqrt(array.size)
    if array.ndim == 1 and side**2 == array.size and any(word in name.lower() for word in ("image", "img", "pixel")):
        array = array.reshape(side, side)
    if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS[:2]:
        array = np.moveaxis(array, 0, 2)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype.kind not in "biuf" or array.shape[2:] not in ((), (3,), (4,)) or min((*array.shape, 0, 0)[:2]) < 4:
        return None
    if array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    array = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
    low, high = min(array.min(), 0), max(array.max(), 1)
    return np.round(255 * (array - low) / (high - low)).astype(np.uint8)
