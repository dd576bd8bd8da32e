"""manifest.json: what a curriculum holds, the hash of each of its files, and whether it has passed the audit."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from cm6.chess.rows import INPUT_SLOTS, NO_PROMOTION, TARGET_CLASSES, TARGETS
from cm6.errors import UserError
from cm6.files import read_json, write_json

FORMAT = "cm6-curriculum-v1"
MANIFEST = "manifest.json"
SCHEDULE = "schedule.bin"
READY = "independently_reviewed_ready"
UNREVIEWED = "unreviewed"


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Dependency(_Part):
    path: str
    sha256: str


class RowFormat(_Part):
    """What the trainer must know about the rows: decisions, or with a block size, windows of tokens."""

    layout: str
    vocabulary: int
    block_size: int | None = None
    alphabet: str | None = None  # the character of each token, if they are characters

    @property
    def inputs(self) -> int:
        return self.block_size or INPUT_SLOTS

    @property
    def targets(self) -> int:
        """The outputs at the last so many inputs predict them."""
        return self.block_size or TARGETS

    @property
    def classes(self) -> int:
        return self.vocabulary if self.block_size else TARGET_CLASSES

    @property
    def target_range(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For each target, or for all alike, its lowest value and the first past its highest."""
        return ((0,), (self.vocabulary,)) if self.block_size else ((0, 0, NO_PROMOTION), (64, 64, TARGET_CLASSES))

    def text_of(self, tokens: list[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens) if self.alphabet else " ".join(map(str, tokens))


class Manifest(_Part):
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
    theory_layout: str
    shuffle: str = "affine"
    stride: int | None = None  # between token windows
    unique_states: int
    ordinary_positions_per_source: int
    theory_states: int
    decision_exposures: int
    prediction_targets: int
    input_slots: int
    unique_serialized_slots: int
    schedule_bytes: int
    validation_states: int

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of every file but the manifest, by name."""
        return {SCHEDULE: self.schedule_sha256} | {file.path: file.sha256 for file in self.dependencies}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} is not a curriculum: it has no {MANIFEST}. Make one with `cm6 prepare`.")
    fields = read_json(path)
    if fields.get("format") != FORMAT:
        raise UserError(f"{path}: format is {fields.get('format')!r}, and this cm6 reads {FORMAT!r}. Prepare it again.")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise UserError(f"{path}: {field}: {first['msg']}. Restore the file, or prepare it again.") from error
    for file in manifest.dependencies:
        if Path(file.path).name != file.path:
            raise UserError(f"{path}: dependencies: {file.path} is not a file of this folder. Prepare it again.")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest.model_dump())
