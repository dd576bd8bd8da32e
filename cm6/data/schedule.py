"""schedule.bin, the only source of sample order. docs/formats.md gives the rules."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cm6.files import writing
from cm6.types import Array

ENTRY = np.dtype([("record", "<u8"), ("ordinal", "u1"), ("tie", "<u2")])


def write_schedule(path: Path, chunks: Iterable[Array]) -> int:
    """Write the entries to a new file, and return their number."""
    with writing(path) as file:
        file.writelines(chunk.tobytes() for chunk in chunks)
        return file.tell() // ENTRY.itemsize
