"""The rivals: data loading and a training step as most people write them, with no guarantees."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from cm6.chess.decisions import Wide
from cm6.config.settings import Config
from cm6.data.arrays import Arrays
from cm6.data.curriculum import Curriculum
from cm6.distributed.buffers import Buffers
from cm6.model.building import build_task
from cm6.run.context import RunContext
from cm6.step.forward import TaskRunner
from cm6.step.update import Update
from cm6.torch_private import compile_untimed


class Rows(Dataset[dict[str, Tensor]]):
    """Of chess or of arrays, one at a time."""

    def __init__(self, curriculum: Curriculum) -> None:
        self.curriculum, self._states = curriculum, curriculum.states
        arrays = curriculum.training if isinstance(curriculum, Arrays) else {}
        self._tensors = {name: torch.tensor(array) for name, array in arrays.items()}  # as in a TensorDataset

    def __len__(self) -> int:
        return len(self.curriculum.schedule)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if self._tensors:
            return {name: tensor[index % self._states] for name, tensor in self._tensors.items()}
        state, _, tie = self.curriculum.schedule[index].item()
        assert isinstance(self.curriculum, Wide)
        x, y = self.curriculum.x[state].astype("int64"), self.curriculum.ties_of(state)[tie].astype("int64")
        x[-2:] = y[:2]
        return {"x": torch.from_numpy(x), "y": torch.from_numpy(y)}


def plain_step(
    config: Config, context: RunContext, batches: Iterator[dict[str, Tensor]], ddp: bool, parts: int
) -> Callable[[], None]:
    """With cm6's model and update, so that only what surrounds them differs. The compiler may time its kernels."""
    rows, device = context.curriculum.manifest.rows, context.hardware.device
    runner = TaskRunner(build_task(config.model, rows, config.train.seed), device, context.hardware.bf16).to(device)
    compiler = compile_untimed if config.train.compile else None
    update = Update(runner, context.settings, context.plan, context.hardware.bf16, compiler)
    if config.train.compile:
        runner.compile(fullgraph=True, dynamic=False)
    trained: torch.nn.Module = runner
    if ddp:
        group = torch.distributed.new_group(backend=context.hardware.gradient_backend)
        trained = DistributedDataParallel(runner, process_group=group)
        trained.broadcast_buffers = bool(Buffers(runner).kinds)  # as by default, but not for constant tables

    def backward(module: torch.nn.Module) -> None:
        losses = module({name: tensor.to(device, non_blocking=True) for name, tensor in next(batches).items()})
        loss, weights = losses.loss, losses.weights
        mean = loss.mean() if weights is None else (loss * weights).sum() / weights.sum()
        (mean / parts if parts > 1 else mean).backward()

    def step() -> None:
        runner.zero_grad()
        for _ in range(parts - 1):
            backward(runner)
        backward(trained)
        update.set_rates(context.settings.warmup_steps or 1)  # the peak
        update.apply()

    return step
