"""The checks of a curriculum of token windows."""

from pathlib import Path

import numpy as np

from cm6.chess.audit.structure import Arrays, Fault, chunks, forbid, load_array, load_schedule, require_summary
from cm6.data.manifest import Manifest


def load_streams(folder: Path, manifest: Manifest) -> Arrays:
    streams = {name: load_array(folder, manifest, name, "<u2") for name in ("tokens", "val_tokens")}
    return streams | {"schedule": load_schedule(folder, manifest)}


def check_tokens(arrays: Arrays, manifest: Manifest) -> str:
    for name in ("tokens", "val_tokens"):
        for part in chunks(len(arrays[name])):
            forbid(
                arrays[name][part] >= manifest.rows.vocabulary, f"token {{}} of {name}.npy is out of range", part.start
            )
    return f"{len(arrays['tokens']):,} tokens below {manifest.rows.vocabulary:,}"


def check_windows(arrays: Arrays, manifest: Manifest) -> str:
    schedule, block, stride = arrays["schedule"], manifest.rows.block_size, manifest.stride
    if not block or not stride:
        raise Fault("the manifest lacks block_size or stride")
    count = (len(arrays["tokens"]) - block - 1) // stride + 1
    forbid(schedule["id"] >= count, "entry {} names a window that doesn't exist")
    forbid((schedule["showing"] > 0) | (schedule["tie"] > 0), "entry {} has an ordinal or a tie")
    forbid(np.bincount(schedule["id"].astype(np.int64), minlength=count) != 1, "window {} is not shown exactly once")
    require_summary(manifest, count, count, 0, count, block, block)
    if manifest.validation_states != (len(arrays["val_tokens"]) - 1) // block:
        raise Fault("the manifest's validation_states is not the number of windows in val_tokens.npy")
    return f"{count:,} windows of {block:,} tokens, each once"
