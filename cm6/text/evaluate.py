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
from cm6.nn.trained import chosen_device, trained_built_in
from cm6.report.earlier import Answer
from cm6.store.folder import RunFolder, home_of
from cm6.store.record import open_record
from cm6.store.weights import Weights, load_weights
from cm6.task import Task
from cm6.text import limits
from cm6.text.codec import Codec, codec_in, require_text, tokenizer_home
from cm6.text.documents import Reader
from cm6.text.scores import render_scores
from cm6.text.seen import meetings, was_seen
from cm6.train.tasks import load_tensors
from cm6.types import Array

_BATCH_LOGITS, _BATCH_TOKENS = 1 << 25, 1 << 13


@dataclass(frozen=True)
class _Text:
    about: dict[str, Any]
    text: str
    tokens: Array  # after the token that a text follows


def evaluate_text(
    model: Path,
    documents: Sequence[Path],
    field: str = "text",
    id_field: str | None = None,
    every_checkpoint: bool = False,
    by_token: bool = False,
    device: str = "auto",
    loops: int | None = None,
    data: Path | None = None,
) -> Answer:
    reader, weights, run = Reader(documents, field, id_field), load_weights(model), RunFolder(home_of(model))
    require_text(weights.rows, "--documents")
    if every_checkpoint and not RunFolder(model).status.exists():
        raise UserError(f"--every-checkpoint needs a run's folder, and {model} is none.")
    codec = codec_in(tokenizer_home(weights, data), weights.rows)
    texts = _read(reader, codec)
    record = open_record(run.path, data) if run.status.exists() else None
    met, (past, notes) = meetings([text.text for text in texts], record, weights)
    rows: list[dict[str, Any]] = [text.about | own | {"scores": []} for text, own in zip(texts, met, strict=True)]
    task, overall = trained_built_in(weights, loops).to(chosen_device(device)), []
    for one in _each(run, weights) if every_checkpoint else [weights]:
        load_tensors(task, one.tensors)
        losses = _losses(task, texts, weights.rows.inputs, weights.rows.classes)
        overall.append({"step": one.step} | _measures(np.concatenate(losses), sum(row["bytes"] for row in rows)))
        for row, own in zip(rows, losses, strict=True):
            row["scores"].append({"step": one.step, "seen": was_seen(row, one.step)} | _measures(own, row["bytes"]))
            row["scores"][-1] |= {"token_losses": own.tolist()} if by_token else {}
    for row, text in zip(rows, texts, strict=True):
        row |= {name: value for name, value in row["scores"][-1].items() if name != "step"}
        row |= {"token_texts": [codec.decode([token]) for token in text.tokens[1:].tolist()]} if by_token else {}
    report = overall[-1] | {"scores": overall, "documents": rows, "empty_documents": reader.empty}
    return report | past, f"{render_scores(report)}\n\n{notes.strip()}".strip()


def _read(reader: Reader, codec: Codec) -> list[_Text]:
    texts, left = [], limits.MAX_SCORED_CHARACTERS
    for document in reader:
        text, what = "", f"The document {document.name!r:.80}"
        for part in document.parts:
            text, left = text + part, left - len(part)
            if len(text) > limits.MAX_SCORED_DOCUMENT or left < 0:
                raise UserError(
                    f"{what} is past what `cm6 eval` takes: {limits.MAX_SCORED_DOCUMENT:,} characters in one, "
                    f"and {limits.MAX_SCORED_CHARACTERS:,} in all. Give it less."
                )
        if not (tokens := codec.encode(text, what)):
            reader.empty += 1
            continue
        about = {"id": document.name, "file": reader.files[document.file], "line": document.line}
        about |= {
            "tokens": len(tokens),
            "unknown_tokens": sum(token == codec.unknown for token in tokens),
            "bytes": len(text.encode()),
        }
        texts.append(_Text(about, text, np.array([codec.opening, *tokens], np.int64)))
    if not texts:
        raise UserError("--documents has no document with any text.")
    return texts


def _each(run: RunFolder, last: Weights) -> Iterator[Weights]:
    yield from (load_weights(run.checkpoint(step)) for step in run.checkpoint_steps() if step < last.step)
    yield last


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
            loss_BT = task({"x": tokens_BT[:, :-1], "y": tokens_BT[:, 1:]}).loss.cpu().numpy()
            for row, (index, start, new, stop) in zip(loss_BT, batch, strict=True):
                losses[index][new:stop] = row[new - start : stop - start]
            bar.update(len(batch))
    return losses


def _measures(losses: Array, size: int) -> dict[str, float]:
    total = float(losses.sum(dtype=np.float64))
    loss = total / len(losses)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_byte": total / math.log(2) / size}
