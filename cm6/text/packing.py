"""Runs a model of transformers on sequences: end to end with no padding, and with logits only for trained tokens.

transformers keeps sequences apart by a mask over all of their tokens, whose cost grows with the square of a lane's
length. Here each sequence attends in a call of its own. A model in which one could still reach another is padded.
Under a sliding window, each window of a sequence has a call, so the cost grows only with the length.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cm6.text.sequences import UNTRAINED

_CHUNK = {"cpu": 256, "cuda": 1024}  # tokens whose logits are held at once
_attend, _make_mask = ALL_ATTENTION_FUNCTIONS["sdpa"], masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


@dataclass(frozen=True)
class _Window:
    """In place of the mask of a layer that looks back `size` tokens at most, whether it slides or goes by chunks."""

    size: int
    mask: Tensor | None  # of a sequence's first two windows. None if no sequence is longer than one

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **more: Any) -> Iterator[Tensor]:
        """A sequence's first window needs no mask, so flash attention can take it. Each later one sees two."""
        size, length = self.size, query.shape[2]
        if self.mask is None or length <= size:
            yield _attend(module, query, key, value, None, **more)[0]
            return
        queries, keys, values = (tensor.split(size, 2) for tensor in (query, key, value))
        yield _attend(module, queries[0], keys[0], values[0], None, **more)[0]
        for number, start in enumerate(range(size, length, size), 1):
            seen = (torch.cat(windows[number - 1 : number + 1], 2) for windows in (keys, values))
            stop = size + min(size, length - start)
            yield _attend(module, queries[number], *seen, self.mask[..., size:stop, :stop], **more)[0]


def _attend_apart(module: Any, *tensors: Any, cm6_lengths: list[int] | None = None, **more: Any) -> Any:
    if cm6_lengths is None:
        return _attend(module, *tensors, **more)
    mask, outputs = tensors[3] if tensors[3:] else more.pop("attention_mask", None), list[Tensor]()
    for length, *own in zip(cm6_lengths, *(tensor.split(cm6_lengths, 2) for tensor in tensors[:3]), strict=True):
        if isinstance(mask, _Window):
            outputs += mask.attend(module, *own, **more)
        else:  # Any other mask was made for one long sequence, so its corner is that of each.
            outputs.append(_attend(module, *own, mask if mask is None else mask[..., :length, :length], **more)[0])
    return torch.cat(outputs, 1), None


ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend_apart


@contextmanager
def _windows_for_masks(longest: int) -> Iterator[None]:
    """While a lane is run whose longest sequence has so many tokens."""

    def window_or_mask(**given: Any) -> Any:
        size = given.get("local_size")
        if not (size and given.get("allow_is_causal_skip")):  # Then transformers has laid something over it.
            return _make_mask(**given)
        sides = dict.fromkeys(("q_length", "kv_length"), min(longest, 2 * size))
        return _Window(size, _make_mask(**given | sides) if longest > size else None)

    masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = window_or_mask
    try:
        yield
    finally:
        masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = _make_mask


def one_sequence_a_row() -> Any:
    """With no mask and no cache, transformers would wait for the GPU to learn whether a row packs several."""
    return mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda position_ids: None)  # noqa: PT008


