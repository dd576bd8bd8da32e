"""The rivals: data loading and a training step as most people write them, with no guarantees."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from cm6.data.folder import Curriculum
from cm6.nn.scorer import Scorer, build_model
from cm6.train.optimizer import build_optimizers, update
from cm6.train.training import Setup


class Rows(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, curriculum: Curriculum) -> None:
        self.curriculum = curriculum

    def __len__(self) -> int:
        return len(self.curriculum.schedule)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        state, _, tie = self.curriculum.schedule[index].item()
        x, y = self.curriculum.x[state].astype("int64"), self.curriculum.ties_of(state)[tie].astype("int64")
        x[-2:] = y[:2]
        return torch.from_numpy(x), torch.from_numpy(y)


def plain_step(setup: Setup, batches: Iterator[list[Tensor]], ddp: bool) -> Callable[[], None]:
    """With cm6's model and update, so that only what surrounds them differs. The compiler may time its kernels."""
    config, rows, device = setup.config, setup.curriculum.manifest.rows, setup.hardware.device
    scorer = Scorer(build_model(config.model, rows, config.train.seed), rows, setup.hardware.bf16).to(device)
    optimizers = build_optimizers(scorer.model, config.train, setup.hardware.bf16)
    parameters = list(scorer.parameters())
    if config.train.compile:
        scorer.compile(fullgraph=True, dynamic=False)
    trained: torch.nn.Module = scorer
    if ddp:
        group = torch.distributed.new_group(backend=setup.hardware.gradient_backend)
        trained = DistributedDataParallel(scorer, process_group=group)
        trained.broadcast_buffers = False

    def step() -> None:
        scorer.zero_grad()
        trained(*(tensor.to(device, non_blocking=True) for tensor in next(batches)))[2].mean().backward()
        update(parameters, optimizers, config.train, lr_scale=1)

    return step
