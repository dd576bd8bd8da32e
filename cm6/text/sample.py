"""`cm6 sample`: text from a model of token windows."""

import numpy as np
import torch
from tqdm import tqdm

from cm6.errors import UserError, whole
from cm6.nn.drawing import draw
from cm6.store.weights import tokenizer_home
from cm6.text.windows import MAX_VOCABULARY, codec_in
from cm6.train.tasks import Trained
from cm6.types import Report

_HOTTEST = 1000


@torch.no_grad()
def sample(
    trained: Trained, prompt: str | None, tokens: int, temperature: float, top_k: int | None, seed: int
) -> Report:
    """Continue the prompt. If the curriculum had no text, both are token ids with spaces between."""
    rows = trained.weights.rows
    if rows.block_size is None:
        hint = "arrays" if rows.arrays else "decisions. Try `cm6 uci` or `cm6 eval`"
        raise UserError(f"This command is for token windows, and the model was trained on {hint}.")
    whole("--tokens", tokens, 1_000_000)
    whole("--seed", seed, 2**63 - 1)
    if top_k is not None:
        whole("--top-k", top_k, MAX_VOCABULARY, least=1)
    if not 0 <= temperature <= _HOTTEST:
        raise UserError(f"--temperature must be from 0 to {_HOTTEST:,}.")
    codec = codec_in(tokenizer_home(trained.weights, trained.data), rows)
    prompted = codec.encode(prompt or "", "--prompt")
    ids = prompted or [codec.opening]
    if not (reader := getattr(trained.built(), "reader", None)):
        raise UserError("This command is for the built-in models of text, and this one is another task.")
    next_logits, rng = reader(), np.random.default_rng(seed)
    for _ in tqdm(range(tokens), "sampling", unit=" tokens", disable=None, delay=2, leave=False):
        logits = next_logits(torch.tensor([ids[-rows.block_size :]]))[: codec.size].numpy()
        likeliest = np.argsort(-logits, kind="stable")[:top_k]
        ids.append(int(likeliest[draw(logits[likeliest], temperature, rng)]))
    return {"tokens": ids, "text": codec.decode(ids[1:] if rows.tokenizer and ids is not prompted else ids)}