@dataclass(frozen=True)
class Packing:
    end_to_end: bool
    head_apart: bool  # Can the model's head take some of the hidden states later?
    routed: bool = False  # Is its routers' loss wanted?

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, routed: bool) -> Self:
        """The quickest way that gives the model's own losses. NaN in one sequence shows if it can reach the next."""
        x_BT = torch.arange(3, 15).view(2, 6) % model.get_input_embeddings().weight.shape[0]
        expected_T = _cross_entropy(model(x_BT[1:], use_cache=False).logits[0], x_BT[0])
        rounding = 1e-4 if model.dtype == torch.float32 else 0.1

        def poison(_: Any, given: tuple[Tensor], embedded: Tensor) -> Tensor:
            return embedded.masked_fill((given[0] == x_BT[0, 0])[..., None], torch.nan)

        for way in (cls(True, True, routed), cls(True, False, routed), cls(False, True, routed)):
            with suppress(Exception), model.get_input_embeddings().register_forward_hook(poison):
                if torch.allclose(way.losses(model, x_BT, x_BT.flip(0))[0][1], expected_T, rounding / 10, rounding):
                    return way
        return cls(False, False, routed)

    def losses(self, model: Any, x_BT: Tensor, y_BT: Tensor, lengths_B: Tensor | None = None) -> tuple[Tensor, Any]:
        """Of each token, 0 where it isn't trained, and of the routers. This reads the batch's shape from the device."""
        trained_BT, places_T = (y_BT != UNTRAINED).cpu(), torch.arange(x_BT.shape[1])
        if lengths_B is None or not self.routed:  # Only a router could feel what follows the last trained token.
            lengths_B = (trained_BT * places_T).amax(1) + 1
        lengths_B = lengths_B.cpu()
        real_BT, lengths = places_T < lengths_B[:, None], lengths_B.tolist()
        given_BT = real_BT if self.end_to_end else real_BT.any(0).expand_as(real_BT)
        given_N, trained_N, wanted_N = (
            flags.flatten().nonzero()[:, 0].to(x_BT.device) for flags in (given_BT, trained_BT, trained_BT[given_BT])
        )
        x = x_BT.flatten()[given_N].view(1 if self.end_to_end else len(x_BT), -1)
        inputs: dict[str, Any] = {"input_ids": x, "use_cache": False}
        if self.end_to_end:
            inputs |= {"position_ids": given_N[None] % x_BT.shape[1], "cm6_lengths": lengths}
        elif self.routed:
            inputs["attention_mask"] = real_BT[:, : x.shape[1]].to(x.device)
        with one_sequence_a_row(), _windows_for_masks(max(lengths)) if self.end_to_end else nullcontext():
            states, head, routers = self._body(model, inputs)

        def loss_of(states_ND: Tensor, y_N: Tensor) -> Tensor:
            return _cross_entropy(head(states_ND), y_N)

        size, chosen = (
            _CHUNK[x.device.type],
            (states.flatten(0, 1).index_select(0, wanted_N), y_BT.flatten()[trained_N]),
        )
        *earlier, last = zip(*(tensor.split(size) for tensor in chosen), strict=True)
        again = partial(checkpoint, loss_of, use_reentrant=False, preserve_rng_state=False)
        loss_N = torch.cat([*(again(*chunk) for chunk in earlier), loss_of(*last)])
        return loss_N.new_zeros(y_BT.numel()).index_put((trained_N,), loss_N).view(y_BT.shape), routers

    def _body(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Callable[[Tensor], Tensor], Any]:
        """The states of all tokens, a function from some of those to their logits, and the routers' loss."""
        if not self.head_apart:
            whole = model(**inputs)
            return whole.logits, lambda logits: logits, whole.aux_loss if self.routed else None
        output, token = model.base_model(**inputs), inputs["input_ids"][:1, :1]

        def finish(states_ND: Tensor, **more: Any) -> Any:
            """The model's own code does it, since some scale or cap their logits."""
            with _answering(model, replace(output, last_hidden_state=states_ND[None])):
                return model(token, use_cache=False, **more)

        states, quiet = output.last_hidden_state, {"output_router_logits": False} if self.routed else {}
        routers = finish(states[0, :1], attention_mask=inputs.get("attention_mask")).aux_loss if self.routed else None
        return states, lambda some: finish(some, **quiet).logits[0], routers


@contextmanager
def _answering(model: Any, output: Any) -> Iterator[None]:
    with ExitStack() as patches:
        for body in {model.base_model, model.get_decoder()} - {model}:
            patches.enter_context(mock.patch.object(body, "forward", lambda *_, **__: output))  # noqa: PT008
        yield


def _cross_entropy(logits_NC: Tensor, y_N: Tensor) -> Tensor:
    return functional.cross_entropy(logits_NC.float(), y_N, reduction="none")
