"""How a stream is cut into windows and ordered, whichever command has made it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cm6.audit.finishing import pass_audit
from cm6.data.manifest import RowFormat
from cm6.data.overlap import note_overlap
from cm6.data.writer import seal
from cm6.errors import UserError
from cm6.text import limits, windows
from cm6.types import Array


@dataclass(frozen=True)
class Cutting:
    block_size: int
    stride: int
    order: str
    seed: int

    @classmethod
    def checked(cls, block_size: int, stride: int | None, order: str, seed: int) -> Self:
        block_size = limits.whole("--block-size", block_size, 1, limits.MAX_BLOCK_SIZE)
        stride = block_size if stride is None else limits.whole("--stride", stride, 1, limits.MAX_STRIDE)
        if order not in windows.ORDERS:
            raise UserError(f"--order must be {' or '.join(windows.ORDERS)}.")
        return cls(block_size, stride, order, limits.whole("--seed", seed, 0, 2**32 - 1))

    def require_a_window(self, name: str, tokens: int) -> None:
        if tokens <= self.block_size:
            raise UserError(
                f"{name} has {tokens:,} tokens, and one window needs {self.block_size + 1:,}. "
                "Give more, or lower --block-size."
            )

    def ordered(self, tokens: int) -> Array:
        count = windows.window_count(tokens, self.block_size, self.stride)
        if count > limits.MAX_WINDOWS:
            raise UserError(f"That makes {count:,} windows, and the most is {limits.MAX_WINDOWS:,}. Raise --stride.")
        return windows.window_order(count, self.order, self.seed)

    def finish(
        self, folder: Path, rows: RowFormat, ids: Array, files: list[str], report: dict[str, Any], more: dict[str, Any]
    ) -> dict[str, Any]:
        """Seal and audit a folder of streams. `report` has their lengths, and `more` goes into the manifest alone."""
        count, held_out = len(ids), windows.window_count(report["validation_tokens"], self.block_size, self.block_size)
        report = report | {"vocabulary": rows.vocabulary, "states": count}
        report |= {"validation_states": held_out, "schedule_entries": count}
        summary = {"unique_states": count, "seed": self.seed, "shuffle": self.order, "stride": self.stride}
        # The format counts windows as ordinary states of one source.
        summary |= {"theory_layout": "none", "theory_states": 0, "ordinary_positions_per_source": count}
        seal(folder, rows, windows.entries_for(ids), files, report | more, summary)
        pass_audit(folder)
        return report | note_overlap(folder)
