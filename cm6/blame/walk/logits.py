"""The Gauss-Newton product, for a loss that is a weighted sum of cross-entropies.

How a step's gradient changes between two nearby weights is then found with one backward pass in place of two: the
logits get the difference of their two softmaxes for a gradient. That leaves out the network's own curvature, which at
a ReLU is only noise.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Autograd's names for operations that are linear, as long as only one input has a gradient or they add.
_ADDING = {"Add", "Sub", "Cat", "Stack", "IndexPut", "Where"}
_LINEAR = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Slice", "Select", "Clone", "ToCopy"}
_LINEAR |= {"Sum", "Mean", "Neg", "Mul", "MaskedFill", "Transpose", "Permute", "T"}


class _WithSlopes(torch.autograd.Function):
    """The cross-entropies as they are, with other derivatives by the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, losses: Tensor, slopes: Tensor, ignored: Tensor) -> Tensor:
        ctx.slopes, ctx.ignored = slopes, ignored  # Were they saved, activation checkpointing would come here again.
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, shares: Tensor) -> tuple[Tensor, None, None, None]:
        return vars(ctx).pop("slopes").mul_(shares.masked_fill(ctx.ignored, 0).unsqueeze(1)), None, None, None


class Logits:
    """A pass under `keeping` at the moved weights comes first, and then one under `comparing` at the step's own."""

    def __init__(self) -> None:
        self._probabilities: deque[Tensor] = deque()

    @property
    def bytes(self) -> int:
        return sum(one.nbytes for one in self._probabilities)

    def keeping(self) -> TorchFunctionMode:
        def keep(logits: Tensor, losses: Tensor, ignored: Tensor) -> Tensor:
            self._probabilities.append(logits.softmax(1))
            return losses

        return _AfterCrossEntropy(keep)

    def comparing(self) -> TorchFunctionMode:
        def compare(logits: Tensor, losses: Tensor, ignored: Tensor) -> Tensor:
            slopes = self._probabilities.popleft().sub_(logits.detach().softmax(1))
            return _WithSlopes.apply(logits, losses, slopes, ignored)  # type: ignore[no-untyped-call]

        return _AfterCrossEntropy(compare)


class _AfterCrossEntropy(TorchFunctionMode):
    """Hands each unreduced cross-entropy to a function. One with soft labels or class weights is left as it is."""

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is functional.cross_entropy:
            logits, labels = arguments
            is_plain = keywords["weight"] is None and labels.ndim and not labels.is_floating_point()
            if is_plain and keywords["reduction"] == "none":
                losses = function(logits.detach(), labels, **keywords)
                return self._function(logits, losses, labels == keywords["ignore_index"])
        return function(*arguments, **keywords or {})


def is_sum_of_cross_entropies(objective: Tensor) -> bool:
    """Of a forward pass under `comparing`: does every way from it to the weights go linearly to some logits?"""
    nodes, seen = [objective.grad_fn], set()
    while nodes and (node := nodes.pop()) is not None:
        name = node.name().rpartition("Backward")[0]
        if node in seen or name == _WithSlopes.__name__:
            continue
        seen.add(node)
        inputs = [one for one, _ in node.next_functions if one is not None]
        divides_by_a_constant = name == "Div" and inputs == [node.next_functions[0][0]]
        if not (name in _ADDING or divides_by_a_constant or (name in _LINEAR and len(inputs) == 1)):
            return False
        nodes += inputs
    return objective.grad_fn is not None
