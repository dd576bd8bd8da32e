"""Writes a curriculum: its arrays, its schedule and manifest, and which validation rows are states too."""

import base64
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from cm6.data.curriculum import Curriculum
from cm6.data.manifest import ENTRY, SCHEDULE, Manifest, RowFormat, entry_type, read_manifest, write_manifest
from cm6.data.opening import open_curriculum
from cm6.data.passes import MOST_ENTRIES, MOST_SHOWINGS, Stream, earlier_alike, interleaved, shuffled
from cm6.errors import UserError
from cm6.files import naming, sha256_file, writing
from cm6.hashing import among
from cm6.types import Array

_REPEATED = "repeated.bin"
_CHUNK = 1 << 18

_CHUNK_VALUES = 1 << 22


def write_arrays(folder: Path, chunks: Iterable[Mapping[str, Array]]) -> None:
    """Append each chunk's arrays to NAME.npy. Plain writes, because a memory map dies of SIGBUS on a full disk."""
    files: dict[str, BinaryIO] = {}
    headers: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        for chunk in chunks:
            for name, strided in chunk.items():
                array = np.ascontiguousarray(strided)
                if name not in files:
                    files[name] = stack.enter_context(writing(folder / f"{name}.npy"))
                    headers[name] = np.lib.format.header_data_from_array_1_0(array[:0])
                    np.lib.format.write_array_header_1_0(files[name], headers[name])
                with naming(folder / f"{name}.npy"):
                    files[name].write(array.reshape(-1).view(np.uint8).data)
                    files[name].flush()
                headers[name]["shape"] = (headers[name]["shape"][0] + len(array), *array.shape[1:])
        for name, file in files.items():
            file.seek(0)  # NumPy pads a header so that its first dimension can grow in place.
            np.lib.format.write_array_header_1_0(file, headers[name])


def seal(
    folder: Path, rows: RowFormat, entries: Iterable[Array], report: dict[str, Any], passes: float = 1, **fields: Any
) -> None:
    """Add the schedule and an unreviewed manifest to a folder of arrays.

    `entries` are those of one pass, and `fields` what else the manifest is to say. `report` gains `schedule_entries`.
    """
    files = sorted([*folder.glob("*.npy"), *folder.glob("tokenizer*.json")])
    fields |= {
        "rows": rows,
        "dependencies": [{"path": path.name, "sha256": sha256_file(path)} for path in files],
        "preparation": report,
        "unique_states": report["states"],
        "validation_states": report["validation_states"],
    }
    _write_manifest(folder, fields | _write_schedule(folder / SCHEDULE, entries))
    if passes != 1:
        repeated = _write_passes(folder, passes)
        (folder / _REPEATED).replace(folder / SCHEDULE)
        _write_manifest(folder, fields | repeated)


def seal_listed(
    folder: Path,
    rows: RowFormat,
    drawn: Sequence[tuple[Array, Array]],
    report: dict[str, Any],
    passes: float,
    **fields: Any,
) -> None:
    """`seal`, for passes that were drawn: the ids of each, and the size of each batch by step and replica."""
    steps = (np.column_stack([np.full(len(sizes), number), sizes]) for number, (_, sizes) in enumerate(drawn))
    write_arrays(folder, ({"steps": of_a_pass.astype(np.int64)} for of_a_pass in steps))
    most = int(sum(np.bincount(ids, minlength=report["states"]) for ids, _ in drawn).max())  # type: ignore[union-attr]
    if most > MOST_SHOWINGS:
        raise UserError(f"The run would train on a sample {most:,} times, and the limit is {MOST_SHOWINGS:,}.")
    kind = entry_type(wide=most > np.iinfo(ENTRY["ordinal"]).max)

    def entries() -> Iterator[Array]:
        seen = np.zeros(report["states"], np.int64)
        for ids, _ in drawn:
            of_a_pass = np.zeros(len(ids), kind)
            of_a_pass["record"], of_a_pass["ordinal"] = ids, seen[ids] + earlier_alike(ids)
            seen += np.bincount(ids, minlength=len(seen))
            yield of_a_pass

    seal(folder, rows, entries(), report, most_showings=most, **fields)
    write_manifest(folder, read_manifest(folder).model_copy(update={"passes": None if passes == 1 else passes}))


