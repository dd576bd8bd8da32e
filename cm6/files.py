"""Files and folders that appear whole or not at all, and their hashes."""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from cm6.errors import UserError


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Push a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and durable."""
    partial = _partial_name(path)
    try:
        with partial.open("xb") as file:
            yield file
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed `atomic_write` left. The caller must be the folder's only writer."""
    for path in folder.glob(".*.partial"):
        if path.is_file():
            path.unlink()


@contextmanager
def atomic_folder(path: Path, same: Callable[[Path, Path], bool] | None = None) -> Iterator[Path]:
    """Yield a folder that becomes `path` once it is complete and durable.

    With `same`, it is no error if `path` is or gets taken by a folder that is the same as the new one.
    """
    path = path.resolve()
    refusal = UserError(f"{path} already exists, and cm6 never overwrites it. Choose another folder, or remove it.")
    if not same and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise refusal
    partial = _partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.iterdir(), partial):
            sync(written)
        try:
            partial.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            if not (same and same(partial, path)):
                raise refusal from error
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json_text(value).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value
