"""`cm6 prepare text` and `cm6 prepare chat`: files, through a tokenizer, as a curriculum of windows or of sequences."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.data.manifest import TOKENIZER, TOKENIZER_CONFIG, RowFormat, TokenizerFormat
from cm6.data.opening import open_curriculum
from cm6.data.writer import write_arrays
from cm6.errors import UserError, whole
from cm6.files import atomic_folder, sha256_file, write_bytes
from cm6.parallel import worker_processes
from cm6.text import sequences, windows
from cm6.text.chat import Chat
from cm6.text.cutting import Cutting
from cm6.text.documents import Reader, field_pair
from cm6.text.encoding import TRAINED, Batch, Encoding, Piece, encode_conversations, encode_texts, encoded
from cm6.text.notes import Note, Tally
from cm6.text.published import codec_of, published_tokenizer, tokenizer_files
from cm6.text.records import Files
from cm6.text.subwords import Subwords, pieces_sha256
from cm6.types import Array, Report, Rows

Location = Path | str


def prepare_text(
    sources: Sequence[Location],
    out: Location,
    tokenizer: Location,
    block_size: int,
    field: str = "text",
    id_field: str | None = None,
    end_token: str | None = None,
    validation_share: float | None = None,
    stride: int | None = None,
    order: str = "permuted",
    seed: int = windows.DEFAULT_SEED,
    workers: int | None = None,
    passes: float = 1,
    separate: bool = False,
) -> Report:
    """`tokenizer` is a name on the hub, a folder or a tokenizer.json."""
    if separate and (stride is not None or block_size in (1, 2)):
        raise UserError("--separate takes no --stride, and needs a --block-size of 3 or more.")
    work = _Work.of(sources, Cutting.checked(block_size, stride, order, seed, passes), validation_share, workers)
    with atomic_folder(Path(out)) as folder:
        codec = codec_of(_store_tokenizer(str(tokenizer), folder), end_token)
        names = {
            f"{name}_token": codec.name_of(token)
            for name in ("start", "end")
            if (token := getattr(codec, name)) is not None
        }
        # In a stream, an end token that is the start token too already stands before the next document.
        opening = [] if codec.start is None or (codec.start == codec.end and not separate) else [codec.start]
        marks = [name for name in {*names.values(), "<|endoftext|>"} if name[0] + name[-1] in ("<>", "[]")]
        reader = Reader(work.files, field, id_field, separators=sorted(marks))
        encode = partial(encode_texts, folder, names["end_token"], opening)
        return work.write(folder, reader, codec, encode, separate) | names


def prepare_chat(
    sources: Sequence[Location],
    out: Location,
    tokenizer: Location,
    block_size: int,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    id_field: str | None = None,
    validation_share: float | None = None,
    order: str = "permuted",
    seed: int = windows.DEFAULT_SEED,
    workers: int | None = None,
    passes: float = 1,
    date: str | None = None,
) -> Report:
    """`date`, such as 2025-01-31, is what a template that writes the date gets. By default it is today's."""
    work = _Work.of(sources, Cutting.checked(block_size, None, order, seed, passes), validation_share, workers)
    reader = Reader(work.files, id_field=id_field, chat="always", pair=field_pair(prompt_field, completion_field))
    with atomic_folder(Path(out)) as folder:
        stored = _store_tokenizer(str(tokenizer), folder)
        chat = Chat(stored, date)
        closer = next(iter(chat.closers))
        encode = partial(encode_conversations, folder, chat.date, work.cutting.block_size)
        codec = codec_of(stored, stored.eos_token or closer)
        report = work.write(folder, reader, codec, encode, separate=True, date=chat.date)
        report |= {"template_date": chat.date, "unread_fields": reader.tally.unread_fields()}
        return report | {"example": open_curriculum(folder).describe(0, 0)["text"]}


def _store_tokenizer(name: str, folder: Path) -> Any:
    if (tokenizer := published_tokenizer(name)) is None:
        raise UserError(
            f"--tokenizer: {name} has no {TOKENIZER}, or the hub can't be reached. "
            "Give a folder from AutoTokenizer's save_pretrained, or the tokenizer.json itself."
        )
    for file, content in tokenizer_files(tokenizer).items():
        write_bytes(folder / file, content)
    return tokenizer