def _write_passes(folder: Path, passes: float) -> dict[str, Any]:
    one = open_curriculum(folder)
    if not 0 < (total := round(passes * len(one.schedule))) <= MOST_ENTRIES:
        raise UserError(f"--passes must give a schedule of 1 to {MOST_ENTRIES:,} places, not {total:,}.")
    stream = Stream("the samples", one, total, one.manifest.seed)
    written = _write_schedule(folder / _REPEATED, interleaved([stream], [total]))
    return written | {"passes": passes, "pass_entries": len(one.schedule), "most_showings": int(stream.seen.max())}


def _write_schedule(path: Path, chunks: Iterable[Array]) -> dict[str, Any]:
    count = 0
    with writing(path) as file, tqdm(desc="schedule", unit=" entries", unit_scale=True, disable=None, delay=2) as bar:
        for chunk in chunks:
            file.write(chunk.tobytes())
            count += len(chunk)
            bar.update(len(chunk))
    return {"schedule_entries": count, "schedule_sha256": sha256_file(path), "schedule_bytes": path.stat().st_size}


def _write_manifest(folder: Path, fields: dict[str, Any]) -> None:
    rows, entries = fields["rows"], fields["schedule_entries"]
    fields["preparation"]["schedule_entries"] = entries
    totals = {"decision_exposures": entries, "prediction_targets": entries * rows.targets}
    if rows.inputs:
        totals["input_slots"] = entries * rows.inputs
        totals["unique_serialized_slots"] = fields["unique_states"] * (rows.inputs + 1)
    write_manifest(folder, Manifest.model_validate(fields | totals))


def entries_for(count: int, ids_at: Callable[[Array], Array]) -> Iterator[Array]:
    """One pass that shows each state once, by a function from places to ids."""
    for start in range(0, count, _CHUNK):
        entries = np.zeros(min(_CHUNK, count - start), ENTRY)
        entries["record"] = ids_at(start + np.arange(len(entries)))
        yield entries


def shuffled_pass(count: int, seed: int) -> Iterator[Array]:
    return entries_for(count, lambda places: shuffled(places, count, f"{seed}"))


def among_states(fingerprints: Array, curriculum: Curriculum) -> Array:
    """For each row's fingerprint, is it that of one of the curriculum's states?"""
    size = max(1, _CHUNK_VALUES // max(1, sum(row.size for row in curriculum.blank().values())))
    order, found = np.argsort(fingerprints), np.zeros(len(fingerprints), bool)
    wanted = fingerprints[order]  # A search for sorted values stays in the CPU's cache.
    for start in range(0, curriculum.states if len(wanted) else 0, size):
        ids = np.arange(start, min(start + size, curriculum.states))
        found[order] |= among(wanted, curriculum.fingerprints(curriculum.rows(ids, np.zeros(len(ids), np.uint16))))
    return found


def note_overlap(folder: Path, seen: Array | None = None) -> dict[str, int]:
    """Mark the validation rows of a new curriculum that are states too, unless `seen` has them, and count them."""
    curriculum = open_curriculum(folder)
    if seen is None:
        seen = among_states(curriculum.fingerprints(curriculum.validation()), curriculum)
    if not seen.any():
        return {}
    bits = base64.b64encode(np.packbits(seen).data).decode()
    manifest = curriculum.manifest.model_copy(update={"validation_in_training": bits})
    write_manifest(folder, manifest)
    left_out = int(replace(curriculum, manifest=manifest).in_training()[1].sum())
    of_all = f"of the {len(seen):,} validation samples are training samples too"
    if left_out:
        print(f"cm6: note: {left_out:,} {of_all}, and are left out.", file=sys.stderr)
    if kept := int(seen.sum()) - left_out:
        apart = " The others are also scored separately, as `unseen`." * (not seen.all())
        print(f"cm6: WARNING: {kept:,} {of_all}, which flatters their scores.{apart}", file=sys.stderr)
    return {"validation_in_training": int(seen.sum())}
