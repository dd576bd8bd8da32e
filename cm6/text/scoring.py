"""`cm6 eval --documents`: a model's loss on each of some documents, and whether its training had them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cm6.errors import UserError
from cm6.report.page import Page, Part, heading, line_plot
from cm6.report.trace import past_notes
from cm6.store.folder import RunFolder, home_of
from cm6.store.record import open_record
from cm6.store.weights import tokenizer_home
from cm6.tables import Table
from cm6.task import Task
from cm6.text.codec import Codec
from cm6.text.documents import Reader
from cm6.text.finding import meetings, was_seen
from cm6.text.windows import codec_in, require_text
from cm6.train.tasks import Trained
from cm6.types import Array, Report

_LONGEST, _MOST_CHARACTERS = 5_000_000, 200_000_000  # in one document, and in all
_BATCH_LOGITS, _BATCH_TOKENS = 1 << 25, 1 << 13

_MOST_LINES = 12
_MEASURES = "loss", "perplexity", "bits per byte"


@dataclass(frozen=True)
class _Text:
    about: dict[str, Any]
    text: str
    tokens: Array  # after the token that a text follows


def score_documents(
    trained: Trained,
    documents: Sequence[Path],
    field: str = "text",
    id_field: str | None = None,
    every_checkpoint: bool = False,
    by_token: bool = False,
) -> Report:
    reader, form, run = Reader(documents, field, id_field), trained.weights.rows, RunFolder(home_of(trained.model))
    require_text(form, "--documents")
    codec = codec_in(tokenizer_home(trained.weights, trained.data), form)
    texts = _read(reader, codec)
    record = open_record(run.path, trained.data) if run.status.exists() else None
    met, past = meetings([text.text for text in texts], record)
    rows: list[dict[str, Any]] = [text.about | own | {"scores": []} for text, own in zip(texts, met, strict=True)]
    overall = []
    for model in trained.at_each_checkpoint() if every_checkpoint else [trained]:
        step, losses = model.weights.step, _losses(model.built(), texts, form.inputs, form.classes)
        overall.append({"step": step} | _measures(np.concatenate(losses), sum(row["bytes"] for row in rows)))
        for row, own in zip(rows, losses, strict=True):
            row["scores"].append({"step": step, "seen": was_seen(row, step)} | _measures(own, row["bytes"]))
            row["scores"][-1] |= {"token_losses": own.tolist()} if by_token else {}
    for row, text in zip(rows, texts, strict=True):
        row |= {name: value for name, value in row["scores"][-1].items() if name != "step"}
        row |= {"token_texts": [codec.decode([token]) for token in text.tokens[1:].tolist()]} if by_token else {}
    report = overall[-1] | {"scores": overall, "documents": rows, "empty_documents": reader.empty}
    return trained.about() | past | report


def _read(reader: Reader, codec: Codec) -> list[_Text]:
    texts, left = [], _MOST_CHARACTERS
    for document in reader:
        text, what = "", f"The document {document.name!r:.80}"
        for part in document.parts:
            text, left = text + part, left - len(part)
            if len(text) > _LONGEST or left < 0:
                raise UserError(
                    f"{what} is past what `cm6 eval` takes: {_LONGEST:,} characters in one, "
                    f"and {_MOST_CHARACTERS:,} in all. Give it less."
                )
        if not (tokens := codec.encode(text, what)):
            reader.empty += 1
            continue
        unknown = sum(token == codec.unknown for token in tokens)
        about = {"id": document.name, "file": reader.files[document.file], "line": document.line}
        about |= {"tokens": len(tokens), "unknown_tokens": unknown, "bytes": len(text.encode())}
        texts.append(_Text(about, text, np.array([codec.opening, *tokens], np.int64)))
    if not texts:
        raise UserError("--documents has no document with any text.")
    return texts


def _windows(targets: int, block: int) -> Iterator[tuple[int, int, int]]:
    """Each one's first input, first new target and end. Later ones overlap by half, so that a target has context."""
    done = 0
    while done < targets:
        stop = min(targets, done + ((block + 1) // 2 if done else block))
        yield max(0, stop - block), done, stop
        done = stop


@torch.no_grad()
def _losses(task: Task, texts: Sequence[_Text], block: int, vocabulary: int) -> list[Array]:
    """Of each token. The padding of a short window comes after it, where a causal model can't see it."""
    losses = [np.empty(len(text.tokens) - 1, np.float32) for text in texts]
    windows = [(index, *window) for index, own in enumerate(losses) for window in _windows(len(own), block)]
    windows.sort(key=lambda window: window[3] - window[1])
    device, budget = next(task.parameters()).device, min(_BATCH_TOKENS, _BATCH_LOGITS // vocabulary)
    with tqdm(desc="scoring", total=len(windows), unit=" windows", disable=None, delay=2, leave=False) as bar:
        while windows:
            length = windows[-1][3] - windows[-1][1]
            batch = [windows.pop() for _ in range(min(len(windows), max(1, budget // length)))]
            padded = np.zeros((len(batch), length + 1), np.int64)
            for row, (index, start, _, stop) in zip(padded, batch, strict=True):
                row[: stop - start + 1] = texts[index].tokens[start : stop + 1]
            tokens_BT = torch.from_numpy(padded).to(device)
            answer = task({"x": tokens_BT[:, :-1], "y": tokens_BT[:, 1:]})
            if (loss_BT := getattr(answer, "loss", answer)).shape != (len(batch), length):
                raise UserError("--documents needs a task that gives a loss for each token. Use --rows for this one.")
            for row, (index, start, new, stop) in zip(loss_BT.cpu().numpy(), batch, strict=True):
                losses[index][new:stop] = row[new - start : stop - start]
            bar.update(len(batch))
    return losses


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
    about = f"The first {len(shown)} document(s). A shaded step is the first that fed one of them."
    parts: list[Part] = [heading("Loss", about), line_plot("Loss", lines, report["step"], firsts), _scores(report)]
    parts += [_by_token(document) for document in documents if "token_texts" in document]
    if report["empty_documents"]:
        parts.append(f"{report['empty_documents']:,} empty document(s) were left out.")
    if lossy := [document["id"] for document in documents if document["unknown_tokens"]]:
        parts.append(
            f"WARNING: {len(lossy):,} document(s), such as {lossy[0]!r:.80}, have text that the tokenizer has no token "
            "for. That flatters their scores."
        )
    if documents[0]["occurrences"] is None:
        parts.append("Only a run's folder can say what it trained on.")
    return Page(f"cm6 eval: {Path(report['path']).resolve().name}", [*parts, *past_notes(report)])
