"""What an optimizer multiplies a gradient by, apart from its rate: the gains that blame holds fixed for some steps.

Adam has a gain for each value, SGD has none, and Muon has a matrix that acts on a weight's shorter side.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cm6.config.settings import UpdateSettings
from cm6.distributed.dtensors import inner_products, own_rows, rows_of, spread_like, whole_of
from cm6.errors import UserError
from cm6.run.trainer import Trainer
from cm6.step.optim import muon

CUT_OFF = 3.0  # times the gain of an average gradient. Weights whose gradients are tiny would swamp all others.

Rule = Literal["adam", "sgd", "muon"]

_RULES: dict[type, Rule] = {
    **dict.fromkeys((torch.optim.AdamW, torch.optim.Adam), "adam"),
    torch.optim.SGD: "sgd",
    **dict.fromkeys((torch.optim.Muon, muon.BatchedMuon, muon.ShardedMuon), "muon"),
}


@dataclass(frozen=True)
class Group:
    """One of an optimizer's parameter groups."""

    rule: Rule
    optimizer: torch.optim.Optimizer
    number: int  # in its optimizer. Loading a state makes new dicts of the groups.
    places: list[int]  # of its weights, among the trained ones

    @property
    def options(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.number]


class Scaling:
    def __init__(self, trainer: Trainer) -> None:
        """It refuses the optimizers that it doesn't know."""
        self._update, self.weights = trainer.train_step.update, trainer.optimizers.parameters
        self._optimizers = trainer.optimizers
        self._first_layout = self._layout()
        self._shards_in = trainer.context.runner.shards_in
        for name, weight in trainer.task.named_parameters():
            if weight.requires_grad and weight.dtype not in (torch.float32, torch.float64):
                raise UserError(f"blame needs the trained weights in fp32, and the task's {name} is {weight.dtype}.")
        places: dict[Tensor, int] = {weight: place for place, weight in enumerate(self.weights)}
        self.groups: list[Group] = []
        for optimizer in trainer.optimizers.by_name.values():
            maximizes = any(group.get("maximize") for group in optimizer.param_groups)
            if type(optimizer) not in _RULES or maximizes:
                name = type(optimizer).__name__ + " with maximize" * maximizes
                raise UserError(f"blame can't follow the optimizer {name}. It knows AdamW, Adam, SGD and Muon.")
            for number, group in enumerate(optimizer.param_groups):
                if own := [places[weight] for weight in group["params"] if weight in places]:
                    self.groups.append(Group(_RULES[type(optimizer)], optimizer, number, own))
        self._rules = {place: group.rule for group in self.groups for place in group.places}

    def require_the_same_weights(self) -> None:
        """As when the task was built."""
        if self._layout() != self._first_layout:
            raise UserError("blame can't follow a run that freezes or unfreezes parameters, or adds parameter groups.")

    def _layout(self) -> list[int]:
        groups = (len(one.param_groups) for one in self._optimizers.by_name.values())
        return [*map(id, self._optimizers.parameters), *groups]

    def settings(self) -> list[list[float]]:
        """For each group, as they stand."""
        return [settings_of(group, self._update.settings) for group in self.groups]

    def gains(self, grams: dict[int, Tensor]) -> dict[int, Tensor]:
        """From the optimizers' present state and Muon's `grams`, by the weight's place. They are in bf16."""
        return self._adams_gains() | self._muons_gains(grams)

    def _states(self, rule: Rule) -> Iterator[tuple[int, Group, dict[str, Any]]]:
        for group in (group for group in self.groups if group.rule == rule):
            for place in group.places:
                yield place, group, group.optimizer.state.get(self.weights[place], {})

    def _adams_gains(self) -> dict[int, Tensor]:
        def root(place: int, group: Group, state: dict[str, Any]) -> Tensor:
            if not state:  # No step has used the weight yet.
                return torch.zeros_like(own_rows(self.weights[place]))
            second = own_rows(state.get("max_exp_avg_sq", state["exp_avg_sq"]))
            return (second / (1 - float(group.options["betas"][1]) ** float(state["step"]))).sqrt_()

        if not (states := list(self._states("adam"))):
            return {}
        roots = [root(*one) for one in states]
        total = inner_products(roots, map(torch.ones_like, roots), self._shards_in).sum()
        least = float(total) / sum(self.weights[place].numel() for place, _, _ in states) / CUT_OFF
        gains = {}
        for (place, group, _), one in zip(states, roots, strict=True):
            divisor = one.add_(group.options["eps"]).clamp_(min=max(least, 1e-30))
            gains[place] = spread_like(self.weights[place], divisor.reciprocal_().bfloat16())
        return gains

    def blank_grams(self) -> dict[int, Tensor]:
        """On the host, by the place of each of Muon's matrices."""
        sides = {place: min(self.weights[place].shape) for place, _, _ in self._states("muon")}
        return {place: torch.zeros(side, side) for place, side in sides.items()}

    def mix_in_grams(self, grams: dict[int, Tensor], share: float) -> None:
        """Move each toward the Gram matrix of its present momentum. One momentum alone would give noisy gains."""
        for place, group, state in self._states("muon"):
            weight = self.weights[place]
            if isinstance(group.optimizer, muon.BatchedMuon):
                momentum = group.optimizer.momentum_of(weight)
            else:
                momentum = whole_of(state.get("momentum_buffer", torch.zeros_like(weight)))
            wide = momentum.T if len(momentum) > momentum.shape[1] else momentum
            grams[place] = grams[place].lerp((wide @ wide.T).float().cpu(), share)

    def _muons_gains(self, grams: dict[int, Tensor]) -> dict[int, Tensor]:
        gains = {}
        for place, group, _ in self._states("muon"):
            weight = self.weights[place]
            matrix = rounds_as_a_matrix(grams[place]) * _rate_factor(weight, group.options)
            gains[place] = matrix.bfloat16()
        return gains

    def placed(self, gains: dict[int, Tensor]) -> dict[int, Tensor]:
        """From `gains`, or their copy on the host, what `scaled` takes. A sharded run leaves Muon's where they are."""

        def place_one(weight: nn.Parameter, rule: Rule, gain: Tensor) -> Tensor:
            if rule == "adam":
                return (own_rows(gain) if isinstance(gain, DTensor) else rows_of(weight, gain)).to(weight.dtype)
            return gain if self._shards_in else gain.to(weight)

        return {place: place_one(self.weights[place], self._rules[place], gain) for place, gain in gains.items()}

    def scaled(self, place: int, gains: dict[int, Tensor], own: Tensor, out: Tensor) -> None:
        """Multiply this process's rows of a tensor that is shaped like the weight at that place."""
        rule, weight = self._rules.get(place), self.weights[place]
        if rule is None:  # No optimizer holds it.
            out.zero_()
        elif rule == "sgd":
            out.copy_(own)
        elif rule == "adam":
            torch.mul(gains[place], own, out=out)
        else:
            whole, gain = whole_of(spread_like(weight, own)), gains[place].to(own)
            out.copy_(rows_of(weight, whole @ gain if len(whole) > whole.shape[1] else gain @ whole))


