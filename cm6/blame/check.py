"""Tests what blame lists. The run is trained again without each list, and without as many other samples: placebos."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from cm6.branch.placebo import drift_reach, fed_states, placebos_for
from cm6.data.curriculum import Curriculum
from cm6.data.plan import Plan
from cm6.errors import UserError
from cm6.types import Array, Report

SIGNS = {"helpful": 1, "harmful": -1}  # of a list's forecasts
LEAST_SHARE = 0.2  # of its forecast, that a list's real change must reach

_LIST_SHARE = 0.01  # of the states
_CONFIDENCE = 0.975

# From some states and the numbers of some targets, how much each of those changes without the states.
RealChanges = Callable[[Array, Sequence[int]], Array]


def ends(values: Array, count: int) -> dict[str, Array]:
    """The indexes of the largest values above 0, and of the smallest below, the most extreme first."""
    orders = {name: (-sign * values).argsort(kind="stable")[:count] for name, sign in SIGNS.items()}
    return {name: order[SIGNS[name] * values[order] > 0] for name, order in orders.items()}


def is_confirmed(forecast: float, real: float, placebos: Sequence[float]) -> bool:
    """Has the real change the forecast's sign and some of its size, and would one more placebo fall short of it?"""
    if not (forecast and np.isfinite([real, *placebos]).all()):
        return False
    beyond = math.copysign(1, forecast) * (real - fmean(placebos))
    return bool(real / forecast >= LEAST_SHARE and beyond > drift_reach(placebos, _CONFIDENCE))


@dataclass(frozen=True)
class Check:
    curriculum: Curriculum
    plan: Plan  # that ends with the last step that was trained
    from_step: int
    placebos: int
    top: int | None

    @property
    def _withholding(self) -> Curriculum:
        return replace(self.curriculum, withheld_from=self.plan.cursor(self.from_step - 1))

    def fed_states(self) -> Array:
        return fed_states(self._withholding, self.plan)

    def list_size(self) -> int:
        """0 if there are too few states for a check. Half of them at least are left for the placebos."""
        if (fed := len(self.fed_states())) < 2 + self.placebos:
            return 0
        return min(math.ceil(fed * _LIST_SHARE) if self.top is None else self.top, fed // 4)

    def require_states(self) -> None:
        if not self.list_size():
            raise UserError(
                f"The steps from {self.from_step:,} on train on too few samples for two lists and {self.placebos:,} "
                f"placebos, which take {2 + self.placebos:,}. Give --check 0 for an answer that isn't checked."
            )

    def report(self, forecasts: Array, real_changes: RealChanges, each: bool = False) -> Report:
        """`forecasts` are by target and state. The targets' mean is checked, and with `each` so is every one."""
        size, every = self.list_size(), range(len(forecasts))
        lists = [ids for ids in ends(forecasts.mean(0), size).values() if len(ids)] or [self.fed_states()[:size]]
        sets = placebos_for(self._withholding, self.plan, lists, self.placebos)
        drift = np.array([real_changes(ids, every) for ids in sets]).T
        foreseen = np.array([forecasts[:, ids].sum(1) for ids in sets]).T

        def tested(targets: Sequence[int]) -> Report:
            values, placebos, found = forecasts[targets].mean(0), drift[targets].mean(0).tolist(), {}
            for name, ids in ends(values, size).items():
                forecast = float(values[ids].sum())
                real = float(real_changes(np.sort(ids), targets).mean()) if len(ids) else 0.0
                passed = is_confirmed(forecast, real, placebos)
                found[name] = {"states": ids.tolist(), "forecast": forecast, "real": _finite(real), "passed": passed}
            return found | {
                "passed": any(one["passed"] for one in found.values()),
                "real": list(map(_finite, placebos)),
            }

        report = tested(every) | {"sets": [ids.tolist() for ids in sets], "forecast": foreseen.mean(0).tolist()}
        pairs = list(zip(foreseen, np.nan_to_num(drift, posinf=0, neginf=0), strict=True))
        report["lds"] = fmean(rank_correlation(*pair) for pair in pairs)
        report["slope"] = median(_fit(*pair)[1] for pair in pairs)
        if each:
            report["rows"] = [tested([target]) for target in every]
            report["passed"] = fmean(row["passed"] for row in report["rows"]) > 0.5
        return report


def _finite(value: float) -> float | None:
    """A rerun may diverge."""
    return value if math.isfinite(value) else None


def rank_correlation(x: Array, y: Array) -> float:
    """Spearman's.

    >>> round(rank_correlation(np.array([5, 1, 5, 9]), np.array([2, 1, 3, 4])), 3)
    0.949
    """
    return _fit(_ranks(x), _ranks(y))[0]


def _ranks(values: Array) -> Array:
    """Equals share one."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - 1) / 2


def _fit(x: Array, y: Array) -> tuple[float, float]:
    """The correlation, and the slope of y against x. Both are 0 if either is constant."""
    (of_x, both), (_, of_y) = np.cov(x, y)
    return (float(both / np.sqrt(of_x * of_y)), float(both / of_x)) if of_x * of_y > 0 else (0, 0)
