"""`cm6 sample`: text from a model of tokens."""

import numpy as np
import torch
from tqdm import tqdm

from cm6.errors import UserError, whole
from cm6.model.trained import Trained
from cm6.nn.drawing import draw
from cm6.text.codec import Characters, Numbers
from cm6.text.language import Language
from cm6.text.windows import MAX_VOCABULARY
from cm6.types import Report

_HOTTEST = 1000


@torch.no_grad()
def sample(
    trained: Trained,
    prompt: str | None,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
    chat: bool = False,
    system: str | None = None,
) -> Report:
    """Continue the prompt, or with `chat`, answer it. Tokens that had no text are ids with spaces between."""
    whole("--tokens", tokens, 1_000_000)
    whole("--seed", seed, 2**63 - 1)
    if top_k is not None:
        whole("--top-k", top_k, MAX_VOCABULARY, least=1)
    if not 0 <= temperature <= _HOTTEST:
        raise UserError(f"--temperature must be from 0 to {_HOTTEST:,}.")
    if (chat and not prompt) or (system and not chat):
        raise UserError("--chat needs a --prompt, and --system needs --chat.")
    language = Language(trained)
    codec, block, stops = language.codec, language.block, list[int]()
    if not (reader := getattr(language.task, "reader", None)):
        raise UserError("This command is for the built-in models of text, and the tasks that derive from them.")
    prompted = codec.encode(prompt or "", "--prompt")
    opening = [codec.opening] if codec.start is not None or not prompted else []
    ids, hidden = opening + prompted, 0 if isinstance(codec, Characters | Numbers) else len(opening)
    if chat:
        from cm6.text.chat import Chat

        turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
        template = Chat.as_trained(language.tokenizer, trained.weights.rows)
        ids, stops = template.tokens(template.render(turns, prompting=True)), list(template.closers.values())
        hidden, block = len(ids), getattr(language.task, "longest", None) or block
    next_logits, rng, device = reader(), np.random.default_rng(seed), trained.place
    for _ in tqdm(range(tokens), "sampling", unit=" tokens", disable=None, delay=2, leave=False):
        window = ids[-block:] if codec.start is None or len(ids) <= block else [codec.start, *ids[-block:][1:]]
        logits = next_logits(torch.tensor([window], device=device))[: codec.size].float().cpu().numpy()
        likeliest = np.argsort(-logits, kind="stable")[:top_k]
        if (token := int(likeliest[draw(logits[likeliest], temperature, rng)])) in stops:
            break
        ids.append(token)
    return {"tokens": ids, "text": codec.decode(ids[hidden:])}