def rounds_as_a_matrix(gram: Tensor) -> Tensor:
    """What Muon's rounds multiply a momentum with this Gram matrix by, with the gains cut off."""
    squares, axes = torch.linalg.eigh(gram.double())
    norm = squares.clamp_(min=0).sum().sqrt().clamp(min=1e-7)
    values, gains, (a, b, c) = squares.sqrt() / norm, torch.ones_like(squares) / norm, muon.COEFFICIENTS
    for _ in range(muon.ROUNDS):
        factors = a + b * values**2 + c * values**4
        values, gains = values * factors, gains * factors
    gains = gains.clamp(max=CUT_OFF / gains.reciprocal().mean()) * squares.any()
    return ((axes * gains) @ axes.T).float()


def _rate_factor(weight: Tensor, options: dict[str, Any]) -> float:
    rows, columns = weight.shape
    if options.get("adjust_lr_fn") == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


@dataclass(frozen=True)
class StepFactors:
    """By step and group."""

    rates: Tensor  # All that a step's gradient will ever move a weight is this, times the gain.
    decays: Tensor  # the share of a weight that the step's decoupled decay takes
    penalties: Tensor  # the other kind of weight decay, which is added to the gradient


def settings_of(group: Group, of_run: UpdateSettings) -> list[float]:
    """The columns that `step_factors` takes. cm6's own Muon has some in the run's settings."""
    options = group.options
    decay = options.get("weight_decay", of_run.weight_decay)
    if group.rule == "adam":
        momentum, is_nesterov, is_decoupled = options["betas"][0], False, options["decoupled_weight_decay"]
        kept = 1 - momentum  # the share of a gradient that enters the momentum
    elif group.rule == "sgd":
        momentum, is_nesterov, is_decoupled = options["momentum"], options["nesterov"], False
        kept = 1 - options["dampening"] if momentum else 1
    else:
        momentum, is_nesterov = options.get("momentum", of_run.muon_momentum), options.get("nesterov", True)
        kept, is_decoupled = 1 - momentum, True
    decays = (decay, 0) if is_decoupled else (0, decay)
    return list(map(float, (options["lr"], momentum, kept, is_nesterov, *decays)))


def step_factors(groups: list[Group], settings: Tensor, first_step: int) -> StepFactors:
    """`settings` has `Scaling.settings` for each step from `first_step` to the run's last.

    Momentum spreads a gradient's effect over the later steps, with their rates, and the run's end cuts it short.
    """
    rates, momenta, kept, nesterov, decays, penalties = settings.unbind(2)
    steps = torch.arange(first_step, first_step + len(rates))[:, None]
    is_adam = torch.tensor([group.rule == "adam" for group in groups])
    corrected = torch.where(is_adam, rates / (1 - momenta**steps), rates)
    # With Nesterov's momentum, a step takes some of its own gradient directly, and so much less of the buffer.
    of_buffer = corrected * torch.where(nesterov > 0, momenta, 1)
    carried = momenta / (1 - rates * decays).maximum(momenta).clamp(min=1e-9)  # What is yet to come hasn't decayed.
    for index in reversed(range(len(rates) - 1)):
        of_buffer[index] += carried[index + 1] * of_buffer[index + 1]
    return StepFactors(kept * (of_buffer + nesterov * corrected), rates * decays, penalties)
