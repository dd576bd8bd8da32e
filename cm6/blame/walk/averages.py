"""Frozen weights that a task's `after_step` moves toward trained ones, as an EMA does. Blame watches how far."""

from collections.abc import Collection, Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn

from cm6.distributed.dtensors import inner_products, own_rows, rows_of
from cm6.errors import UserError
from cm6.run.trainer import Trainer

_STEPS_TO_JUDGE = 10  # that have changed a weight
_LEAST_EXPLAINED = 0.5  # of the squares of its changes. Rounding is a good part of a slow average's.


class Averages:
    """A step moves each `follower` by some share of the way to its leader."""

    def __init__(self, trainer: Trainer, changed: Mapping[str, Tensor]) -> None:
        """The model is as it was at the run's end. `changed` has the earlier values of changed parameters."""
        trained = trainer.optimizers.parameters
        self._shards_in = trainer.context.runner.shards_in
        frozen = ((name, weight) for name, weight in trainer.task.named_parameters() if not weight.requires_grad)
        named = {name: weight for name, weight in frozen if name in changed and weight.is_floating_point()}
        self.names, self.followers = list(named), list(named.values())
        likeliest = (self._leader(one, rows_of(one, changed[name]), trained) for name, one in named.items())
        # By the follower's place, its leader's among the trained weights, if one of those has its shape.
        self.leaders = {index: leader for index, leader in enumerate(likeliest) if leader is not None}
        self._trained, self._before = trained, list[Tensor]()

    def _leader(self, follower: Tensor, earlier: Tensor, trained: list[nn.Parameter]) -> int | None:
        """The weight toward which it has moved. A slow average may still be nearer to another that began alike."""
        move = (own_rows(follower) - earlier).float()

        def progress_toward(place: int) -> float:
            way = (own_rows(trained[place]) - earlier).float()
            along, square = inner_products([move, way], [way, way], self._shards_in).tolist()
            return along / square**0.5 if square else 0

        alike = (place for place, weight in enumerate(trained) if weight.shape == follower.shape)
        return max(alike, key=progress_toward, default=None)

    def before_step(self) -> None:
        self._before = [own_rows(follower).clone() for follower in self.followers]

    def after_step(self) -> Tensor:
        """For each follower, the share of the way that it has moved, and its move's square: explained, and whole."""
        if not self.followers:
            return torch.empty(0, 3)
        moves = [(own_rows(one) - before).float() for one, before in zip(self.followers, self._before, strict=True)]
        ways = [torch.zeros_like(move) for move in moves]
        for index, leader in self.leaders.items():
            ways[index] += own_rows(self._trained[leader]) - self._before[index]
        products = inner_products([*moves, *ways, *moves], [*ways, *ways, *moves], self._shards_in)
        along, way_squares, move_squares = products.view(3, -1)
        shares = (along / way_squares).nan_to_num(0, 0, 0).clamp(0, 1)
        explained = shares * (2 * along - shares * way_squares)
        return torch.stack([shares, explained, move_squares], 1).cpu()

    def require_averages(self, read: Collection[int], moves: Tensor, ended: bool) -> None:
        """Refuse a target that has `read` a follower which is no average. `moves` are from `after_step`."""
        for index in read:
            _, explained, whole = moves[:, index].T
            can_judge = ended or whole.count_nonzero() >= _STEPS_TO_JUDGE
            if can_judge and explained.sum() < _LEAST_EXPLAINED * whole.sum():
                self.refuse(index)

    def refuse(self, index: int) -> NoReturn:
        raise UserError(
            f"The target depends on {self.names[index]}, which the task's after_step changes. blame can follow a "
            "moving average of a trained weight, and this is not one."
        )
