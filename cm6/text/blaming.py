"""The questions that `cm6 blame` takes of a model of text."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from cm6.blame.showing import Shown, shown_tokens
from cm6.blame.targets import SHOWN, Samples, Target
from cm6.errors import UserError
from cm6.hardware.randomness import CPU
from cm6.model.trained import Trained
from cm6.run.context import RunContext
from cm6.task import Losses, Task
from cm6.text.chat import Chat
from cm6.text.documents import Reader, field_pair
from cm6.text.finding import Sought
from cm6.text.language import Language
from cm6.text.records import Files
from cm6.text.scoring import Text, on_device, read_texts, token_losses, window_batches
from cm6.text.sequences import UNTRAINED

_SHOWN_TOKENS = 2000  # of a document, on the page


def about_text(
    context: RunContext, trained: Trained, text: str | None, prompt: str | None, instead: str | None
) -> list[Target]:
    if text is None:
        flag = "--prompt" if instead is None else "--instead"
        raise UserError(f"{flag} needs --text: the words whose loss is to be explained.")
    if text == instead:
        raise UserError("--instead is the same as --text. Give the other words that the model might have said.")
    language = Language(trained)
    is_chat = any("conversations" in leaf.manifest.preparation for _, leaf in context.curriculum.leaves())

    def samples(words: str, flag: str) -> Samples:
        if prompt and is_chat:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": words}]
            _, tokens, scored = Chat.as_trained(language.tokenizer, trained.weights.rows).encode({"messages": messages})
        else:
            codec = language.codec
            before, whole = codec.encode(prompt or "", "--prompt"), codec.encode((prompt or "") + words, flag)
            tokens = np.array([codec.opening, *whole])
            scored = np.arange(len(tokens)) > len(commonprefix([before, whole]))
        if not (words and scored.any()):
            raise UserError(f"{flag} is empty, or the tokenizer drops all of it.")
        return _samples([Text({}, Sought(""), tokens, np.where(scored, tokens, UNTRAINED)[1:])], language)

    about = f"{text!r:.80}" + f" after {prompt!r:.80}" * bool(prompt)
    if instead is None:
        return [Target(about, samples(text, "--text"))]
    return [Target(f"{about}, less that on {instead!r:.80},", samples(text, "--text"), samples(instead, "--instead"))]


def about_documents(
    context: RunContext,
    trained: Trained,
    documents: Sequence[Path],
    field: str,
    id_field: str | None,
    prompt_field: str | None,
    completion_field: str | None,
) -> list[Target]:
    reader, language = (
        Reader(Files(documents), field, id_field, pair=field_pair(prompt_field, completion_field)),
        Language(trained),
    )
    texts = read_texts(reader, language)
    for note in reader.tally.notes("conversation"):
        print(f"cm6: note: {note['text']}", file=sys.stderr)
    return [Target("the documents", _samples(texts, language))]


def _samples(texts: Sequence[Text], language: Language) -> Samples:
    batches = [rows for _, rows in window_batches(texts, language.block, language.codec)]

    def load(numbers: Sequence[int]) -> AbstractContextManager[Iterator[Any]]:
        return nullcontext(on_device(batches[number], CPU) for number in numbers)

    def loss(task: Task, batch: dict[str, Tensor]) -> Losses:
        return Losses(token_losses(task, batch), (batch["y"] >= 0).float())

    def shown(text: Text) -> Shown:
        scored = [None if target < 0 else 0 for target in text.targets[:_SHOWN_TOKENS].tolist()]
        return shown_tokens(language.codec.pieces(text.tokens[: 1 + _SHOWN_TOKENS].tolist()), [None, *scored])

    return Samples([len(rows["y"]) for rows in batches], load, lambda _: list(map(shown, texts[:SHOWN])), loss)
