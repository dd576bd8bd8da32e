"""What the built-in tasks share: rows `x` go through `predict(trunk(embed(x)), x)` to logits for their targets `y`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.nn.trunk import Trunk, short_trajectory, with_elapsed
from cm6.task import Losses, Task

# What a model makes of a batch of contexts: given M pairs of first and second target for each, the logits of the three
# targets along each pair. Training asks about one pair, and making a decision asks about all the possible ones at once.
Continuations = Callable[[Tensor], Tensor]

_SHORT_WEIGHT = _CONSISTENCY_WEIGHT = 0.1


class SideLoss(NamedTuple):
    weight: float  # in the objective
    loss_B: Tensor  # 0 for a row with no target
    has_a_target_B: Tensor


class Model(Task, ABC):
    trunk: Trunk
    rows_interact = False
    by_token = False  # Is a row's accuracy the share of its targets that are right, and not whether all are?

    @abstractmethod
    def embed(self, x_BT: Tensor) -> Tensor:
        """The trunk's input."""

    @abstractmethod
    def predict(self, h_BTD: Tensor, x_BT: Tensor) -> Tensor:
        """Logits in fp32 by row, target and class. None may depend on its own target or a later one."""

    @abstractmethod
    def judge(self, context_BT: Tensor) -> tuple[Continuations, Tensor | None]:
        """For a decision, with a value head's log-probabilities if it has one. It must agree with `predict`."""

    def sharded_blocks(self) -> list[nn.Module]:
        """A looped trunk runs its blocks more often in one lane than in another."""
        return list(self.trunk.blocks) if self.trunk.modulation is None else []

    def side_losses(self, h_BTD: Tensor, batch: dict[str, Tensor]) -> dict[str, SideLoss]:
        """Further losses, by name."""
        return {}

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        """A looped model also learns from a short trajectory, and to end it where the full one ends."""
        x_BT, y_BY = batch["x"], batch["y"]
        embedded_BTD = self.embed(x_BT)
        full_BTD = self.trunk(embedded_BTD)
        logits_BYC = self.predict(full_BTD, x_BT)
        objective_BY = loss_BY = cross_entropy(logits_BYC, y_BY)
        if "short" in batch:
            short_BTD = self.trunk(embedded_BTD, trajectory_S2=batch["short"])
            distance_B = (short_BTD.float() - full_BTD.detach()).square().mean((1, 2))
            short_loss_BY = cross_entropy(self.predict(short_BTD, x_BT), y_BY)
            objective_BY = loss_BY + _SHORT_WEIGHT * short_loss_BY + _CONSISTENCY_WEIGHT * distance_B[:, None]
        right_BY = logits_BYC.argmax(2) == y_BY
        accuracy = right_BY.float().mean(1) if self.by_token else right_BY.all(1).float()
        weights_BY, accuracy = (y_BY >= 0, right_BY) if "length" in batch else (None, accuracy)  # of sequences
        metrics = {}
        for name, side in self.side_losses(full_BTD, batch).items():
            objective_BY = objective_BY + side.weight * side.loss_B[:, None]
            metrics[name] = side.loss_B.detach().where(side.has_a_target_B, torch.nan)
        return Losses(loss_BY, weights_BY, objective_BY, metrics | {"accuracy": accuracy})

    def augment(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Draw a looped model's short trajectory."""
        if self.trunk.modulation is None:
            return batch
        x_BT, trajectory = batch["x"], with_elapsed(short_trajectory(self.trunk.modulation.loops))
        short_S2 = torch.tensor(trajectory, pin_memory=x_BT.is_cuda)  # so that the host needn't wait for the copy
        return batch | {"short": short_S2.to(x_BT.device, non_blocking=True)}

    def matrices(self) -> list[nn.Parameter]:
        return self.trunk.matrices()

    def decayed(self) -> list[nn.Parameter]:
        return self.trunk.matrices()


def cross_entropy(logits_BYC: Tensor, y_BY: Tensor) -> Tensor:
    # Flat, because the kernel for more than two dimensions has no deterministic form on CUDA.
    return functional.cross_entropy(logits_BYC.flatten(0, 1), y_BY.flatten(), reduction="none").view(y_BY.shape)
