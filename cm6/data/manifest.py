"""manifest.json: what a curriculum holds, the hash of each of its files, and whether it has passed the audit."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, ValidationError, model_serializer

from cm6.builtin import LAYOUTS
from cm6.config.values import first_mistake
from cm6.errors import UserError
from cm6.files import read_json, write_json
from cm6.upgrades import FIRST_CURRICULA, upgraded_manifest

FORMAT = "cm6-curriculum-v2"
MANIFEST = "manifest.json"
SCHEDULE = "schedule.bin"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TICKET = "ticket"  # the one array in the rows of a dataset: its side, an index and a showing
READY = "independently_reviewed_ready"
UNREVIEWED = "unreviewed"

_ALWAYS_WRITTEN = ("block_size", "alphabet", "stride", "reviewer")


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that a field for one kind of rows changes no other kind's manifest, nor the identity of its runs."""
        return {key: value for key, value in dump(self).items() if value is not None or key in _ALWAYS_WRITTEN}


class Dependency(_Part):
    path: str
    sha256: str


class Part(_Part):
    """Of a mix."""

    name: str
    path: str  # from the mix's folder
    sha256: dict[str, str]  # its files'


class ArrayFormat(_Part):
    dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128))$")]
    shape: tuple[int, ...]  # of one row


class TokenizerFormat(_Part):
    sha256: str  # of the curriculum's tokenizer.json
    pieces_sha256: str  # of what its ids mean
    end_token: int
    start_token: int | None = None  # if it puts one before each text
    config_sha256: str | None = None  # of the curriculum's tokenizer_config.json
    largest_token: int | None = None  # that the curriculum has
    # The day that a chat template was given for today's, if it asks. Of a mix, the latest.
    template_date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] | None = None

    def hashes(self) -> dict[str, str]:
        return {TOKENIZER: self.sha256} | ({TOKENIZER_CONFIG: self.config_sha256} if self.config_sha256 else {})


