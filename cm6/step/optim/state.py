"""Loads an optimizer's state exactly as it was saved."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from cm6.distributed.dtensors import sharded_like
from cm6.store.nested import snapshot, with_leaves


def saves_otherwise(optimizer: Optimizer) -> bool:
    """Then what is saved may not be what it holds."""
    return type(optimizer).state_dict is not Optimizer.state_dict


def copy_of(optimizer: Optimizer) -> Optimizer:
    """With the optimizers that it wraps. Loading binds new containers, and copy.copy would drop its attributes."""
    twin = object.__new__(type(optimizer))
    inner = {name: copy_of(one) for name, one in vars(optimizer).items() if isinstance(one, Optimizer)}
    vars(twin).update(vars(optimizer) | inner)
    return twin


def load_exactly(optimizer: Optimizer, saved: dict[str, Any], may_change: bool = True) -> None:
    """load_state_dict casts each tensor to its parameter's type, which spoils fp32 master weights, and mangles text.

    Unless it `may_change` what it is given, it needs no copy of that.
    """
    if saves_otherwise(optimizer):
        optimizer.load_state_dict(snapshot(saved))
        return
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    weights = dict(zip(numbers, (one for group in optimizer.param_groups for one in group["params"]), strict=True))
    states = {number: _sharded_like(weights.get(number), state) for number, state in saved["state"].items()}
    optimizer.load_state_dict(snapshot(saved) if may_change else saved | {"state": states})
    for number, weight in weights.items():
        if number in states:
            optimizer.state[weight] = _placed_like(optimizer.state[weight], states[number], weight.device)


def _sharded_like(weight: Any, state: Any) -> Any:
    return with_leaves(state, lambda _, leaf: sharded_like(weight, leaf))


def _placed_like(loaded: Any, saved: Any, device: torch.device) -> Any:
    """The saved values, on the devices that torch chose for them."""
    if isinstance(saved, Tensor):
        return saved.to(loaded.device if isinstance(loaded, Tensor) else device, copy=not isinstance(saved, DTensor))
    if isinstance(saved, dict):
        return {key: _placed_like(loaded.get(key), item, device) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(_placed_like(*pair, device) for pair in zip(loaded, saved, strict=True))
    return saved
