"""The checks of a curriculum of token windows."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.audit import checking
from cm6.audit.checking import Fault, NamedCheck, chunks, first_pass, forbid, load_array, read_chunks, require_totals
from cm6.data.manifest import Manifest
from cm6.types import Rows

_DOCUMENT = np.dtype(
    {
        "names": ["end", "name_end", "name_hash", "text_hash", "file", "line"],
        "formats": ["<u8", "<u8", "<u8", "<u8", "<u4", "<u8"],
    }
)


def checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    arrays: Rows = {}

    def check_arrays() -> str:
        dtype = "<u4" if (manifest.rows.vocabulary or 0) > 65_536 else "<u2"
        arrays.update({name: load_array(folder, manifest, name, dtype) for name in ("tokens", "val_tokens")})
        arrays["schedule"] = first_pass(folder, manifest)
        return "types and lengths agree with the manifest"

    yield "arrays", check_arrays
    yield "tokens", partial(check_tokens, arrays, manifest)
    yield "windows", partial(check_windows, arrays, manifest)
    yield "mixing", partial(checking.check_mixing, arrays["schedule"], manifest)


def corpus_checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield from checks(folder, manifest, full, workers)
    yield "documents", partial(_check_documents, folder, manifest)


def _check_documents(folder: Path, manifest: Manifest) -> str:
    tokenizer, tables = manifest.rows.tokenizer, []
    if tokenizer is None or manifest.hashes().get("tokenizer.json") != tokenizer.sha256:
        raise Fault("tokenizer.json is not the tokenizer that the manifest's rows name")
    for side in ("", "val_"):
        tokens = np.load(folder / f"{side}tokens.npy", mmap_mode="r")
        tables.append(table := load_array(folder, manifest, f"{side}documents", _DOCUMENT))
        what, done = f"document {{}} of {side}documents.npy", 0
        for start, chunk in read_chunks(tokens):
            ends = start + 1 + np.flatnonzero(chunk == tokenizer.end_token)
            listed = table["end"][done : done + len(ends)]
            forbid(listed != ends[: len(listed)], f"{what} doesn't end at its first end token", done)
            done += len(ends)
        names = load_array(folder, manifest, f"{side}names", "u1")
        totals = (table["end"][-1], table["name_end"][-1]) if len(table) else (0, 0)
        if (done, *totals) != (len(table), len(tokens), len(names)):
            raise Fault(f"{side}documents.npy doesn't cover the tokens and the names exactly")
        forbid(table["name_end"][1:] <= table["name_end"][:-1], f"{what} has no name", 1)
        forbid(table["file"] >= len(manifest.origin_files), f"{what} names no file")
    for part in chunks(len(tables[0])):
        held_out = np.isin(tables[0]["text_hash"][part], tables[1]["text_hash"])
        forbid(held_out, "document {} is in validation too", part.start)
    return f"{len(tables[0]):,}, and {len(tables[1]):,} others for validation, each closed by the end token"


def check_tokens(arrays: Rows, manifest: Manifest) -> str:
    for name in ("tokens", "val_tokens"):
        for start, chunk in read_chunks(arrays[name]):
            forbid(chunk >= (manifest.rows.vocabulary or 0), f"token {{}} of {name}.npy is out of range", start)
    return f"{len(arrays['tokens']):,} tokens below {manifest.rows.vocabulary:,}"


def check_windows(arrays: Rows, manifest: Manifest) -> str:
    block, stride = manifest.rows.block_size, manifest.stride
    if not block or not stride:
        raise Fault("the manifest lacks block_size or stride")
    count = (len(arrays["tokens"]) - block - 1) // stride + 1
    require_totals(manifest, unique_states=count, validation_states=max(len(arrays["val_tokens"]) - 1, 0) // block)
    return f"{block:,} tokens each, and {checking.check_once(arrays['schedule'], manifest)}"
