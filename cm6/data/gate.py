"""The gate that the trainer's data must pass, at the launch and before each checkpoint, also as a node's own copy."""

import ctypes
import fcntl
import hashlib
import os
import shutil
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from cm6.data.curriculum import Curriculum
from cm6.data.manifest import SCHEDULE, Manifest, files_of, parts_of, write_manifest
from cm6.data.opening import REMEDY, kind_of, open_curriculum, ready_manifest
from cm6.errors import RunFailure, UserError
from cm6.files import allow_open_files, atomic_folder, json_text, lock, sha256_file

_SMALL = 64 << 20  # bytes. Reading this much again is cheaper than trusting the file system's times.


class Verified:
    """A curriculum that has passed the audit, and of which no byte had changed when it was opened.

    It keeps the files open, so it goes on watching the very ones that are mapped, whatever takes their names.
    """

    def __init__(self, folder: Path) -> None:
        manifest = ready_manifest(folder)
        _check_files(folder, manifest)
        self._folder, self._hashes, self._paths = folder, manifest.hashes(), files_of(folder, manifest)
        allow_open_files()
        self._files = {name: os.open(path, os.O_RDONLY) for name, path in self._paths.items()}
        for descriptor in self._files.values():
            weakref.finalize(self, os.close, descriptor)
        self._trusted = self._at_validation = self._stamps()
        if name := self._first_altered():
            raise UserError(f"{self._paths[name]} has changed: its sha256 differs from the manifest's. {REMEDY}")
        self.curriculum = open_curriculum(folder)
        same = (os.path.samestat(self._paths[name].stat(), os.fstat(file)) for name, file in self._files.items())
        if self.curriculum.manifest != manifest or not all(same):
            raise UserError(f"{folder} was replaced while it was being opened. Run the same command again.")

    def touched(self) -> str | None:
        """A file whose size or times have changed since its bytes were last found right."""
        return next((name for name, stamp in self._stamps().items() if stamp != self._trusted[name]), None)

    def note_validation(self) -> None:
        self._at_validation = self._stamps()

    def confirm(self, fed_the_same: Callable[[], bool], last: bool) -> None:
        """Raise unless all that was fed since the last call was the curriculum's. `fed_the_same` reads that again.

        After a run's `last` step, so must the validation have been whose scores go into the results.
        """
        before, touched = self._stamps(), self.touched()
        in_doubt = touched or sum(size for size, *_ in before.values()) <= _SMALL
        if (in_doubt or last) and (name := self._first_altered()):
            raise self.failure(name)
        if in_doubt and not fed_the_same():
            raise self.failure(touched)
        if self._stamps() != before or (last and before != self._at_validation):
            raise self.failure(self.touched())
        self._trusted = before

    def failure(self, name: str | None) -> RunFailure:
        return RunFailure(
            f"{self._paths[name] if name else self._folder} was changed or cut short while the run was reading it. No "
            "checkpoint holds a step that saw the change. Restore the curriculum, and run the same command again to "
            "resume."
        )

    def _stamps(self) -> dict[str, tuple[int, int, int]]:
        found = {name: os.fstat(descriptor) for name, descriptor in self._files.items()}
        return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found.items()}

    def _first_altered(self) -> str | None:
        with ThreadPoolExecutor(4) as threads:
            found = threads.map(sha256_file, [Path(f"/proc/self/fd/{file}") for file in self._files.values()])
        pairs = zip(self._files, found, strict=True)
        return next((name for name, sha256 in pairs if sha256 != self._hashes[name]), None)


def _check_files(folder: Path, manifest: Manifest) -> None:
    hashes, arrays = manifest.hashes(), kind_of(manifest).stored(manifest)
    for path, _ in parts_of(folder, manifest).values():
        _check_files(path, ready_manifest(path))
    for name in (SCHEDULE, *(f"{array}.npy" for array in arrays), *(file.path for file in manifest.dependencies)):
        if name not in hashes or not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing from the folder or from its manifest. {REMEDY}")
    size, expected = (folder / SCHEDULE).stat().st_size, manifest.schedule_entries * manifest.entry_type.itemsize
    if size != expected:
        raise UserError(f"{folder / SCHEDULE} has {size:,} bytes, but schedule_entries means {expected:,}. {REMEDY}")


def open_verified(folder: Path) -> Curriculum:
    return Verified(folder).curriculum


@contextmanager
def explaining_truncation(verified: Verified, record: Callable[[str], object]) -> Iterator[None]:
    """Reading a mapped file that has been cut short raises SIGBUS, which would end the process without a word.

    A handler set through `signal` would run only after the read, which never ends. This one runs within it.
    """
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes, set_handler.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p

    def explain(number: int) -> None:
        if name := verified.touched():
            print(f"cm6: error: {verified.failure(name)}", file=sys.stderr, flush=True)
            record(str(verified.failure(name)))
            os._exit(1)
        set_handler(number, previous)  # It has another cause, and will come again.

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(explain)
    previous = set_handler(signal.SIGBUS, handler)
    try:
        yield
    finally:
        set_handler(signal.SIGBUS, previous)


def open_staged(source: Path, stage_dir: Path) -> Verified:
    """Open a verified copy. Whichever process on the node comes first makes it, and later launches reuse it."""
    manifest = ready_manifest(source)
    copy = stage_dir / f"cm6-{hashlib.sha256(json_text(manifest.model_dump()).encode()).hexdigest()[:16]}"
    stage_dir.mkdir(parents=True, exist_ok=True)
    with copy.with_suffix(".lock").open("ab") as file:
        lock(file, fcntl.LOCK_EX)
        try:
            return Verified(copy)
        except UserError:
            shutil.rmtree(copy, ignore_errors=True)  # There is none yet, or a cleaner has taken part of it.
        with atomic_folder(copy) as partial:
            _copy(source, manifest, partial)
        try:
            return Verified(copy)
        except UserError:
            Verified(source)  # If the original is at fault, name that.
            raise


def _copy(source: Path, manifest: Manifest, copy: Path) -> None:
    """A mix's parts go inside it."""
    for name in (SCHEDULE, *(file.path for file in manifest.dependencies)):
        shutil.copyfile(source / name, copy / name)
    for index, part in enumerate(parts_of(source, manifest).values()):
        (copy / str(index)).mkdir()
        _copy(*part, copy / str(index))
    inside = [part.model_copy(update={"path": str(index)}) for index, part in enumerate(manifest.parts or ())]
    write_manifest(copy, manifest.model_copy(update={"parts": inside or None}))
