"""`cm6 sample`: text from a model of token windows."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cm6.errors import UserError
from cm6.nn.drawing import draw
from cm6.nn.trained import trained_built_in
from cm6.store.weights import Weights
from cm6.text import limits
from cm6.text.codec import codec_in, tokenizer_home


@torch.no_grad()
def sample(
    weights: Weights,
    prompt: str | None,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
    loops: int | None,
    data: Path | None = None,
) -> dict[str, Any]:
    """Continue the prompt. If the curriculum had no text, both are token ids with spaces between."""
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
    codec = codec_in(tokenizer_home(weights, data), rows)
    prompted = codec.encode(prompt or "", "--prompt")
    ids = prompted or [codec.opening]
    model: Any = trained_built_in(weights, loops)
    next_logits, rng = model.reader(), np.random.default_rng(seed)
    for _ in tqdm(range(tokens), "sampling", unit=" tokens", disable=None, delay=2, leave=False):
        logits = next_logits(torch.tensor([ids[-rows.block_size :]]))[: codec.size].numpy()
        likeliest = np.argsort(-logits, kind="stable")[:top_k]
        ids.append(int(likeliest[draw(logits[likeliest], temperature, rng)]))
    return {"tokens": ids, "text": codec.decode(ids[1:] if rows.tokenizer and ids is not prompted else ids)}
