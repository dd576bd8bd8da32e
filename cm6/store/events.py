"""TensorBoard's event files, written directly: its own writer can neither cut a file back nor outlive its folder."""

import os
import secrets
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

_HEAD = struct.Struct("<QI")  # a record's length and its CRC. The event follows, and then that one's CRC
_CRC_BYTES = 4
_OPENING_BYTES = 1 << 20


class EventFile:
    """One launch's events. If the file is removed, another begins with the same `opening` events."""

    def __init__(self, folder: Path, first_step: int, opening: Sequence[Event]) -> None:
        for earlier in folder.glob("events.out.tfevents.*"):
            if _is_ours(earlier):
                cut_back(earlier, first_step)
        restart = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))  # for a TensorBoard that runs
        self._opening = [Event(file_version="brain.Event:2"), restart, *opening]
        self._folder = folder
        self._path = self._begin()

    def add(self, event: Event) -> None:
        with suppress(FileNotFoundError):  # It may be going at this very moment.
            if not self._path.exists():
                self._path = self._begin()
            with self._path.open("r+b") as file:
                file.seek(0, os.SEEK_END)
                _write(file, event)

    def _begin(self) -> Path:
        self._folder.mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names.
        path = self._folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{secrets.token_hex(4)}"
        with path.open("xb") as file:
            for event in self._opening:
                _write(file, event)
        return path


def _write(file: BinaryIO, event: Event) -> None:
    event.wall_time = time.time()
    RecordWriter(file).write(event.SerializeToString())


def _is_ours(path: Path) -> bool:
    """A user's own writer may log to the same folder. Each of cm6's files opens with the config and the charts."""
    with path.open("rb") as file:
        return b"config/text_summary" in (start := file.read(_OPENING_BYTES)) and b"custom_scalars__config__" in start


def cut_back(path: Path, step: int) -> None:
    """Drop the events from this step on, and one that a kill cut off. TensorBoard's fast loader ignores a restart."""
    with path.open("r+b") as file, suppress(DecodeError):
        content, kept = file.read(), 0
        while kept + _HEAD.size <= len(content):
            start = kept + _HEAD.size
            end = start + _HEAD.unpack_from(content, kept)[0]
            if end + _CRC_BYTES > len(content) or Event.FromString(content[start:end]).step >= step:
                break
            kept = end + _CRC_BYTES
        file.truncate(kept)
