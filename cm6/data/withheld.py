"""`train.without`: the list of states that a run withholds."""

import csv
import hashlib
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.items import names_agree
from cm6.errors import UserError
from cm6.types import Array

_COMMENT = re.compile(r"sep=|\s*#(?!N/A|NV\b|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #REF!
_MEANING = re.compile(rb"\bids(?:-[0-9a-f]{12}){1,2}\b")


def read_ids(path: Path) -> Array:
    """Ids one to a line, or the `state` column of a table. They come back sorted, each once."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text. Save it as UTF-8, such as with a spreadsheet's 'CSV UTF-8'."
        ) from error
    ids: list[int] = []
    column, delimiter = None, ","
    for number, line in enumerate(lines, 1):
        if not line.strip(' \t,;"') or _COMMENT.match(line):
            continue
        if column is None and not ids and "state" in re.split(r'[\s,;"]+', line.lower()):
            delimiter = next((sign for sign in "\t;" if sign in line), ",")
            names = [name.lower() for name in _cells(line, delimiter)]
            column = names.index("state") if "state" in names else None
            if column is not None:
                continue
        cells = _cells(line.rstrip(" \t,;") if column is None else line, delimiter)
        text = ",".join(cells) if column is None else "".join(cells[column : column + 1])
        # Not 1.000 or 1,000, which a spreadsheet may mean as a thousand or as one.
        if not (found := re.fullmatch(r"([0-9]{1,18})(\.00?)?", text)):
            raise UserError(
                f"{path}, line {number}: {text!r:.40} is not a sample id. Give plain whole numbers, one to a line, or "
                "a table whose first line names the column `state`, as from `cm6 trace --csv`."
            )
        ids.append(int(found[1]))
    return np.unique(np.array(ids, np.int64))


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))]


def ids_text(ids: Array) -> bytes:
    return "".join(f"{state}\n" for state in ids.tolist()).encode()


def ids_sha256(ids: Array | None) -> str | None:
    return None if ids is None else hashlib.sha256(ids_text(ids)).hexdigest()


def named_parts(curriculum: Curriculum) -> dict[str, Curriculum]:
    """Each by a name for what its ids mean: its rows, and their place in a mix."""
    parts = {}
    for first, leaf in curriculum.leaves():
        shape = first, leaf.states, leaf.manifest.rows.block_size, leaf.manifest.stride
        files = sorted(file.sha256 for file in leaf.manifest.dependencies)
        name = leaf.meaning_of_ids() or f"{hashlib.sha256(repr((shape, files)).encode()).hexdigest():.12}"
        parts[f"ids-{name}"] = leaf
    return parts


def meanings(curriculum: Curriculum, ids: Array) -> Array:
    """The name of each one's part, as in a list's column `curriculum`."""
    firsts = [first for first, _ in curriculum.leaves()]
    return np.array(list(named_parts(curriculum)), object)[np.searchsorted(firsts, ids, "right") - 1]


def meanings_in(path: Path) -> set[str]:
    return {name.decode() for name in _MEANING.findall(path.read_bytes().lower())}


def check_meaning(curriculum: Curriculum, meant: Iterable[str], where: object) -> None:
    own = named_parts(curriculum)
    if all(any(names_agree(name, one) for one in own) for name in set(meant)):
        return
    if curriculum.manifest.rows.length:
        raise UserError(
            f"{where} is a list for another dataset: the items of this one differ, so its ids may mean other samples. "
            "Trace a run on this dataset. If you know that the samples have kept their indexes, as when only a "
            "transform or a label has changed, delete the list's column `curriculum`."
        )
    raise UserError(
        f"{where} is a list for another curriculum: in {curriculum.folder}, its ids mean other samples. Make the list "
        "by tracing a run of this curriculum. A new mix keeps the ids of an older mix if it names the older mix's "
        "parts first, in the same order."
    )


def withholding(
    curriculum: Curriculum, ids: Array | None, first_entry: int = 0, where: object = "train.without"
) -> Curriculum:
    if ids is not None and len(ids) and ids[-1] >= curriculum.states:
        raise UserError(
            f"{where} has the id {ids[-1]}, and the curriculum's last sample id is {curriculum.states - 1}."
        )
    if ids is not None and len(ids) == curriculum.states:
        raise UserError(f"{where} lists every sample of the curriculum, which leaves nothing to train on.")
    return replace(curriculum, withheld=ids, withheld_from=first_entry)
