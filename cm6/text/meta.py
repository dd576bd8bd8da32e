"""nanoGPT's meta.pkl: the size of a stream's vocabulary, and its characters."""

import operator
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from cm6.errors import UserError

META = "meta.pkl"


@dataclass(frozen=True)
class Meta:
    vocabulary: int | None = None
    alphabet: str | None = None  # Without it, `cm6 sample` can only print numbers.


class _PlainValues(pickle.Unpickler):
    """Loads dicts, numbers and strings. A pickle that names any class or function could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_meta(path: Path) -> Meta:
    if not path.exists():
        return Meta()
    try:
        with path.open("rb") as file:
            fields = _PlainValues(file).load()
        table = fields.get("itos", {})
        pieces = [table[token] for token in range(len(table))]
        if pieces and all(len(piece) == 1 for piece in pieces):
            return Meta(len(pieces), "".join(pieces))
        return Meta(operator.index(fields.get("vocab_size") or len(pieces)) or None)
    except Exception as error:  # A damaged pickle can surface as nearly any type.
        raise UserError(
            f"{path} is not a plain table of characters: {error}. "
            "Write it again as a dict of plain values, with vocab_size, itos or both."
        ) from error
