"""How a stream is cut into windows and ordered, whichever command has made it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cm6.audit.review import pass_audit
from cm6.data.manifest import RowFormat
from cm6.data.passes import check_passes
from cm6.data.writer import entries_for, note_overlap, seal
from cm6.errors import UserError, whole
from cm6.text import windows
from cm6.types import Array

_MOST_WINDOWS = 2**32


@dataclass(frozen=True)
class Cutting:
    block_size: int
    stride: int
    order: str
    seed: int
    passes: float

    @classmethod
    def checked(cls, block_size: int, stride: int | None, order: str, seed: int, passes: float) -> Self:
        check_passes(passes)
        block_size = whole("--block-size", block_size, 2**24, least=1)
        stride = block_size if stride is None else whole("--stride", stride, 2**32, least=1)
        if order not in windows.ORDERS:
            raise UserError(f"--order must be {' or '.join(windows.ORDERS)}.")
        return cls(block_size, stride, order, whole("--seed", seed, 2**32 - 1), passes)

    def require_a_window(self, name: str, tokens: int) -> None:
        if tokens <= self.block_size:
            raise UserError(
                f"{name} has {tokens:,} tokens, and one window needs {self.block_size + 1:,}. "
                "Give more text, or lower --block-size."
            )

    def ordered(self, tokens: int) -> Array:
        count = windows.window_count(tokens, self.block_size, self.stride)
        if count > _MOST_WINDOWS:
            raise UserError(f"The input makes {count:,} windows, and the most is {_MOST_WINDOWS:,}. Raise --stride.")
        return windows.window_order(count, self.order, self.seed)

    def finish(
        self, folder: Path, rows: RowFormat, ids: Array, files: list[str], report: dict[str, Any], more: dict[str, Any]
    ) -> dict[str, Any]:
        """Seal and audit a folder of streams. `report` has their lengths, and `more` goes into the manifest alone."""
        held_out = windows.window_count(report["validation_tokens"], self.block_size, self.block_size)
        held_out, stride = (report["validation_states"], None) if rows.extras else (held_out, self.stride)
        sealed = report | more | {"vocabulary": rows.vocabulary, "states": len(ids), "validation_states": held_out}
        fields = {"origin_files": files, "seed": self.seed, "shuffle": self.order, "stride": stride}
        seal(folder, rows, entries_for(len(ids), ids.take), sealed, self.passes, **fields)
        pass_audit(folder)
        covered = self.block_size + 1 + (len(ids) - 1) * min(self.stride, self.block_size + 1)
        left = {} if rows.extras else {"tokens_in_no_window": report["tokens"] - covered}
        return {name: value for name, value in sealed.items() if name not in more} | left | note_overlap(folder)
