"""How blame's page shows a sample: its images, its text with each token shaded by its forecast, or its position."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from PIL import Image

from cm6.feed.loader import Loader
from cm6.feed.shown import Parts, shown_samples
from cm6.task import Task
from cm6.types import Rows


@dataclass(frozen=True)
class Shown:
    html: str
    is_wide: bool = False  # Is it text that needs the page's width?


def shown_rows(task: Task, loader: Loader, rows: Rows) -> list[Shown]:
    return list(map(as_html, shown_samples(task, loader, rows)))


def as_html(parts: Parts) -> Shown:
    images = "".join(_image_tag(*named) for named in parts.images)
    return Shown(images + f"<pre>{escape(parts.text)}</pre>" * bool(parts.text), len(parts.text) > 160)


def _image_tag(name: str, image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "png")
    encoded = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(name or "image")}" src="data:image/png;base64,{encoded}">'


def shown_tokens(texts: Sequence[str], forecasts: Sequence[float | None]) -> Shown:
    """A token is shaded by its forecast, beside the largest of its sample. One with None wasn't trained on."""
    largest, spans = max((abs(one) for one in forecasts if one), default=1), []
    for text, forecast in zip(texts, forecasts, strict=True):
        if forecast is None:
            spans.append(f"<i>{escape(text)}</i>")
        elif share := abs(forecast) / largest:
            style = f"background:hsl({210 if forecast > 0 else 25} 90% 55% / {0.6 * share:.2f})"
            spans.append(f'<span style="{style}" title="{forecast:+.3g}">{escape(text)}</span>')
        else:
            spans.append(escape(text))
    return Shown(f"<pre>{''.join(spans)}</pre>", is_wide=True)
