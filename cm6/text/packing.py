"""Runs a model of transformers on sequences: end to end with no padding, and with logits only for trained tokens.

transformers keeps sequences apart by a mask over all of their tokens, whose cost grows with the square of a lane's
length. Here each sequence attends in a call of its own. A model in which one could still reach another is padded.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
_attend = ALL_ATTENTION_FUNCTIONS["sdpa"]


def _attend_apart(module: Any, *tensors: Any, cm6_lengths: list[int] | None = None, **more: Any) -> Any:
    """A mask was made for one long sequence, so its corner is that of each."""
    if cm6_lengths is None:
        return _attend(module, *tensors, **more)
    mask = tensors[3] if tensors[3:] else more.pop("attention_mask", None)
    each = zip(cm6_lengths, *(tensor.split(cm6_lengths, 2) for tensor in tensors[:3]), strict=True)
    outputs = [_attend(module, *own, mask if mask is None else mask[..., :n, :n], **more)[0] for n, *own in each]
    return torch.cat(outputs, 1), None


ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend_apart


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
        real_BT = places_T < lengths_B.cpu()[:, None]
        given_BT = real_BT if self.end_to_end else real_BT.any(0).expand_as(real_BT)
        given_N, trained_N, wanted_N = (
            flags.flatten().nonzero()[:, 0].to(x_BT.device) for flags in (given_BT, trained_BT, trained_BT[given_BT])
        )
        x = x_BT.flatten()[given_N].view(1 if self.end_to_end else len(x_BT), -1)
        inputs: dict[str, Any] = {"input_ids": x, "use_cache": False}
        if self.end_to_end:
            inputs |= {"position_ids": given_N[None] % x_BT.shape[1], "cm6_lengths": lengths_B.tolist()}
        elif self.routed:
            inputs["attention_mask"] = real_BT[:, : x.shape[1]].to(x.device)
        with one_sequence_a_row():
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
