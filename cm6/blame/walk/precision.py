"""Runs a task in fp32, whatever it trained in. Blame takes differences that bf16 and TF32 would round away."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cm6.hardware.flags import WITHOUT_TF32, kept_flags, set_flags
from cm6.step.forward import TaskRunner

WIDENED_AT_ONCE = 1 << 29  # bytes of frozen weights. If a task has more, they are widened one block at a time.

_NARROW = torch.bfloat16, torch.float16


@contextmanager
def in_fp32(runner: TaskRunner) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(kept_flags(WITHOUT_TF32))
        set_flags(WITHOUT_TF32)
        stack.enter_context(runner.without_autocast())
        if runner.sharding:
            stack.enter_context(runner.sharding.not_narrowed())
        if narrow := sum(2 * weight.numel() for weight in runner.parameters() if weight.dtype in _NARROW):
            by_block = runner.sharding or narrow > WIDENED_AT_ONCE
            stack.enter_context(_Widening(runner, runner.task.sharded_blocks() if by_block else []).hooked())
        yield


class _Widening:
    """A block's frozen weights are in fp32 only while it runs. Those outside the blocks stay so from their first use.

    The backward pass would keep every block's wide weights alive, so it keeps the narrow ones and widens them again.
    """

    def __init__(self, root: nn.Module, blocks: list[nn.Module]) -> None:
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        self._root, self._blocks = root, blocks
        self._roots_names = [name for name, weight in root.named_parameters() if weight not in in_blocks]
        self._roots_data: dict[Tensor, Tensor] = {}  # narrow, by weight
        self._running: nn.Module | None = None  # the block whose weights are wide
        self._replaced: list[tuple[nn.Module, str, Tensor]] = []  # its layers, names and narrow weights
        self._narrow_at: dict[int, Tensor] = {}  # and those by the address of their wide copy

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Under sharding, the hooks run after FSDP has gathered a block, and before it lets the block go."""
        with ExitStack() as hooks:
            hooks.callback(self._narrow_root)
            hooks.enter_context(self._root.register_forward_pre_hook(self._widen_root))
            # Activation checkpointing may run a block's forward again without its hooks, so its parts have them too.
            for part in {part for block in self._blocks for part in block.modules()}:
                hooks.enter_context(part.register_forward_pre_hook(self._widen))
                hooks.enter_context(part.register_forward_hook(self._narrow, prepend=True, always_call=True))
            if self._blocks:
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
            yield

    def _widen_root(self, root: nn.Module, _: Any) -> None:
        for weight in map(root.get_parameter, () if self._roots_data else self._roots_names):
            if weight.dtype in _NARROW:
                self._roots_data[weight], weight.data = weight.data, weight.data.float()

    def _narrow_root(self) -> None:
        for weight, data in self._roots_data.items():
            weight.data = data

    def _widen(self, block: nn.Module, _: Any) -> None:
        """With new parameters, since activation checkpointing may keep the very object that a layer has used."""
        if self._running is not None:
            return
        named = ((layer, *pair) for layer in block.modules() for pair in layer.named_parameters(recurse=False))
        self._running, self._replaced = block, [one for one in named if one[2].dtype in _NARROW]
        for layer, name, weight in self._replaced:
            setattr(layer, name, wide := nn.Parameter(weight.float(), requires_grad=False))
            self._narrow_at[wide.untyped_storage().data_ptr()] = weight

    def _narrow(self, block: nn.Module, *_: Any) -> None:
        if block is self._running:
            for layer, name, weight in self._replaced:
                setattr(layer, name, weight)
            self._running, self._narrow_at = None, {}

    def _pack(self, saved: Tensor) -> Any:
        narrow = self._narrow_at.get(saved.untyped_storage().data_ptr()) if saved.layout == torch.strided else None
        return saved.detach() if narrow is None else (narrow, saved.shape, saved.stride(), saved.storage_offset())

    def _unpack(self, packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].float().as_strided(*packed[1:])
