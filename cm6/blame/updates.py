"""The optimizers and the clipping, walked backward.

An adjoint is the derivative of the targets by some tensor. It has that tensor's shape behind a first axis for the
targets. Each rule turns the adjoints of what an update wrote into those of what it read, and returns the gradient's.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cm6.config.settings import UpdateSettings
from cm6.errors import UserError
from cm6.step import muon
from cm6.step.clipping import clip_factor
from cm6.step.optimizers import OptimizerSet

Adjoints = dict[str, Tensor]  # of one parameter: its own under "weight", and those of its optimizer's state
Rule = Callable[..., Tensor]


def _slot(adjoints: Adjoints, name: str) -> Tensor:
    if name not in adjoints:
        adjoints[name] = torch.zeros_like(adjoints["weight"])
    return adjoints[name]


def _adam(adjoints: Adjoints, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    (beta1, beta2), lr, step = map(float, group["betas"]), float(group["lr"]), float(state.get("step", 0)) + 1
    decay, coupled = (group["weight_decay"], 0) if group["decoupled_weight_decay"] else (0, group["weight_decay"])
    gradient = gradient + coupled * weight if coupled else gradient
    first, second = (state.get(name, gradient.new_zeros(())).to(gradient) for name in ("exp_avg", "exp_avg_sq"))
    root = torch.addcmul(second * beta2, gradient, gradient, value=1 - beta2).div_(1 - beta2**step).sqrt_()
    divisor = root + group["eps"]
    by_first = divisor.reciprocal().mul_(-lr / (1 - beta1**step))
    # Where the root is 0, so is the first moment, and the root's infinite slope moves nothing.
    by_second = first.lerp(gradient, 1 - beta1).div_(root).nan_to_num_(0, 0, 0).mul_(by_first).div_(divisor)
    of_weight = adjoints["weight"]
    of_first = _slot(adjoints, "first").addcmul_(of_weight, by_first)
    of_second = _slot(adjoints, "second").addcmul_(of_weight, by_second, value=-0.5 / (1 - beta2**step))
    of_gradient = (of_first * (1 - beta1)).addcmul_(of_second, gradient, value=2 * (1 - beta2))
    of_first.mul_(beta1)
    of_second.mul_(beta2)
    if decay or coupled:
        of_weight.mul_(1 - lr * decay).add_(of_gradient, alpha=coupled)
    return of_gradient


def _sgd(adjoints: Adjoints, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    of_gradient = of_change = adjoints["weight"] * -float(group["lr"])
    if momentum := group["momentum"]:
        of_momentum = _slot(adjoints, "momentum").add_(of_change, alpha=momentum if group["nesterov"] else 1)
        kept = 1 if state.get("momentum_buffer") is None else 1 - group["dampening"]
        of_gradient = of_momentum * kept + of_change * group["nesterov"]
        of_momentum.mul_(momentum)
    adjoints["weight"].add_(of_gradient, alpha=group["weight_decay"])
    return of_gradient


def _muon(adjoints: Adjoints, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    lr, momentum, (rows, columns) = float(group["lr"]), group["momentum"], weight.shape
    scales = {None: max(1, rows / columns), "match_rms_adamw": 0.04 * max(rows, columns)}
    scale = -lr * math.sqrt(scales.get(group.get("adjust_lr_fn"), scales[None]))
    share = momentum if group["nesterov"] else 1  # of the new momentum in the lead
    before = state["momentum_buffer"].to(gradient) if state else torch.zeros_like(gradient)
    lead = gradient.lerp(before.lerp(gradient, 1 - momentum), share).requires_grad_()
    with torch.enable_grad():
        x, (a, b, c) = lead.mT if rows > columns else lead, group["ns_coefficients"]
        x = x / x.norm().clamp(min=group["eps"])
        for _ in range(group["ns_steps"]):
            gram = x @ x.mT
            x = a * x + (b * gram + c * gram @ gram) @ x
        direction = x.mT if rows > columns else x
    (of_lead,) = torch.autograd.grad(direction, lead, adjoints["weight"] * scale, is_grads_batched=True)
    of_momentum = _slot(adjoints, "momentum").add_(of_lead, alpha=share)
    of_gradient = of_lead * (1 - share) + of_momentum * (1 - momentum)
    of_momentum.mul_(momentum)
    adjoints["weight"].mul_(1 - lr * group["weight_decay"])
    return of_gradient


_RULES: dict[type, Rule] = {torch.optim.Adam: _adam, torch.optim.AdamW: _adam, torch.optim.SGD: _sgd}
_RULES |= {torch.optim.Muon: _muon, muon.BatchedMuon: _muon}


class Updates:
    def __init__(self, optimizers: OptimizerSet, settings: UpdateSettings) -> None:
        self._optimizers, self._settings = optimizers, settings
        self._numbers: dict[Tensor, int] = {weight: number for number, weight in enumerate(optimizers.parameters)}
        held = [one for each in optimizers.by_name.values() for group in each.param_groups for one in group["params"]]
        if len(set(held)) < len(held) or any(weight.is_complex() for weight in held):
            raise UserError("blame can't differentiate a weight that is complex, or that two optimizers hold.")
        for optimizer in optimizers.by_name.values():
            options = [name for name in ("amsgrad", "maximize") if any(one.get(name) for one in optimizer.param_groups)]
            if type(optimizer) not in _RULES or options:
                name = " with ".join([type(optimizer).__name__, *options])
                raise UserError(f"blame can't differentiate {name}. It knows torch's AdamW, Adam, SGD and Muon.")

    def _parts(self, saved: dict[str, Any]) -> Iterator[tuple[Rule, Tensor, dict[str, Any], dict[str, Any]]]:
        """Each weight with its rule, and with its state and group as they were saved."""
        for name, optimizer in self._optimizers.by_name.items():
            for live, group in zip(optimizer.param_groups, saved[name]["param_groups"], strict=True):
                states = [saved[name]["state"].get(number, {}) for number in group["params"]]
                if isinstance(optimizer, muon.BatchedMuon):
                    states = [{"momentum_buffer": one} for one in states[0]["momentum"]]
                    group = group | {
                        "momentum": self._settings.muon_momentum,
                        "weight_decay": self._settings.weight_decay,
                    }
                    group |= {
                        "nesterov": True,
                        "ns_coefficients": muon.COEFFICIENTS,
                        "ns_steps": muon.ROUNDS,
                        "eps": 1e-7,
                    }
                for weight, state in zip(live["params"], states, strict=True):
                    yield _RULES[type(optimizer)], weight, state, group

    @torch.no_grad()
    def undo(self, saved: dict[str, Any], gradients: dict[int, Tensor], adjoints: list[Adjoints]) -> dict[int, Tensor]:
        """From the optimizers' state before a step and its gradients, by parameter, to those gradients' adjoints."""
        norm = float(torch.nn.utils.get_total_norm(gradients.values()))
        clip, found = float(clip_factor(torch.tensor(norm, dtype=torch.float64), self._settings.clip_norm)), {}
        for rule, weight, state, group in self._parts(saved):
            if (number := self._numbers.get(weight)) in gradients:
                clipped = gradients[number] * clip if clip < 1 else gradients[number]
                found[number] = rule(adjoints[number], weight.detach(), clipped, state, group)
        if clip < 1:
            along = inner(found, gradients) / (norm * (norm + 1e-6))
            found |= {number: torch.zeros_like(adjoints[number]["weight"]) for number in set(gradients) - set(found)}
            for number, own in found.items():
                gradient = gradients[number]
                own.addcmul_(along.to(own).view(-1, *[1] * gradient.ndim), gradient, value=-1).mul_(clip)
        return found


def inner(adjoints: dict[int, Tensor], gradients: dict[int, Tensor]) -> Any:
    """Their inner product, for each target."""
    return sum((one.reshape(len(one), -1) @ gradients[number].flatten()).double() for number, one in adjoints.items())
