"""Finds changing state that a later step can read and no checkpoint holds. Each process would also have its own."""

import time
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from cm6.bytecode import names_in, nested_code, training_methods
from cm6.checks.readable import LARGEST, LENGTH, OUTSIDE, readable
from cm6.step.optim.state import saves_otherwise
from cm6.store.nested import quick_hash
from cm6.task import is_dense

Fingerprints = dict[str, str]  # by what a message calls each thing

MODE, _BUFFERS = "training or requires_grad", "list of buffers"
_COMPUTED = "computed"  # in place of the fingerprint of a tensor that has just come from the weights

_WRITTEN, _SCANNED = "the number ", "the numbers in "
_STARTED = 3600  # seconds ago, at most. A clock's reading from since then differs at every launch, and means nothing.


def fingerprints(
    task: nn.Module, optimizers: Iterable[Optimizer] = (), saved: Sequence[object] = (), modes: bool = True
) -> Fingerprints:
    """Of all that training can read, but for the `saved` tensors and objects, and without `modes`, those."""
    holders = _labelled(task, optimizers)
    things = readable(holders, but=saved)
    for label, holder in holders.items():
        if isinstance(holder, nn.Module):
            weights = dict(holder.named_parameters(recurse=False))
            buffers = dict(holder.named_buffers(recurse=False, remove_duplicate=False))
            own: dict[str, Any] = {name: one.detach() for name, one in (weights | buffers).items() if not is_lazy(one)}
            own[_BUFFERS] = " ".join(sorted(buffers))
            own |= {MODE: [holder.training, *(weight.requires_grad for weight in weights.values())]} if modes else {}
            things |= {label.format(name): value for name, value in own.items()}
        elif saves_otherwise(holder):
            weights_in_order = (weight for group in holder.param_groups for weight in group["params"])
            states = [holder.state[weight] for weight in weights_in_order if holder.state.get(weight)]
            things |= {label.format("state"): states} if states else {}
    free = {one.data_ptr() for one in saved if isinstance(one, Tensor) and not isinstance(one, DTensor)}
    return {name: found for name, value in things.items() if (found := _fingerprint(name, value, free))}


def _labelled(task: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, Any]:
    """Each by how a message calls its attributes, with {} for the attribute's name."""
    paths = ((prefix.replace("{", "(").replace("}", ")"), module) for prefix, module in task.named_modules())
    modules = {f"{path}.{{}} ({type(module).__name__})".lstrip("."): module for path, module in paths}
    return modules | {f"{{}} {_owner(number, one)}": one for number, one in enumerate(optimizers)}


def _owner(number: int, optimizer: Optimizer) -> str:
    return f"(optimizer {number}, {type(optimizer).__name__})"


def _fingerprint(name: str, value: Any, free: Container[int] = ()) -> str | None:
    if isinstance(value, DTensor) or (isinstance(value, Tensor) and is_lazy(value)):  # `forward` gets a shard's copy.
        return None
    if isinstance(value, Tensor | np.ndarray) and name.startswith(OUTSIDE) and np.prod(value.shape) > LARGEST:
        return None  # It is taken for data.
    if isinstance(value, np.ndarray):
        return quick_hash([value.tobytes()])
    if not isinstance(value, Tensor):
        return quick_hash(value)
    if value.requires_grad:
        return _COMPUTED if value.grad_fn else None
    if not is_dense(value):
        entries = value.to_sparse_coo().coalesce()
        return quick_hash([entries.indices(), entries.values()])
    if value.data_ptr() in free or (
        value.numel() and not value.untyped_storage().size()
    ):  # FSDP frees what it gathers.
        return None
    return quick_hash(value.to("cpu", copy=True))  # A copy, since once NumPy has seen a tensor, it can't be resized.


