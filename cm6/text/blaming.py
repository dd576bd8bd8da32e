"""The questions that `cm6 blame` takes of a model of text."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from os.path import commonprefix
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cm6.blame.targets import Score, Target
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.run.context import RunContext
from cm6.step.forward import TaskRunner
from cm6.text.chat import Chat
from cm6.text.documents import Reader, field_pair
from cm6.text.finding import Sought
from cm6.text.language import Language
from cm6.text.records import Files
from cm6.text.scoring import Text, read_texts, token_losses, window_batches
from cm6.text.sequences import UNTRAINED
from cm6.types import Rows


def about_text(context: RunContext, trained: Trained, text: str | None, prompt: str | None) -> Target:
    if text is None:
        raise UserError("--prompt needs --text: the words that follow the prompt, whose loss is to be explained.")
    language, about = Language(trained), f"{text!r:.80}" + f" after {prompt!r:.80}" * bool(prompt)
    if prompt and any("conversations" in leaf.manifest.preparation for _, leaf in context.curriculum.leaves()):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        _, tokens, scored = Chat.as_trained(language.tokenizer, trained.weights.rows).encode({"messages": messages})
    else:
        codec = language.codec
        before, whole = codec.encode(prompt or "", "--prompt"), codec.encode((prompt or "") + text, "--text")
        tokens, scored = (
            np.array([codec.opening, *whole]),
            np.arange(1 + len(whole)) > len(commonprefix([before, whole])),
        )
    if not (text and scored.any()):
        raise UserError("--text is empty, or the tokenizer drops all of it.")
    return _target(about, [Text({}, Sought(""), tokens, np.where(scored, tokens, UNTRAINED)[1:])], language)


def about_documents(
    context: RunContext,
    trained: Trained,
    documents: Sequence[Path],
    field: str,
    id_field: str | None,
    prompt_field: str | None,
    completion_field: str | None,
) -> Target:
    reader, language = (
        Reader(Files(documents), field, id_field, pair=field_pair(prompt_field, completion_field)),
        Language(trained),
    )
    texts = read_texts(reader, language)
    for note in reader.tally.notes("conversation"):
        print(f"cm6: note: {note['text']}", file=sys.stderr)
    return _target("the documents", texts, language)


def _target(about: str, texts: Sequence[Text], language: Language) -> Target:
    def score(rows: Rows, runner: TaskRunner) -> tuple[Tensor, Tensor]:
        return token_losses(runner.task, rows).sum(1), torch.from_numpy((rows["y"] >= 0).sum(1))

    def batches() -> Iterator[Score]:
        return (partial(score, rows) for _, rows in window_batches(texts, language.block, language.codec))

    return Target(about, batches)
