"""`cm6 eval --documents`: a model's loss on each of some documents, and whether its training had them."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.report.page import Page, Part, heading, line_plot
from cm6.report.trace import past_notes
from cm6.store.folder import RunFolder, home_of
from cm6.store.record import open_record
from cm6.tables import Table
from cm6.task import Task
from cm6.text.chat import Chat
from cm6.text.chat.dates import Dated
from cm6.text.codec import Codec
from cm6.text.documents import Reader, field_pair
from cm6.text.finding import Sought, meetings, was_seen
from cm6.text.language import Language
from cm6.text.records import Files
from cm6.text.sequences import LAYOUT, UNTRAINED
from cm6.text.windows import require_text
from cm6.types import Array, Report, Rows

_LONGEST, _MOST_CHARACTERS = 5_000_000, 200_000_000  # in one document, and in all
_BATCH_LOGITS, _BATCH_TOKENS = 1 << 25, 1 << 13

_MOST_LINES = 12
_MEASURES = "loss", "perplexity", "bits per byte"


@dataclass(frozen=True)
class Text:
    about: dict[str, Any]
    sought: Sought
    tokens: Array  # after the token that a text follows
    targets: Array  # the tokens after the first, or UNTRAINED for one that isn't scored


def score_documents(
    trained: Trained,
    documents: Sequence[Path],
    field: str = "text",
    id_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    every_checkpoint: bool = False,
    by_token: bool = False,
) -> Report:
    language, run, form = Language(trained), RunFolder(home_of(trained.model)), trained.weights.rows
    reader = Reader(Files(documents), field, id_field, pair=field_pair(prompt_field, completion_field))
    texts, codec = read_texts(reader, language), language.codec
    record = open_record(run.path, trained.data) if run.status.exists() and form.block_size else None
    met, past = meetings([text.sought for text in texts], record)
    rows: list[dict[str, Any]] = [text.about | own | {"scores": []} for text, own in zip(texts, met, strict=True)]
    overall = []
    for model in trained.at_each_checkpoint() if every_checkpoint else [trained]:
        task = language.task if model is trained else model.built()
        step, losses = model.weights.step, _losses(task, texts, language.block, codec)
        overall.append({"step": step} | _measures(np.concatenate(losses), sum(row["bytes"] for row in rows)))
        for row, own in zip(rows, losses, strict=True):
            row["scores"].append({"step": step, "seen": was_seen(row, step)} | _measures(own, row["bytes"]))
            row["scores"][-1] |= {"token_losses": own.tolist()} if by_token else {}
    for row, text in zip(rows, texts, strict=True):
        row |= {name: value for name, value in row["scores"][-1].items() if name != "step"}
        row |= {"token_texts": [codec.decode([one]) for one in text.targets.tolist() if one >= 0]} if by_token else {}
    report = overall[-1] | {"scores": overall, "documents": rows, "empty_documents": reader.empty}
    return trained.about() | past | report | {"notes": reader.tally.notes("conversation")}


def read_texts(reader: Reader, language: Language) -> list[Text]:
    """After training on sequences, a record that has both a text and a conversation is the second."""
    texts, left, codec, rows = [], _MOST_CHARACTERS, language.codec, language.trained.weights.rows
    if rows.block_size:
        require_text(rows, "--documents")
    reader.chat = "if it can" if rows.layout == LAYOUT and reader.field == "text" else "if no text"
    chat = cache(lambda: Chat.as_trained(language.tokenizer, rows))
    for document in reader:
        text, what = "", f"The document {document.name!r:.80}"
        for part in document.parts:
            text, left = text + part, left - len(part)
            if len(text) > _LONGEST or left < 0:
                raise UserError(
                    f"{what} is over the limits of `cm6 eval`: {_LONGEST:,} characters in one document, "
                    f"and {_MOST_CHARACTERS:,} in all. Give less text."
                )
        if document.is_chat:
            found = chat().encoded(json.loads(text))
            assert found
            sought, tokens, scored = Sought(found.draft.text, True, Dated.of(found.draft)), found.tokens, found.trained
            reader.tally.add(document.notes | found.notes, document.name)
            size = len(codec.decode(tokens[scored].tolist()).encode())
        else:
            tokens, size = np.array([codec.opening, *codec.encode(text, what)]), len(text.encode())
            sought, scored = Sought(text), np.arange(len(tokens)) > 0
        if not scored.any():
            reader.empty += 1
            continue
        about = {"id": document.name, "file": reader.files.names[document.file], "line": document.line}
        unknown = sum(token == codec.unknown for token in tokens[1:].tolist())
        about |= {"tokens": int(scored.sum()), "unknown_tokens": unknown, "bytes": size}
        targets = np.where(scored, tokens, UNTRAINED)[1:]
        texts.append(Text(about, sought, tokens, targets))
    if not texts:
        why = "".join(f" {note['text']}" for note in reader.tally.notes("conversation"))
        raise UserError(f"--documents has no document with any text to score.{why}")
    return texts


def _windows(targets: int, block: int) -> Iterator[tuple[int, int, int]]:
    """Each one's first input, first new target and end. Later ones overlap by half, so that a target has context."""
    done = 0
    while done < targets:
        stop = min(targets, done + ((block + 1) // 2 if done else block))
        yield max(0, stop - block), done, stop
        done = stop


def window_batches(texts: Sequence[Text], block: int, codec: Codec) -> Iterator[tuple[Sequence[tuple[int, ...]], Rows]]:
    """Each with its rows' texts and windows. Padding comes last, where a causal model can't see it."""
    windows = [(index, *window) for index, text in enumerate(texts) for window in _windows(len(text.targets), block)]
    windows.sort(key=lambda window: window[3] - window[1])
    budget = min(_BATCH_TOKENS, _BATCH_LOGITS // codec.size)
    with tqdm(desc="scoring", total=len(windows), unit=" windows", disable=None, delay=2, leave=False) as bar:
        while windows:
            length = windows[-1][3] - windows[-1][1]
            batch = [windows.pop() for _ in range(min(len(windows), max(1, budget // length)))]
            x, y = np.zeros((len(batch), length), np.int64), np.full((len(batch), length), UNTRAINED)
            for row, (index, start, new, stop) in enumerate(batch):
                x[row, : stop - start] = texts[index].tokens[start:stop]
                y[row, new - start : stop - start] = texts[index].targets[new:stop]
                if start and length > 1 and codec.start is not None:
                    x[row, 0] = codec.start
            yield batch, {"x": x, "y": y}
            bar.update(len(batch))


def on_device(rows: Rows, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in rows.items()}


def token_losses(task: Task, batch: dict[str, Tensor]) -> Tensor:
    """0 where there is no target. A task that doesn't derive from `hf` need not know of such places."""
    if own := getattr(task, "token_losses", None):
        return own(batch)
    answer = task(batch | {"y": batch["y"].clamp(min=0)})
    if (loss_BT := getattr(answer, "loss", answer)).shape != batch["y"].shape:
        raise UserError("--documents needs a task that gives a loss for each token. Use --rows for this task.")
    return loss_BT * (batch["y"] >= 0)


@torch.no_grad()
def _losses(task: Task, texts: Sequence[Text], block: int, codec: Codec) -> list[Array]:
    """Of each token that is scored."""
    losses = [np.empty(len(text.targets), np.float32) for text in texts]
    for batch, rows in window_batches(texts, block, codec):
        for row, (index, start, new, stop) in zip(
            token_losses(task, on_device(rows, next(task.parameters()).device)).cpu().numpy(), batch, strict=True
        ):
            losses[index][new:stop] = row[new - start : stop - start]
    return [own[text.targets >= 0] for own, text in zip(losses, texts, strict=True)]


def _measures(losses: Array, size: int) -> dict[str, float]:
    total = float(losses.sum(dtype=np.float64))
    loss = total / len(losses)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_byte": total / math.log(2) / size}


def _figures(score: dict[str, Any]) -> tuple[str, ...]:
    return f"{score['loss']:.4f}", f"{score['perplexity']:.5g}", f"{score['bits_per_byte']:.4f}"


def _training(document: dict[str, Any], score: dict[str, Any]) -> str:
    if score["seen"] is None:
        return "unknown"
    if document["seen_earlier"]:
        return "yes, in earlier training"
    if score["seen"]:
        return f"yes, from step {document['first_step']}"
    counts = document["occurrences"]
    return "no, but in the curriculum" if counts["training"] else "no, held out" if counts["validation"] else "no"


def _scores(report: dict[str, Any]) -> Table:
    documents = report["documents"]
    rows = [
        (document["id"], document["tokens"], score["step"], *_figures(score), _training(document, score))
        for document in documents
        for score in document["scores"]
    ]
    tokens = sum(document["tokens"] for document in documents)
    rows += [("(all)", tokens, score["step"], *_figures(score), "") for score in report["scores"] if documents[1:]]
    return Table(("document", "tokens", "step", *_MEASURES, "trained on"), rows)


def _by_token(document: dict[str, Any]) -> Table:
    losses = zip(document["token_texts"], *(score["token_losses"] for score in document["scores"]), strict=True)
    header = document["id"], *(f"step {score['step']}" for score in document["scores"])
    return Table(header, [(repr(text), *(f"{loss:.4f}" for loss in own)) for text, *own in losses])


def render_scores(report: Report) -> Page:
    documents, shown = report["documents"], report["documents"][:_MOST_LINES]
    lines = [(one["id"], [(score["step"], score["loss"]) for score in one["scores"]]) for one in shown]
    firsts = [(one["first_step"] - 1, one["first_step"]) for one in shown if one["first_step"]]
    about = f"The first {len(shown)} document(s). A shaded step is the first that trained on one of them."
    parts: list[Part] = [heading("Loss", about), line_plot("Loss", lines, report["step"], firsts), _scores(report)]
    parts += [_by_token(document) for document in documents if "token_texts" in document]
    if report["empty_documents"]:
        parts.append(f"{report['empty_documents']:,} empty document(s) were left out.")
    parts += [note["text"] for note in report["notes"]]
    if any(document["date_unknown"] and document["seen"] is None for document in documents):
        parts.append(
            "The chat template writes the date or the time, and a curriculum doesn't record what the template wrote. "
            "So a "
            "conversation that wasn't found may still have been trained on."
        )
    if lossy := [document["id"] for document in documents if document["unknown_tokens"]]:
        parts.append(
            f"WARNING: {len(lossy):,} document(s), such as {lossy[0]!r:.80}, have text that the tokenizer has no token "
            "for. That makes their scores look better than they are."
        )
    if documents[0]["occurrences"] is None:
        parts.append(
            "To see whether the model was trained on these documents, name the folder of a run that trained on a "
            "curriculum."
        )
    return Page(f"cm6 eval: {Path(report['path']).resolve().name}", [*parts, *past_notes(report)])
