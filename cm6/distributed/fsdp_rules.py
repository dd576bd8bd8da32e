"""What a task's own code may do with a shard. torch would let it take a part for the whole, with no word."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from cm6.errors import UserError
from cm6.store.nested import leaves
from cm6.torch_private import BeforeEachOperation

_UNTAGGED = {"detach", "alias", "clone", "copy", "to_copy", "zero", "fill", "fused_adam", "fused_adamw", "fused_sgd"}
_UNTAGGED |= {"empty_like", "zeros_like", "ones_like", "full_like"}
_ADVICE = (
    "Outside its own block's forward, a weight is a shard, and allows only elementwise operations with other shards. "
    "Keep a moving average of weights in a frozen parameter. If other modules read a module's weights, leave that "
    "module out of sharded_blocks()."
)
_CAUSES = {  # by the words of torch's error
    "mixed torch.Tensor and DTensor": f"the task mixes a weight with a whole tensor. {_ADVICE}",
    "for storage of size 0": "a block must return all that the loss uses, or be left out of sharded_blocks().",
}


@cache
def _check(operation: Any) -> None:
    name = operation.__name__.partition(".")[0].removeprefix("_foreach").strip("_")
    single = getattr(torch.ops.aten, name, None) if "_foreach_" in operation.__name__ and name != "max" else None
    forms = [operation, *(getattr(single, form) for form in (single.overloads() if single else ()))]
    if name not in _UNTAGGED and not any(torch.Tag.pointwise in form.tags for form in forms):
        raise UserError(f"Under train.shard, the task can't use {name} on a weight. {_ADVICE}")


def _has_shards(values: Any) -> bool:
    return any(isinstance(one, DTensor) for _, one in leaves(values))


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not _has_shards([list(arguments), keywords]):
            return function(*arguments, **keywords or {})
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise UserError("Under train.shard, assigning to .data would be lost. Change it in place, as with copy_.")
        with BeforeEachOperation(lambda operation, given: _has_shards(given) and _check(operation)):
            return function(*arguments, **keywords or {})


@contextmanager
def shard_rules() -> Iterator[None]:
    try:
        with _Rules():
            yield
    except RuntimeError as error:
        if cause := next((cause for words, cause in _CAUSES.items() if words in str(error)), None):
            raise UserError(f"Under train.shard, {cause}") from error
        raise
