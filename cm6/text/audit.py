"""The checks of a curriculum of token windows."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.audit.files import Fault, NamedCheck, chunks, forbid, load_array, load_schedule, require_summary
from cm6.audit.mixing import check_mixing
from cm6.data.manifest import Manifest
from cm6.types import Rows


def checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    arrays: Rows = {}

    def check_arrays() -> str:
        dtype = "<u4" if (manifest.rows.vocabulary or 0) > 65_536 else "<u2"
        arrays.update({name: load_array(folder, manifest, name, dtype) for name in ("tokens", "val_tokens")})
        arrays["schedule"] = load_schedule(folder, manifest)
        return "types and lengths agree with the manifest"

    yield "arrays", check_arrays
    yield "tokens", partial(check_tokens, arrays, manifest)
    yield "windows", partial(check_windows, arrays, manifest)
    yield "mixing", partial(check_mixing, arrays["schedule"], manifest)


def check_tokens(arrays: Rows, manifest: Manifest) -> str:
    for name in ("tokens", "val_tokens"):
        for part in chunks(len(arrays[name])):
            forbid(
                arrays[name][part] >= (manifest.rows.vocabulary or 0),
                f"token {{}} of {name}.npy is out of range",
                part.start,
            )
    return f"{len(arrays['tokens']):,} tokens below {manifest.rows.vocabulary:,}"


def check_windows(arrays: Rows, manifest: Manifest) -> str:
    schedule, block, stride = arrays["schedule"], manifest.rows.block_size, manifest.stride
    if not block or not stride:
        raise Fault("the manifest lacks block_size or stride")
    count = (len(arrays["tokens"]) - block - 1) // stride + 1
    unshown = np.ones(max(count, 0), bool)
    for part in chunks(len(schedule)):
        entries = schedule[part]
        forbid(entries["id"] >= count, "entry {} names a window that doesn't exist", part.start)
        forbid((entries["showing"] > 0) | (entries["tie"] > 0), "entry {} has an ordinal or a tie", part.start)
        unshown[entries["id"]] = False
    forbid(unshown, "window {} is not shown exactly once")
    if len(schedule) != count:
        raise Fault(f"some window is not shown exactly once: {count:,} of them have {len(schedule):,} entries")
    require_summary(manifest, count, count, 0, count, block, block)
    if manifest.validation_states != (len(arrays["val_tokens"]) - 1) // block:
        raise Fault("the manifest's validation_states is not the number of windows in val_tokens.npy")
    return f"{count:,} windows of {block:,} tokens, each once"
