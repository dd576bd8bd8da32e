"""What the commands for text need of a trained model: its task, its tokenizer, and how much it reads at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.store.export import tokenizer_home
from cm6.task import Task
from cm6.text.codec import Codec
from cm6.text.windows import codec_in

_BLOCK = 2048  # for a model that no curriculum of tokens has trained


@dataclass(frozen=True)
class Language:
    """Only a tokenizer of transformers loads that library, so a model of characters needs no extra."""

    trained: Trained

    @cached_property
    def task(self) -> Task:
        return self.trained.built()

    @cached_property
    def block(self) -> int:
        return self.trained.weights.rows.block_size or min(getattr(self.task, "longest", None) or _BLOCK, _BLOCK)

    @cached_property
    def codec(self) -> Codec:
        """That of training. On a dataset, a task that derives from `hf` has its model's."""
        weights = self.trained.weights
        if weights.rows.block_size:
            return codec_in(tokenizer_home(weights, self.trained.data), weights.rows)
        if weights.config.model.built_in or not hasattr(self.task, "token_losses") or self.base_tokenizer is None:
            raise UserError(
                "Text can be given only to a model of tokens, or to a task that derives from model.kind=hf. "
                "See --help for the flags that other models take."
            )
        from cm6.text.published import codec_of

        return codec_of(self.base_tokenizer)

    @property
    def base(self) -> dict[str, Any]:
        """The name and revision of the pretrained model, if it began from one and that is known."""
        weights = self.trained.weights
        return weights.base if set(weights.identity.get("loaded", ())) - {"options"} else {}

    @cached_property
    def base_tokenizer(self) -> Any:
        """None also if its folder has gone."""
        from cm6.text.published import is_gone, published_tokenizer

        return None if is_gone(self.base.get("name")) else published_tokenizer(**self.base)

    @cached_property
    def tokenizer(self) -> Any:
        """For transformers: the one that came with the model, unless training had other tokens or another template."""
        from cm6.text import published

        weights, base, codec = self.trained.weights, self.base_tokenizer, self.codec
        if not ((form := weights.rows.tokenizer) or weights.rows.alphabet):
            return base
        home = str(tokenizer_home(weights, self.trained.data))
        own = published.as_trained(codec, published.published_tokenizer(home) if form and form.config_sha256 else None)
        alike = base is not None and base.get_vocab() == own.get_vocab()
        return base if alike and own.chat_template in (None, base.chat_template) else own