class Watch:
    """Follows a launch's fingerprints. A value may appear, as a table does at its first use, but not change."""

    def __init__(self, first: Fingerprints, optimizers: Iterable[Optimizer] = (), scratch: Iterable[str] = ()) -> None:
        self._first = self._last = first
        self.scratch = set(scratch)  # attributes that have held a result of the batch, which the next one replaces
        saving = (pair for pair in enumerate(optimizers) if saves_otherwise(pair[1]))
        self._may_save_them = tuple(_owner(*pair) for pair in saving)

    def restored(self, now: Fingerprints) -> None:
        self._last = now

    def changed(self, now: Fingerprints, excused: Callable[[str], bool] = lambda _: False) -> list[str]:
        """Since the last look."""
        before, self._last = self._last, now
        self.scratch |= {_whole(name) for name, value in now.items() if value == _COMPUTED}
        names = (name for name in self.differing(before, now) if not _whole(name).endswith(self._may_save_them))
        return [name for name in names if not excused(name)]

    def differing(self, before: Fingerprints, now: Fingerprints) -> list[str]:
        return [name for name in before if now.get(name) != before[name] and _whole(name) not in self.scratch]

    def gained(self) -> Fingerprints:
        """What a new launch wouldn't hold by itself, but for the items of global caches."""
        new = {name: self._last[name] for name in self.differing(self._last, self._first)}
        return {name: value for name, value in new.items() if not (is_outside(name) and "[" in name)}


def _whole(name: str) -> str:
    return name.partition("[")[0]


def names_text(names: Sequence[str]) -> str:
    return names[0].removesuffix(LENGTH) + (f" and {len(names) - 1} more" if names[1:] else "")


def refusal(changed: Sequence[str]) -> str:
    return (
        f"The task changes its {names_text(changed)} as it runs, and a later step can read that. No checkpoint would "
        "hold the change, so a resume would not be exact. Keep state in buffers that __init__ makes, or in an object "
        "with a state_dict that only optimize, after_step or after_validation changes. Name what forward carries "
        "from one batch to the next in the class attribute `carried`. Draw random numbers from the global generators. "
        "What is only for logging belongs in report, and a metric of torchmetrics in score."
    )


def is_outside(name: str) -> bool:
    return name.startswith(OUTSIDE)


def settles_at_first_use(name: str) -> bool:
    """A lazy layer learns its sizes, a table is made, a part is put in eval mode, or a message is printed once."""
    return is_outside(name) or any(sign in name for sign in ("(Lazy", f"{MODE} (", f"{_BUFFERS} ("))


def constants(task: nn.Module, optimizers: Iterable[Optimizer] = ()) -> Fingerprints:
    """The numbers that the user's training code holds or reads. One step can't show a change to one that acts later."""
    holders = _labelled(task, optimizers)
    methods, written = training_methods(holders.values()), Fingerprints()
    for code in (code for method in methods for code in nested_code(method.__code__)):
        numbers = (one for one in code.co_consts if type(one) in (int, float))
        written |= {f"{_WRITTEN}{number} in {code.co_qualname}": "" for number in numbers}
        written[_SCANNED + code.co_qualname] = ""
    words = set().union(*map(names_in, methods))
    values = readable(holders, in_libraries=False).items()
    return written | {name: quick_hash(value) for name, value in values if _is_number(value) and _is_named(name, words)}


def changed_constants(then: Fingerprints, now: Fingerprints) -> list[str]:
    """A value or a function may come or go with an edit, but a number that is written in one changes by going."""

    def is_gone(name: str) -> bool:
        return name.startswith(_WRITTEN) and _SCANNED + name.rpartition(" in ")[2] in now

    return [name for name in then if (now[name] != then[name] if name in now else is_gone(name))]


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return not any(value > 100 and 0 <= clock - value < _STARTED for clock in (time.time(), time.monotonic()))
    if isinstance(value, Tensor):
        is_table = is_dense(value) and not (value.requires_grad or isinstance(value, DTensor))
        return is_table and value.numel() <= LARGEST
    return isinstance(value, int | np.number) or (isinstance(value, np.ndarray) and value.size <= LARGEST)


def _is_named(name: str, words: set[str]) -> bool:
    """Of a script's arguments, only those that the task's code names."""
    return all(key.partition("']")[0] in words for key in name.split("['")[1:])
