"""All that cm6 knows of the files of its earlier releases. They take today's form as they are read."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from packaging.version import Version

RETIRED_SETTINGS = ("run.former_values",)

# Faults of the step up to cm6 0.2, by the name that a run's `inexact` gives them.
_CORRECTIONS = {
    "weights": "Losses.weights now count over the whole step, and not within each row",
    "filler rows": "empty and withheld places no longer hold a row that could act on the others",
    "unused parameters": "a parameter that a step doesn't use no longer moves by decay or momentum",
}


def _is_before(version: str, release: str) -> bool:
    return Version(version) < Version(release)


def upgraded_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """None stands for what wasn't recorded. Up to cm6 0.2, no buffer could change."""
    step, lanes = stored["step"], stored["identity"]["train"]["lanes"]
    proof = stored.get("proof") or {  # cm6 0.1 had none, so the run's begins here.
        "content": {"after_step": step, "hashes": ("",) * lanes},
        "losses": {"after_step": step, "hashes": ("",)},
        "not_measured": ("arithmetic", "content") if step else (),
    }
    unrecorded = {
        "begun_by": stored["environment"]["cm6"],
        "traits": {"weighted": None, "rows_interact": None},
        "buffers": None,
        "schedulers": {},
    }
    return unrecorded | stored | {"proof": {key: value for key, value in proof.items() if key != "first_steps"}}


def results_tell_of_proof(checkpoint: dict[str, Any]) -> bool:
    return not _is_before(checkpoint["environment"]["cm6"], "0.2")


def had_other_kernels(checkpoint: dict[str, Any]) -> bool:
    """Under cm6 0.1, Inductor chose a GPU's kernels by timing and cuBLAS had another workspace."""
    environment = checkpoint["environment"]
    return environment["device"].startswith("cuda") and _is_before(environment["cm6"], "0.2")


def comparable_means(means: Iterable[float]) -> list[float]:
    """By step. Up to cm6 0.2, a step in which no row had a loss has 0 in place of NaN."""
    return [0.0 if math.isnan(mean) else mean for mean in means]


def corrected_since(version: str, weights: bool, filler_rows: Callable[[], bool], unused_parameters: bool) -> list[str]:
    """The faults of that version which a run meets, given what it has. The second takes time to find out."""
    if not _is_before(version, "0.3"):
        return []
    return [name for name, met in zip(_CORRECTIONS, (weights, filler_rows(), unused_parameters), strict=True) if met]


def corrections_text(names: Sequence[str]) -> str:
    listed = "; ".join(f"{name}: {_CORRECTIONS[name]}" for name in names)
    return f"it began under a cm6 whose step has since been corrected ({listed})"


def why_inexact(inexact: Sequence[str]) -> str:
    """A clause, for a run's `inexact`."""
    corrected, changed = ([name for name in inexact if (name in _CORRECTIONS) == wanted] for wanted in (True, False))
    clauses = [corrections_text(corrected)] if corrected else []
    return ", and ".join(clauses + ([f"it had more than one {' and '.join(changed)}"] if changed else []))
