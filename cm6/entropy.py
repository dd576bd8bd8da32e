"""`cm6.cross_entropy`: torch's, with its mean left to the step."""

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from cm6.errors import UserError
from cm6.task import Losses


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_dim: int | None = None,
    metrics: Mapping[str, Tensor] = {},
) -> Losses:
    """The Losses whose mean is `torch.nn.functional.cross_entropy` of a whole step.

    The classes may come second, as in torch, or last, as in transformers. `labels` are classes or probabilities.

    >>> losses = cross_entropy(torch.zeros(2, 3, 4), torch.tensor([[1, 1, -100], [0, -100, -100]]))
    >>> losses.weights.tolist()
    [[1.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """
    dim = _class_dim(logits, labels) if class_dim is None else class_dim
    logits, soft = logits.movedim(dim, -1), labels.is_floating_point()
    # Flat, because the kernel for more than two dimensions has no deterministic form on CUDA.
    flat_labels = labels.movedim(dim, -1).flatten(0, -2) if soft else labels.flatten().long()
    terms = functional.cross_entropy(
        logits.flatten(0, -2),
        flat_labels,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(logits.shape[:-1])
    if soft:  # torch then divides by the number of targets, whatever the classes weigh.
        return Losses(terms, metrics=metrics)
    counted = flat_labels.view(terms.shape) != ignore_index
    if weight is None:
        return Losses(terms, counted.float(), metrics=metrics)
    if label_smoothing and not torch.compiler.is_compiling():
        _require_no_zero(weight)
    weights = weight[flat_labels.view(terms.shape) * counted] * counted
    return Losses(terms / torch.where(weights == 0, 1, weights), weights, metrics=metrics)


def _class_dim(logits: Tensor, labels: Tensor) -> int:
    shapes = f"logits of the shape {tuple(logits.shape)} and labels of {tuple(labels.shape)}"
    places = {1, logits.ndim - 1} if logits.ndim > 1 else set()
    if labels.is_floating_point():
        fitting = [dim for dim in places if labels.shape == logits.shape]
    else:
        fitting = [dim for dim in places if labels.shape == logits.shape[:dim] + logits.shape[dim + 1 :]]
    if not fitting:
        raise UserError(
            f"cm6.cross_entropy can't match {shapes} ({labels.dtype}). "
            "Give a whole number for each row and target, or probabilities that are shaped like the logits."
        )
    if len(fitting) > 1:
        raise UserError(f"cm6.cross_entropy can't tell where the classes are in {shapes}. Give class_dim=1 or -1.")
    return fitting[0]


@lru_cache(8)  # Reading the weights waits for the device.
def _require_no_zero(weight: Tensor) -> None:
    if not weight.all():
        raise UserError(
            "With label_smoothing, torch gives a class of weight 0 a loss, which is no weighted mean. "
            "Leave that class out with ignore_index, or give it a small weight."
        )
