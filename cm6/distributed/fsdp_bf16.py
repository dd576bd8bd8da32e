"""Which weights `train.shard` gathers in bf16: those for which that changes no bit of the step.

Autocast rounds a weight to bf16 for a product. If that is the weight's only use in a pass, it may as well arrive
rounded, and its gradient leave in bf16. That halves the traffic, and the backward pass holds no rounded copy of every
block. FSDP's own mixed precision would round every weight, those of norms and routers too, which is another step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from cm6.errors import UserError
from cm6.torch_private import without_subclasses

_PRODUCTS = {functional.linear, functional.conv1d, functional.conv2d, functional.conv3d}
_PRODUCTS |= {torch.addmm, torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__}

# What is the same for a weight in either type. The type itself is not, since a task may cast its inputs to it.
_PROPERTIES = "shape", "ndim", "device", "is_cuda", "is_leaf", "grad", "grad_fn", "requires_grad"
_BLIND = {getattr(getattr(Tensor, name), access) for name in _PROPERTIES for access in ("__get__", "__set__")}
_BLIND |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.register_post_accumulate_grad_hook}


def may_be_narrowed(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.ndim > 1


@dataclass
class Uses:
    """What the task has been seen to do with one weight."""

    name: str
    is_narrowed: bool = False
    products: int | None = 0  # in this forward pass, that pass a gradient on. None once the pass is over
    _in_a_product: bool = False
    _needs_fp32: bool = False

    @property
    def can_be_narrowed(self) -> bool:
        return self._in_a_product and not self._needs_fp32

    def note(self, function: Any, weight: Tensor) -> None:
        if function in _BLIND:
            return
        device = weight.device.type
        is_rounded = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        has_gradient = torch.is_grad_enabled() and weight.requires_grad
        if self.products is not None:
            self.products += has_gradient
        # The gradients of two products are added in fp32.
        if function in _PRODUCTS and is_rounded and (self.products or 0) < 2:
            self._in_a_product |= has_gradient or not weight.requires_grad
        elif self.is_narrowed:
            raise UserError(
                f"train.shard gathers {self.name} in bf16, since the first batches used it in one product only, and "
                "now the task uses it otherwise. Leave its block out of sharded_blocks(), and launch again."
            )
        else:
            self._needs_fp32 = True


class Watched(nn.Parameter):
    """A gathered weight, which tells its `uses` of every operation on it."""

    uses: Uses

    @classmethod
    def watch(cls, weight: Any, uses: Uses) -> None:
        """In place, since FSDP keeps the object."""
        weight.__class__, weight.uses = cls, uses

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        with without_subclasses():
            if function in _BLIND:
                return function(*arguments, **keywords)
            weights = [one for one in _flat([arguments, keywords]) if isinstance(one, cls)]
            for weight in weights:
                weight.uses.note(function, weight)
            if function not in _PRODUCTS:
                return function(*arguments, **keywords)
            if not torch.is_grad_enabled():  # A cast would need no gradient now, by which matmul chooses its kernel.
                arguments = [
                    one.detach() if isinstance(one, cls) and one.uses.is_narrowed else one for one in arguments
                ]
            elif not any(weight.uses.is_narrowed for weight in weights):
                return _keeping_no_cast(function, arguments, keywords)
            return function(*arguments, **keywords)


def _keeping_no_cast(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The backward pass rounds the weight again, so the passes that find its uses need no more memory than a step."""

    def product(*tensors: Any) -> Any:
        with without_subclasses():
            return function(*tensors, **keywords)

    return checkpoint(product, *arguments, use_reentrant=False, preserve_rng_state=False)


class Watching(TorchFunctionMode):
    """Finds the same for weights that have no values, whose class can't change."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._uses = {weight: Uses(name) for name, weight in weights.items() if may_be_narrowed(weight)}

    def narrowed(self) -> list[Tensor]:
        return [weight for weight, uses in self._uses.items() if uses.can_be_narrowed]

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        for one in _flat([arguments, keywords]):
            if isinstance(one, Tensor) and one in self._uses:
                self._uses[one].note(function, one)
        return function(*arguments, **keywords or {})


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _flat(part)
    else:
        yield value
