"""Writes a curriculum's arrays chunk by chunk, then seals them with the schedule and the manifest."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cm6.data.manifest import SCHEDULE, TOKENIZER, Manifest, RowFormat, write_manifest
from cm6.data.schedule import ENTRY, write_schedule
from cm6.files import naming, sha256_file, writing
from cm6.types import Array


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
    folder: Path,
    rows: RowFormat,
    entries: Iterable[Array],
    origin_files: list[str],
    preparation: dict[str, Any],
    summary: dict[str, Any],
) -> Manifest:
    """Add the schedule and an unreviewed manifest to a folder of arrays. `summary` has the kind's own fields."""
    count = write_schedule(folder / SCHEDULE, entries)
    files = sorted([*folder.glob("*.npy"), *folder.glob(TOKENIZER)])
    fields = {
        "rows": rows,
        "schedule_entries": count,
        "schedule_sha256": sha256_file(folder / SCHEDULE),
        "dependencies": [{"path": path.name, "sha256": sha256_file(path)} for path in files],
        "origin_files": origin_files,
        "preparation": preparation,
        "validation_states": preparation["validation_states"],
    }
    manifest = Manifest.model_validate(fields | summary | totals(rows, summary["unique_states"], count))
    write_manifest(folder, manifest)
    return manifest


def totals(rows: RowFormat, states: int, entries: int) -> dict[str, int]:
    slots = (
        {}
        if rows.arrays
        else {"input_slots": entries * rows.inputs, "unique_serialized_slots": states * (rows.inputs + 1)}
    )
    return slots | {
        "decision_exposures": entries,
        "prediction_targets": entries * rows.targets,
        "schedule_bytes": entries * ENTRY.itemsize,
    }
