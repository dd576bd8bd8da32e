"""Files and folders that appear whole or not at all, their locks and their hashes."""

import errno
import fcntl
import hashlib
import json
import os
import re
import resource
import secrets
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from cm6.errors import UserError

Guard = Callable[[], None]

_PARTIAL = f".*.{'[0-9a-f]' * 8}.partial"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # The last is the kernel's own ENOTSUPP.


class NoLocks(UserError):
    """The file system has no flock."""


def lock(file: BinaryIO, kind: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> bool:
    """False if another holds it. The kernel drops a lock with its process, so a dead one never blocks."""
    try:
        fcntl.flock(file, kind)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        raise NoLocks(
            f"{Path(file.name).parent} is on a file system without flock, which cm6 needs to keep two launches out of "
            "one folder. Choose a folder on another file system, or have this one mounted with locks (on Lustre, -o "
            "flock; on NFS, with lockd running)."
        ) from error
    return True


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_whole_archive(path: Path) -> bool:
    """A checkpoint is a ZIP archive, whose CRCs show damage without torch."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # Damage can surface as nearly any type, and a live run may just have deleted the file.
        return False


def sync(path: Path) -> None:
    """Push a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def unguarded() -> None:
    pass


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's error for a failed write names no file, so put this round it."""
    try:
        yield
    except OSError as error:
        if error.strerror and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """For a new file inside an `atomic_folder`."""
    with naming(path), path.open("xb") as file:
        yield file


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with writing(path) as file:
        file.write(content)


@contextmanager
def atomic_write(path: Path, guard: Guard = unguarded) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and durable.

    `guard` raises if the folder is not the one meant. If it is replaced after the second call, the rename fails.
    """
    partial = _partial_name(path)
    guard()
    try:
        with naming(path):
            with partial.open("xb") as file:
                guard()
                yield file
            sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed `atomic_write` left. The caller must be the folder's only writer."""
    for path in folder.glob(_PARTIAL):
        if path.is_file():
            path.unlink()


@contextmanager
def atomic_folder(path: Path, same: Callable[[Path, Path], bool] | None = None) -> Iterator[Path]:
    """Yield a folder that becomes `path` once it is complete and durable.

    With `same`, it is no error if `path` is or gets taken by a folder that is the same as the new one.
    """
    path = path.resolve()
    refusal = UserError(f"{path} already exists, and cm6 never overwrites it. Choose another folder, or remove it.")
    taken = path.exists() and (not path.is_dir() or any(part.name != "lost+found" for part in path.iterdir()))
    if taken and not same:
        raise refusal
    if path.exists() and not taken and _is_mount_point(path):
        raise UserError(f"{path} is a mount point, which a finished folder can't replace. Choose {path / 'out'}.")
    with _partial_folder(path) as partial:
        yield partial
        for written in (*partial.iterdir(), partial):
            sync(written)
        try:
            partial.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EBUSY):
                raise
            if not (same and same(partial, path)):
                raise refusal from error
        sync(path.parent)


def _is_mount_point(path: Path) -> bool:
    """`Path.is_mount` misses a folder that is bound from the same file system, as a container's often is."""
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), bytes(path))
    return any(line.split(b" ")[4] == escaped for line in Path("/proc/self/mountinfo").read_bytes().splitlines())


@contextmanager
def _partial_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`. The lock on its marker tells it from one that a killed command has left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    partial = _partial_name(path)
    with _marker(partial).open("xb") as marker:
        try:
            with suppress(NoLocks):
                lock(marker)
            partial.mkdir()
            yield partial
        except OSError as error:  # The message is for after the hidden folder has gone.
            if isinstance(error.filename, str) and Path(error.filename).is_relative_to(partial):
                error.filename = str(path / Path(error.filename).relative_to(partial))
            raise
        finally:
            _remove(partial)


def _marker(partial: Path) -> Path:
    return partial.with_suffix(".lock")


def _remove(partial: Path) -> None:
    shutil.rmtree(partial, ignore_errors=True)
    _marker(partial).unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """Those of other folders are only named: where locks hold within one node, another node may be writing them."""
    for partial in filter(Path.is_dir, path.parent.glob(_PARTIAL)):
        own = partial.name.rsplit(".", 2)[0] == f".{path.name}"
        try:
            with suppress(FileNotFoundError), _marker(partial).open("r+b") as marker:
                if not lock(marker):
                    continue
        except (NoLocks, PermissionError):
            own = False
        if own:
            _remove(partial)
        elif partial.exists():
            print(f"cm6: note: {partial} is unfinished. Unless a command still writes it, remove it.", file=sys.stderr)


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True, allow_nan=False) + "\n"


def write_json(path: Path, value: Any, guard: Guard = unguarded) -> None:
    with atomic_write(path, guard) as file:
        file.write(json_text(value).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply. Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value


def allow_open_files() -> None:
    """Each memory map keeps its file open, and a mix of many parts has more than the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
