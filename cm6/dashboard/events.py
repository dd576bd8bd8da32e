"""Writes event files directly: TensorBoard's own writer can neither cut a file back nor outlive its folder."""

import os
import secrets
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import google_crc32c
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary, SummaryMetadata

from cm6.types import Scalars
from cm6.upgrades import is_earlier_event_file

_PREFIX, _SUFFIX = "events.out.tfevents.", ".cm6"
_LENGTH, _CRC = struct.Struct("<Q"), struct.Struct("<I")  # A record is a length, its CRC, an event, and that one's CRC.
_OPENING_BYTES = 1 << 20


class EventFile:
    """One launch's events in one folder. If the file is removed, another begins with the same `opening` events."""

    def __init__(self, root: Path, inside: Sequence[str], first_step: int, opening: Sequence[Event] = ()) -> None:
        """`inside` are the names of the folders that lead to it from the root."""
        restart = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))  # for a TensorBoard that runs
        self._folders = [root.joinpath(*inside[:depth]) for depth in range(len(inside) + 1)]
        self._opening = [Event(file_version="brain.Event:2"), restart, *opening]
        self._begin()

    def add_scalars(self, step: int, scalars: Scalars, describe: Callable[[str], str]) -> None:
        """One event for them all costs a fraction of one for each. A tag's first value carries its description."""
        self._begin_if_gone()
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        for value in (value for value in values if value.tag not in self._described):
            plugin = SummaryMetadata.PluginData(plugin_name="scalars")
            about = {"summary_description": describe(value.tag), "plugin_data": plugin, "data_class": DATA_CLASS_SCALAR}
            value.metadata.CopyFrom(SummaryMetadata(**about))
        self._described.update(scalars)
        self._append(Event(step=step, summary=Summary(value=values)))

    def add(self, step: int, summary: Summary) -> None:
        self._begin_if_gone()
        self._append(Event(step=step, summary=summary))

    def _append(self, event: Event) -> None:
        with suppress(FileNotFoundError), os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(_record(event))

    def _begin_if_gone(self) -> None:
        if not os.access(self._path, os.F_OK):
            with suppress(FileNotFoundError):  # Its folder may be going at this very moment.
                self._begin()

    def _begin(self) -> None:
        for folder in self._folders:  # but never the run's own
            folder.mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names.
        self._path = self._folders[-1] / f"{_PREFIX}{seconds:010d}.{nanoseconds:09d}.{secrets.token_hex(4)}{_SUFFIX}"
        self._described: set[str] = set()
        with self._path.open("xb") as file:
            file.writelines(map(_record, self._opening))


def _record(event: Event) -> bytes:
    event.wall_time = time.time()
    content = event.SerializeToString()
    length = _LENGTH.pack(len(content))
    return b"".join((length, _masked_crc(length), content, _masked_crc(content)))


def _masked_crc(content: bytes) -> bytes:
    """As TensorBoard's format has it. TensorBoard's own function is a loop in Python."""
    crc = google_crc32c.value(content)
    return _CRC.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def cut_back(root: Path, step: int) -> None:
    """Drop cm6's events from this step on, and any that a kill cut off. TensorBoard's fast loader ignores a restart."""
    for path in filter(_is_ours, root.rglob(f"{_PREFIX}*")):
        with path.open("r+b") as file, suppress(DecodeError):
            content, kept = file.read(), 0
            while (start := kept + _LENGTH.size + _CRC.size) <= len(content):
                end = start + _LENGTH.unpack_from(content, kept)[0]
                if end + _CRC.size > len(content) or Event.FromString(content[start:end]).step >= step:
                    break
                kept = end + _CRC.size
            file.truncate(kept)


def _is_ours(path: Path) -> bool:
    """A user's own writer may log to the same folder."""
    if path.suffix == _SUFFIX:
        return True
    with path.open("rb") as file:
        return is_earlier_event_file(file.read(_OPENING_BYTES))
