"""The rows of a Parquet, Arrow or Feather file, as plain Python values."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from cm6.errors import needing_extra

with needing_extra("text"):
    import pyarrow
    import pyarrow.parquet

DAMAGE = pyarrow.ArrowException, OSError, UnicodeDecodeError

_BUFFER, _ROWS = 1 << 20, 64
_FEATHER, _FIRST_FEATHER = b"ARROW1", b"FEA1"  # how such files begin. A stream of Arrow has no such mark


class Table:
    def __init__(self, path: Path) -> None:
        self.file = file = pyarrow.OSFile(str(path))
        start = file.read(len(_FEATHER))
        file.seek(0)
        if path.suffix.lower() == ".parquet":
            options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
            self._source = pyarrow.parquet.ParquetFile(file, **options)
            self.names: list[str] = self._source.schema_arrow.names
            return
        if start.startswith(_FIRST_FEATHER):
            from pyarrow import feather

            self._source = feather.read_table(file).to_reader()
        else:
            self._source = pyarrow.ipc.open_file(file) if start == _FEATHER else pyarrow.ipc.open_stream(file)
        self.names = self._source.schema.names

    def rows(self, read: Collection[str], sensed: Collection[str]) -> Iterator[dict[str, Any]]:
        """Of the columns `sensed`, a row says only whether it has a value, with True or None."""
        for batch in self._batches([*read, *sensed]):
            batch.validate(full=True)  # pyarrow trusts a file's offsets, and would read wherever they point.
            for start in range(0, len(batch), _ROWS):
                some = batch.slice(start, _ROWS)
                columns = {name: _in_python(some[name]) for name in read}
                columns |= {name: [bool(value) or None for value in some[name].to_pylist()] for name in sensed}
                yield from ({name: column[row] for name, column in columns.items()} for row in range(len(some)))

    def _batches(self, names: list[str]) -> Iterator[Any]:
        if isinstance(source := self._source, pyarrow.parquet.ParquetFile):
            return source.iter_batches(_ROWS, columns=names, use_threads=False)
        if isinstance(source, pyarrow.ipc.RecordBatchFileReader):
            source = map(source.get_batch, range(source.num_record_batches))
        return (batch.select(names) for batch in source)


def _in_python(column: Any) -> list[Any]:
    return list(map(_plain, (column.cast("string") if pyarrow.types.is_temporal(column.type) else column).to_pylist()))


def _plain(value: Any) -> Any:
    """Some programs store text as bytes, and a struct has a null for each key that only other rows have."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value
