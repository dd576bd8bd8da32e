"""In eval mode, BatchNorm reads running statistics, which follow the weights. A target's gradient must allow for that.

Without this, it would ask for changes that the statistics undo, such as of a convolution's scale.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from cm6.distributed.dtensors import spread_like, whole_of
from cm6.step.forward import Loss
from cm6.task import Task

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


def batch_norms(task: Task) -> list[Any]:
    """Those that training updates, and that have trained weights, from whose gradients the statistics' follow."""
    norms = (one for one in task.modules() if isinstance(one, _NORMS) and one.training and one.running_var is not None)
    return [one for one in norms if one.affine and one.weight.requires_grad]


@contextmanager
def statistics_loss(task: Task, gradients: dict[Tensor, Tensor]) -> Iterator[Loss]:
    """A loss of training batches, whose gradient is what the weights do to the target through the statistics.

    `gradients` are this process's rows of the target's, by weight.
    A layer gives weight · (x - mean) ÷ √variance + bias, so those of its statistics follow from its weights'.
    """
    slopes, terms = {}, list[Tensor]()
    for norm in batch_norms(task):
        weight, variance = whole_of(norm.weight), norm.running_var + norm.eps
        by_weight, by_bias = (whole_of(spread_like(one, gradients[one])) for one in (norm.weight, norm.bias))
        slopes[norm] = -weight * by_bias * variance.rsqrt(), -weight * by_weight / (2 * variance)

    def note(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        (by_mean, by_variance), others = slopes[norm], [0, *range(2, inputs[0].ndim)]
        terms.append(by_mean @ inputs[0].mean(others) + by_variance @ inputs[0].var(others))

    def loss(batch: Any) -> Tensor:
        terms.clear()
        answer = task(task.augment(batch))
        by_row = getattr(answer, "loss", answer)
        # Under sharding, the backward pass must go through every block.
        return 0 * by_row.reshape(len(by_row), -1).sum(1) + sum(terms)

    with ExitStack() as hooks:
        for norm in slopes:
            hooks.enter_context(norm.register_forward_pre_hook(note))
        yield loss
