"""`cm6 sample`: text from a model of token windows."""

from typing import Any

import numpy as np
import torch

from cm6.errors import UserError
from cm6.nn.drawing import draw
from cm6.nn.trained import trained_model
from cm6.store.weights import Weights


def sample(
    weights: Weights,
    prompt: str | None,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
    loops: int | None,
) -> dict[str, Any]:
    """Continue the prompt. If the curriculum had no alphabet, both are token ids with spaces between."""
    rows = weights.rows
    if rows.block_size is None:
        hint = "arrays" if rows.arrays else "decisions. Try `cm6 uci` or `cm6 eval`"
        raise UserError(f"This command is for token windows, and the model was trained on {hint}.")
    if not 0 <= temperature < float("inf") or top_k == 0:
        raise UserError("--temperature must be at least 0, and --top-k at least 1.")
    ids = _encode(prompt or "", rows.alphabet, rows.classes) or [max(0, (rows.alphabet or "").find("\n"))]
    model, rng = trained_model(weights, loops), np.random.default_rng(seed)
    for _ in range(tokens):
        logits = model(torch.tensor([ids[-rows.block_size :]]))[0, -1].numpy()
        likeliest = np.argsort(-logits, kind="stable")[:top_k]
        ids.append(int(likeliest[draw(logits[likeliest], temperature, rng)]))
    return {"tokens": ids, "text": rows.text_of(ids)}


def _encode(prompt: str, alphabet: str | None, vocabulary: int) -> list[int]:
    if alphabet is None:
        if not all(word.isdecimal() and int(word) < vocabulary for word in prompt.split()):
            raise UserError(f"This model's tokens have no text, so --prompt takes numbers below {vocabulary:,}.")
        return list(map(int, prompt.split()))
    if unknown := [character for character in prompt if character not in alphabet]:
        raise UserError(f"--prompt has {unknown[0]!r}, which the training text lacks. Leave it out.")
    return list(map(alphabet.index, prompt))