@dataclass(frozen=True)
class _Work:
    files: Files
    cutting: Cutting
    share: float  # for validation
    workers: int | None

    @classmethod
    def of(cls, sources: Sequence[Location], cutting: Cutting, share: float | None, workers: int | None) -> "_Work":
        if not 0 <= (share or 0) < 1:
            raise UserError("--validation-share must be at least 0 and less than 1.")
        files = Files([Path(source) for source in sources], splits=True)
        share = windows.DEFAULT_VALIDATION_SHARE * (not files.held_out) if share is None else float(share)
        return cls(files, cutting, share, None if workers is None else whole("--workers", workers, 1024, least=1))

    def write(
        self, folder: Path, reader: Reader, codec: Subwords, encode: Encoding, separate: bool, date: str | None = None
    ) -> Report:
        size, block = whole("The tokenizer's vocabulary", codec.size, windows.MAX_VOCABULARY), self.cutting.block_size
        sides = [_Side(prefix, codec, block if separate else None) for prefix in windows.SIDES]
        with worker_processes(self.workers) as pool:
            write_arrays(folder, self._chunks(encoded(reader, pool, encode), sides, reader.tally))
        (ours, theirs), what = (
            (side.counts for side in sides),
            "conversations" if reader.chat == "always" else "documents",
        )
        counts = {what: ours["documents"], f"validation_{what}": theirs["documents"], f"empty_{what}": reader.empty}
        if reader.chat == "always":
            counts["excluded_conversations"] = reader.tally.count("marked_record")
            counts["too_long_conversations"] = (ours + theirs)["too_long"]
        notes = reader.tally.notes(what.removesuffix("s"))
        counts |= {"tokens": ours["tokens"], "validation_tokens": theirs["tokens"]}
        counts |= {} if codec.unknown is None else {"unknown_tokens": (ours + theirs)["unknowns"]}
        if separate:
            if not ours["states"]:
                found = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
                advice = [note["text"] for note in notes if note["kind"] == "marked_record"]
                advice = advice or ["See --block-size and --validation-share."]
                raise UserError(f"Nothing is left to train on: {found or 'no record'}. {' '.join(advice)}")
            counts |= {"trained_tokens": ours["targets"], "validation_states": theirs["states"]}
            ids = windows.window_order(ours["states"], self.cutting.order, self.cutting.seed)
        else:
            held_out = f", less the {theirs['documents']:,} document(s) of --validation-share,"
            self.cutting.require_a_window(f"The text{held_out if theirs['documents'] else ''}", ours["tokens"])
            ids = self.cutting.ordered(ours["tokens"])
        form = TokenizerFormat(
            sha256=sha256_file(folder / TOKENIZER),
            config_sha256=sha256_file(folder / TOKENIZER_CONFIG),
            pieces_sha256=pieces_sha256(codec.tokenizer),
            end_token=codec.end,
            start_token=codec.start,
            largest_token=max(side.largest for side in sides),
            template_date=date,
        )
        layout, extras = (sequences.LAYOUT, sequences.EXTRAS) if separate else (windows.TEXT_LAYOUT, None)
        rows = RowFormat(layout=layout, vocabulary=size, block_size=block, tokenizer=form, extras=extras)
        stored = {"validation_share": self.share} | ({"notes": notes} if notes else {})
        report = self.cutting.finish(folder, rows, ids, self.files.names, counts, stored) | {"notes": notes}
        held = [self.files.names[index] for index in sorted(self.files.held_out)]
        return report | {"files": self.files.names, "validation_files": held, "passed_over": self.files.passed_over}

    def _chunks(self, batches: Iterable[Batch], sides: list["_Side"], tally: Tally) -> Iterator[Rows]:
        """The text alone decides a document's side, so its repeats share one, in this curriculum and in any other."""
        held_out: set[int] = set()
        for batch in batches:
            for piece, tokens, notes in batch:
                if (document := piece.document).file in self.files.held_out:
                    held_out.add(document.hash)
                elif document.hash in held_out:  # The validation files have it, and were read first.
                    tally.add([Note("in_validation")] if piece.last else [], document.name)
                    continue
                sides[document.hash in held_out or document.hash < self.share * 2**64].add(piece, tokens)
                if piece.last and len(tokens):
                    tally.add(document.notes | notes, document.name)
            yield sides[0].take() | sides[1].take()


class _Side:
    """Training or validation: its totals, and what is still to be written. With a `block`, it is cut into sequences."""

    def __init__(self, prefix: str, codec: Subwords, block: int | None) -> None:
        self.counts, self.largest = Counter[str](), 0
        self._prefix, self._codec, self._block = prefix, codec, block
        self._first = 0  # token of the document at hand
        self._begin()

    def _begin(self) -> None:
        self._tokens, self._names = [np.empty(0, np.uint32)], bytearray()
        self._documents: list[tuple[int, ...]] = []
        self._sequences: list[tuple[int, int]] = []

    def add(self, piece: Piece, tokens: Array) -> None:
        counts, document = self.counts, piece.document
        if document.is_chat and not len(tokens):
            counts["too_long"] += 1
            return
        if counts["tokens"] == self._first:
            tokens[:1] &= ~TRAINED  # Nothing predicts it.
        self._tokens.append(tokens)
        counts["tokens"] += len(tokens)
        if piece.last:
            self._names += (name := document.name.encode())
            counts.update(documents=1, name_bytes=len(name))
            hashes = windows.name_hash(name), document.hash
            self._documents.append((counts["tokens"], counts["name_bytes"], *hashes, document.file, document.line))
            if document.is_chat:
                self._sequences.append((counts["tokens"], int(np.count_nonzero(tokens & TRAINED))))
            elif self._block:
                self._cut(self._block, counts["tokens"])
            self._first = counts["tokens"]

    def _cut(self, block: int, end: int) -> None:
        """A later state leaves room for what leads it in."""
        ends = [*range(self._first + block, end, block - 1 - (self._codec.start is not None)), end]
        self._sequences += zip(ends, np.diff([self._first + 1, *ends]).tolist(), strict=True)

    def take(self) -> Rows:
        marked, cuts = np.concatenate(self._tokens), np.array(self._sequences, sequences.SEQUENCE)
        tokens = (marked & ~TRAINED).astype(windows.token_type(self._codec.size))
        arrays = {"tokens": tokens, "documents": np.array(self._documents, windows.DOCUMENT)}
        arrays["names"] = np.frombuffer(self._names, np.uint8)
        arrays |= {"trained": marked >= TRAINED, "sequences": cuts} if self._block else {}
        unknowns = int(np.count_nonzero(tokens == self._codec.unknown)) if self._codec.unknown is not None else 0
        self.counts.update(unknowns=unknowns, states=len(cuts), targets=int(cuts["targets"].sum()))
        self.largest = max(self.largest, int(tokens.max(initial=0)))
        self._begin()
        return {self._prefix + name: array for name, array in arrays.items()}
