"""`cm6 sample`: text from a model of token windows."""

from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cm6.errors import UserError
from cm6.nn.drawing import draw
from cm6.nn.trained import trained_model
from cm6.store.weights import Weights
from cm6.text import limits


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
    limits.whole("--tokens", tokens, 0, limits.MAX_SAMPLED_TOKENS)
    limits.whole("--seed", seed, 0, 2**63 - 1)
    if top_k is not None:
        limits.whole("--top-k", top_k, 1, limits.MAX_VOCABULARY)
    if not 0 <= temperature <= limits.MAX_TEMPERATURE:
        raise UserError(f"--temperature must be from 0 to {limits.MAX_TEMPERATURE:,}.")
    ids = _encode(prompt or "", rows.alphabet, rows.classes) or [max(0, (rows.alphabet or "").find("\n"))]
    model, rng = trained_model(weights, loops), np.random.default_rng(seed)
    drawable = len(rows.alphabet) if rows.alphabet else rows.classes  # A padded vocabulary has tokens with no text.
    for _ in tqdm(range(tokens), "sampling", unit=" tokens", disable=None, delay=2, leave=False):
        x_BT = torch.tensor([ids[-rows.block_size :]])
        last_B1D = model.trunk(model.embed(x_BT))[:, -1:]  # Logits for the whole window can take gigabytes.
        logits = model.predict(last_B1D, x_BT)[0, 0, :drawable].numpy()
        likeliest = np.argsort(-logits, kind="stable")[:top_k]
        ids.append(int(likeliest[draw(logits[likeliest], temperature, rng)]))
    return {"tokens": ids, "text": rows.text_of(ids)}


def _encode(prompt: str, alphabet: str | None, vocabulary: int) -> list[int]:
    if alphabet is None:
        if not all(word.isdecimal() and len(word) < 20 and int(word) < vocabulary for word in prompt.split()):
            raise UserError(f"This model's tokens have no text, so --prompt takes numbers below {vocabulary:,}.")
        return list(map(int, prompt.split()))
    if unknown := [character for character in prompt if character not in alphabet]:
        raise UserError(f"--prompt has {unknown[0]!r}, which the training text lacks. Leave it out.")
    return list(map(alphabet.index, prompt))