class RowFormat(_Part):
    """What a task is told of its data: named arrays, or tokens `x` with their targets `y`."""

    layout: str
    vocabulary: int | None = None
    block_size: int | None = None
    alphabet: str | None = None  # the character of each token, if they are characters
    tokenizer: TokenizerFormat | None = None
    arrays: dict[Annotated[str, Field(pattern=r"^[^/]+$")], ArrayFormat] | None = None
    extras: dict[str, ArrayFormat] | None = None  # beside `x` and `y`
    length: int | None = None  # of a dataset
    sample: str | None = None  # a hash of some of its items
    collated: bool | None = None  # true if the user gave a collate function
    batched: bool | None = None  # true if it is asked for whole batches, through `__getitems__`
    # Where a dataset's steps end: also at the end of each pass, or as its steps.npy lists them.
    steps: Literal["by pass", "listed"] | None = None
    validation_batch: int | None = None  # the batch size of its validation DataLoader

    def essentials(self) -> dict[str, Any]:
        """What the parts of a mix share. Of ready-made rows, the vocabulary is only their largest token."""
        own: dict[str, Any] = {"tokenizer": {"sha256", "config_sha256", "largest_token", "template_date"}}
        return self.model_dump(mode="json", exclude=own | ({} if self.block_size else {"vocabulary": True}))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one row, for each tensor of a batch."""
        return {name: form.shape for name, form in self._tensors().items()}

    @property
    def dtypes(self) -> dict[str, str]:
        """Such as `float32`, for each tensor of a batch."""
        return {name: form.dtype for name, form in self._tensors().items()}

    def _tensors(self) -> dict[str, ArrayFormat]:
        if self.length:
            return {TICKET: ArrayFormat(dtype="int64", shape=(3,))}
        x, y = (ArrayFormat(dtype="int64", shape=(size,)) for size in (self.inputs, self.targets))
        return self.arrays or {"x": x, "y": y} | (self.extras or {})

    @property
    def _slots(self) -> tuple[int, int, int]:
        return LAYOUTS[self.layout].slots or (self.block_size or 0, self.block_size or 1, self.vocabulary or 0)

    @property
    def inputs(self) -> int:
        return self._slots[0]

    @property
    def targets(self) -> int:
        """The places in `y`."""
        return self._slots[1]

    @property
    def classes(self) -> int:
        """That a target in `y` can be."""
        return self._slots[2]


class Manifest(_Part):
    model_config = ConfigDict(extra="allow")  # for the fields that its layout lists

    format: str = FORMAT
    rows: RowFormat
    schedule_entries: int
    schedule_sha256: str
    dependencies: list[Dependency]
    origin_files: list[str]
    preparation: dict[str, Any]  # the report of `prepare`
    readiness: str = UNREVIEWED
    reviewer: str | None = None

    seed: int
    shuffle: str
    unique_states: int
    decision_exposures: int
    prediction_targets: int
    schedule_bytes: int
    validation_states: int

    validation_in_training: str | None = None  # a bit for each validation row that is a state too, in base64

    # Each of these is for some curricula only.
    passes: float | None = None  # if not 1
    pass_entries: int | None = None  # of one whole pass, with `passes`
    most_showings: int | None = None  # of one state, with `passes` or `parts`
    stride: int | None = None  # between token windows
    parts: list[Part] | None = None
    stages: list[list[int]] | None = None  # a mix's entries, by stage and part
    input_slots: int | None = None
    unique_serialized_slots: int | None = None

    @property
    def entry_type(self) -> np.dtype[np.void]:
        return entry_type(wide=self.schedule_bytes == entry_type(wide=True).itemsize * self.schedule_entries)

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of every file but the manifest, by name. A part's files follow its number, as in `0/x.npy`."""
        own = {SCHEDULE: self.schedule_sha256} | {file.path: file.sha256 for file in self.dependencies}
        parts = enumerate(self.parts or ())
        return own | {f"{index}/{name}": sha256 for index, part in parts for name, sha256 in part.sha256.items()}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(
            f"{folder} is not a curriculum (a folder of prepared samples with their schedule): it has no {MANIFEST}. "
            "Make one with `cm6 prepare`."
        )
    fields = upgraded_manifest(read_json(path))
    if fields.get("format") not in (FORMAT, FIRST_CURRICULA):
        raise UserError(f"{path}: format is {fields.get('format')!r}, and this cm6 reads {FORMAT!r}. Prepare it again.")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        place, reason = first_mistake(error)
        raise UserError(f"{path}: {'.'.join(place)}: {reason}. Restore the file, or prepare it again.") from error
    if manifest.rows.layout not in LAYOUTS:
        raise UserError(
            f"{path}: this cm6 doesn't know the layout {manifest.rows.layout!r}. Use the version of cm6 that wrote it."
        )
    if unknown := set(manifest.model_extra or ()) - set(LAYOUTS[manifest.rows.layout].fields):
        raise UserError(f"{path}: {min(unknown)}: unknown key. Restore the file, or prepare it again.")
    for file in manifest.dependencies:
        if Path(file.path).name != file.path:
            raise UserError(f"{path}: dependencies: {file.path} is not a file of this folder. Prepare it again.")
    return manifest


def parts_of(folder: Path, manifest: Manifest) -> dict[str, tuple[Path, Manifest]]:
    """A mix's parts by name, each as it was when it was mixed."""
    parts = {}
    for part in manifest.parts or ():
        path = (folder.resolve() / part.path).resolve()
        if not (path / MANIFEST).is_file():
            raise UserError(f"The part {part.name} of {folder} is no longer in {path}. Move a mix with its parts.")
        parts[part.name] = path, read_manifest(path)
        if parts[part.name][1].hashes() != part.sha256:
            raise UserError(f"The part {path} has changed since {folder} was mixed. Restore it, or mix again.")
    return parts


def files_of(folder: Path, manifest: Manifest) -> dict[str, Path]:
    """Where each file of `hashes` lies."""
    parts = enumerate(parts_of(folder, manifest).values())
    theirs = {f"{index}/{name}": path for index, part in parts for name, path in files_of(*part).items()}
    return {name: theirs.get(name, folder / name) for name in manifest.hashes()}


def entry_type(wide: bool) -> np.dtype[np.void]:
    """Of schedule.bin, the only source of sample order. The counts of showings have the type of `ordinal`."""
    return np.dtype([("record", "<u8"), ("ordinal", "<i4" if wide else "u1"), ("tie", "<u2")])


ENTRY = entry_type(wide=False)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest.model_dump())
