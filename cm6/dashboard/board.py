"""A run's TensorBoard folder: the tags for programs at its top, and a folder for each line of the charts."""

import io
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_BLOB_SEQUENCE, Summary
from torch.utils.tensorboard import summary

from cm6.dashboard.charts import Chart, Line, Point
from cm6.dashboard.events import EventFile, cut_back
from cm6.dashboard.tags import describe
from cm6.errors import UserError
from cm6.hashing import key_of
from cm6.types import Scalars

_IMAGES = {2: "HW", 3: "CHW", 4: "NCHW"}  # by their dimensions
_REPORTED = "What the task's `report` has returned."
_OF_THE_TOP = {  # the charts that have one line, with a pattern for the tags of each
    "Optimizer": {"learning rate": "train/.*learning_rate", "gradient norm": "train/gradient_norm"},
    "Speed": {"samples a second": "speed/rows_per_second", "share of time waiting for data": "speed/data_wait"},
}


class Dashboard:
    def __init__(
        self,
        folder: Path,
        first_step: int,
        charts: Sequence[Chart],
        texts: Mapping[str, tuple[str, str]],
        cell_names: Mapping[str, str],
    ) -> None:
        """Earlier launches' events from `first_step` on describe steps that will be done again, so they go.

        Each of the `texts` comes with its description.
        """
        cut_back(folder, first_step)
        opening = [_layout(charts), *(_described(_text(tag, text), about) for tag, (text, about) in texts.items())]
        self._top = EventFile(folder, (), first_step, [Event(step=first_step, summary=one) for one in opening])
        self._folder, self._first_step, self._describe = folder, first_step, partial(describe, cell_names=cell_names)
        self._lines: dict[Line, EventFile] = {}

    def add(self, step: int, scalars: Scalars) -> None:
        self._top.add_scalars(step, scalars, self._describe)

    def plot(self, step: int, points: Iterable[Point]) -> None:
        by_line, descriptions = defaultdict[Line, Scalars](dict), dict[str, str]()
        for chart, line, value in points:
            by_line[line][chart.tag], descriptions[chart.tag] = value, chart.description
        for line, scalars in by_line.items():
            if line not in self._lines:
                self._lines[line] = EventFile(self._folder, list(map(_folder_name, line)), self._first_step)
            self._lines[line].add_scalars(step, scalars, descriptions.__getitem__)

    def draw(self, step: int, chart: Chart, picture: Image.Image) -> None:
        picture.save(file := io.BytesIO(), "png", compress_level=1)
        image = Summary.Image(height=picture.height, width=picture.width, encoded_image_string=file.getvalue())
        self._top.add(step, _described(Summary(value=[Summary.Value(tag=chart.tag, image=image)]), chart.description))

    def write(self, step: int, chart: Chart, text: str) -> None:
        self._top.add(step, _described(_text(chart.tag, text), chart.description))

    def show(self, step: int, by_tag: Mapping[str, Any]) -> None:
        """What a task's `report` has returned."""
        for tag, value in by_tag.items():
            if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                self._top.add_scalars(step, {str(tag): float(value)}, lambda _: _REPORTED)
            else:
                self._top.add(step, _described(_summary_of(str(tag), value), _REPORTED))


def _layout(charts: Sequence[Chart]) -> Summary:
    """Of the page Custom Scalars."""
    sections = defaultdict[str, dict[str, str]](dict)
    for chart in charts:
        sections[chart.section][chart.title] = re.escape(chart.tag) + "$"
    patterns = (sections | _OF_THE_TOP).items()
    page = {name: {title: ["Multiline", [f"^{one}"]] for title, one in own.items()} for name, own in patterns}
    return summary.custom_scalars(page)


def _folder_name(name: str) -> str:
    """Of a user's name for a group. Only a name that had to be changed could be taken for another."""
    safe = re.sub(r"[/\x00-\x1f]|^\.|tfevents", "_", name)[:50]
    return safe if safe == name and name else f"{safe} ({key_of(name) % 16**4:04x})"


def _text(tag: str, text: str) -> Summary:
    """As a code block, so that nothing in it is read as Markdown."""
    return summary.text(tag, textwrap.indent(text, "    "))


def _described(one: Summary, description: str) -> Summary:
    metadata = one.value[0].metadata
    metadata.summary_description = description
    if one.value[0].HasField("image"):  # Without these, TensorBoard's fast loader would drop the description.
        metadata.plugin_data.plugin_name, metadata.data_class = "images", DATA_CLASS_BLOB_SEQUENCE
    return one


def _summary_of(tag: str, value: Any) -> Summary:
    if isinstance(value, str):
        return _text(tag, value)
    dimensions = getattr(value, "ndim", None)
    if dimensions not in _IMAGES or (dimensions > 2 and value.shape[-3] not in (1, 3)):
        raise UserError(
            f"The task's report returns {tag}, which TensorBoard can't show. Give a number, text, an image of the "
            "shape (channels, height, width) with 1 or 3 channels, or a batch of such images."
        )
    image = torch.as_tensor(value).detach().cpu()
    return summary.image(tag, image.float() if image.is_floating_point() else image, dataformats=_IMAGES[dimensions])
