"""The checks of a curriculum of token windows or of sequences."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.audit import checking
from cm6.audit.checking import Fault, NamedCheck, chunks, first_pass, forbid, load_array, read_chunks, require_totals
from cm6.data.manifest import Manifest
from cm6.types import Array

_SIDES = "", "val_"
_SEQUENCE = np.dtype({"names": ["end", "targets"], "formats": ["<u8", "<u4"]})
_DOCUMENT = np.dtype(
    {
        "names": ["end", "name_end", "name_hash", "text_hash", "file", "line"],
        "formats": ["<u8", "<u8", "<u8", "<u8", "<u4", "<u8"],
    }
)


def checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield "tokens", partial(_check_tokens, folder, manifest)
    yield "windows", partial(_check_windows, folder, manifest)
    yield "mixing", lambda: checking.check_mixing(first_pass(folder, manifest), manifest)


def corpus_checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield from checks(folder, manifest, full, workers)
    yield "documents", partial(_check_documents, folder, manifest, _check_end_tokens)


def sequence_checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield "tokens", partial(_check_tokens, folder, manifest)
    yield "sequences", partial(_check_documents, folder, manifest, _check_sequences)
    yield from checking.order_checks(folder, manifest, full, workers)


def _tokens(folder: Path, manifest: Manifest, side: str) -> Array:
    return load_array(folder, manifest, f"{side}tokens", "<u4" if (manifest.rows.vocabulary or 0) > 65_536 else "<u2")


def _check_documents(folder: Path, manifest: Manifest, check_ends: Callable[[Path, Manifest, str, Array], None]) -> str:
    tokenizer, tables = manifest.rows.tokenizer, []
    if tokenizer is None or not tokenizer.hashes().items() <= manifest.hashes().items():
        raise Fault("tokenizer.json is not the tokenizer that the manifest's rows name")
    for side in _SIDES:
        tables.append(table := load_array(folder, manifest, f"{side}documents", _DOCUMENT))
        check_ends(folder, manifest, side, table["end"])
        names, what = load_array(folder, manifest, f"{side}names", "u1"), f"document {{}} of {side}documents.npy"
        totals = (table["end"][-1], table["name_end"][-1]) if len(table) else (0, 0)
        if totals != (len(_tokens(folder, manifest, side)), len(names)):
            raise Fault(f"{side}documents.npy doesn't cover the tokens and the names exactly")
        forbid(table["name_end"][1:] <= table["name_end"][:-1], f"{what} has no name", 1)
        forbid(table["file"] >= len(manifest.origin_files), f"{what} names no file")
    for part in chunks(len(tables[0])):
        held_out = np.isin(tables[0]["text_hash"][part], tables[1]["text_hash"])
        forbid(held_out, "document {} is in validation too", part.start)
    return f"{len(tables[0]):,}, and {len(tables[1]):,} others for validation"


def _check_end_tokens(folder: Path, manifest: Manifest, side: str, ends: Array) -> None:
    done, end_token = 0, manifest.rows.tokenizer and manifest.rows.tokenizer.end_token
    for start, chunk in read_chunks(_tokens(folder, manifest, side)):
        found = start + 1 + np.flatnonzero(chunk == end_token)
        listed = ends[done : done + len(found)]
        what = f"document {{}} of {side}documents.npy doesn't end at its first end token"
        forbid(listed != found[: len(listed)], what, done)
        done += len(found)
    if done != len(ends):
        raise Fault(f"{side}documents.npy doesn't cover the tokens exactly")


def _check_sequences(folder: Path, manifest: Manifest, side: str, document_ends: Array) -> None:
    trained = load_array(folder, manifest, f"{side}trained", bool, len(_tokens(folder, manifest, side)))
    states = manifest.validation_states if side else manifest.unique_states
    table, what = (
        load_array(folder, manifest, f"{side}sequences", _SEQUENCE, states),
        f"sample {{}} of {side}sequences.npy",
    )
    edges, counted, total = np.append(0, table["end"].astype(np.int64)), np.zeros(states + 1, np.int64), 0
    forbid(np.diff(edges) < 1, f"{what} is empty")
    if edges[-1] != len(trained) or not np.isin(document_ends, edges).all():
        raise Fault(f"{side}sequences.npy doesn't cover each document exactly")
    goes_on = ~np.isin(edges[:-1], np.append(0, document_ends))
    lead = 1 if manifest.rows.tokenizer and manifest.rows.tokenizer.start_token is None else 2
    forbid(np.diff(edges) + lead * goes_on > manifest.rows.inputs, f"{what} is longer than the block")
    for start, chunk in read_chunks(trained):
        first, stop = edges.searchsorted([start, start + len(chunk)])
        forbid(chunk[edges[first:stop] - start] != goes_on[first:stop], f"{what} opens with a wrong mark", first)
        sums = total + np.append(0, chunk.cumsum())
        counted[first:stop], total = sums[edges[first:stop] - start], sums[-1]
    counted[-1] = total
    forbid(np.diff(counted) != table["targets"], f"{what} has a different number of trained tokens than its table says")


def _check_tokens(folder: Path, manifest: Manifest) -> str:
    rows = manifest.rows
    largest = min((rows.tokenizer and rows.tokenizer.largest_token) or rows.classes, rows.classes - 1)
    for side in _SIDES:
        for start, chunk in read_chunks(_tokens(folder, manifest, side)):
            forbid(chunk > largest, f"token {{}} of {side}tokens.npy is out of range", start)
    return f"{len(_tokens(folder, manifest, '')):,} tokens below {rows.classes:,}"


def _check_windows(folder: Path, manifest: Manifest) -> str:
    block, stride = manifest.rows.block_size, manifest.stride
    if not block or not stride:
        raise Fault("the manifest lacks block_size or stride")
    tokens, held_out = (len(_tokens(folder, manifest, side)) for side in _SIDES)
    count = (tokens - block - 1) // stride + 1
    require_totals(manifest, unique_states=count, validation_states=max(held_out - 1, 0) // block)
    return f"{block:,} tokens each, and {checking.check_once(first_pass(folder, manifest), manifest)}"
