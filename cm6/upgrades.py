"""All that cm6 knows of the files of its earlier releases. They take today's form as they are read."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from packaging.version import Version

RETIRED_SETTINGS = ("run.former_values",)
FIRST_CURRICULA = "cm6-curriculum-v1"

# Faults of the step, by the name that a run's `inexact` gives them.
_CORRECTED_IN_0_3 = {
    "weights": "Losses.weights now count over the whole step, and not within each sample",
    "filler rows": "the empty and excluded places of a batch no longer hold a sample that could affect the others",
    "unused parameters": "a parameter that a step doesn't use no longer moves by decay or momentum",
    "experts": "an hf model's experts now run in bf16 with the rest, and its routers' loss counts if it is on",
    "architecture": "an hf model is now of the class that AutoConfig chooses",
}
_CORRECTIONS = _CORRECTED_IN_0_3 | {
    "sliding window": "an hf model now attends window by window, with no mask over a lane, and rounds differently",
    "reordered samples": "if a collate function reorders its samples, none is given another's loss or weight",
}
HIDDEN_STATE = "hidden state"  # in a run's `inexact`


def _is_before(version: str, release: str) -> bool:
    return Version(version) < Version(release)


def upgraded_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Only arrays had passes of their own, and token windows had the totals of chess."""
    if stored.get("format") != FIRST_CURRICULA:
        return stored
    if isinstance(passes := stored.get("passes"), int | float):
        return {"pass_entries": stored.get("unique_states"), "most_showings": math.ceil(passes)} | stored
    made_up = "theory_layout", "theory_states", "ordinary_positions_per_source"
    return {name: value for name, value in stored.items() if name not in made_up or stored.get(made_up[0]) != "none"}


def order_salt(curriculum_format: str, content: str) -> str:
    """What the order of later passes depends on, beside the length and the seed."""
    return content if curriculum_format == FIRST_CURRICULA else ""


def upgraded_model(stored: dict[str, Any]) -> dict[str, Any]:
    """An identity's `model`. Up to cm6 0.2, that of `causal` had a setting of `board`."""
    return {name: value for name, value in stored.items() if (stored["kind"], name) != ("causal", "geometry_bias")}


def comparable_results(stored: dict[str, Any]) -> dict[str, Any]:
    """Without what depends on the cm6 that began a run. One of cm6 0.1 gains a note when it is resumed."""
    identity = stored["identity"] | {"model": upgraded_model(stored["identity"]["model"])}
    metrics = without_measures(stored["metrics"], _recounted(identity, "0.3"))
    breakdown = stored["breakdown"]
    if [name for name, cell in breakdown.items() if cell["decision_exposures"]] == ["0/0/0"]:
        breakdown = {"all": breakdown["0/0/0"]}  # cm6 0.1 counted text in the first cell of chess.
    return stored | {"identity": identity, "not_measured": (), "metrics": metrics, "breakdown": breakdown}


def _recounted(identity: dict[str, Any], version: str) -> set[str]:
    """Up to cm6 0.3, `value_loss` counted a row with no target as 0. No weight depended on that."""
    return {"value_loss"} if identity["model"].get("value_weight") and _is_before(version, "0.4") else set()


def recounted_measures(*checkpoints: Mapping[str, Any]) -> set[str]:
    """Those that these checkpoints may have recorded otherwise than this cm6 would."""
    return {name for one in checkpoints for name in _recounted(one["identity"], one["begun_by"])}


def without_measures(scores: Any, names: set[str]) -> Any:
    if not isinstance(scores, dict):
        return scores
    return {key: without_measures(value, names) for key, value in scores.items() if key not in names}


def comparable_note(note: dict[str, str] | None, checkpoint: Mapping[str, Any]) -> dict[str, str] | None:
    """Its hash of the losses covers the metrics too."""
    if note and _recounted(checkpoint["identity"], checkpoint["environment"]["cm6"]):
        return {part: digest for part, digest in note.items() if part != "losses"}
    return note


def upgraded_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """None stands for what wasn't recorded. Up to cm6 0.2, no buffer could change."""
    step, lanes = stored["step"], stored["identity"]["train"]["lanes"]
    proof = stored.get("proof") or {  # cm6 0.1 had none, so the run's begins here.
        "content": {"after_step": step, "hashes": ("",) * lanes},
        "losses": {"after_step": step, "hashes": ("",)},
        "not_measured": ("arithmetic", "content") if step else (),
    }
    unrecorded: dict[str, Any] = {
        "begun_by": stored["environment"]["cm6"],
        "buffers": None,
        "schedulers": {},
    }
    traits, retired = stored.get("traits", {"weighted": None, "rows_interact": None}), {"first_steps"}
    if _is_before(stored["environment"]["cm6"], "0.4"):
        retired.add("gained")  # It took its fingerprints in another way.
        traits = {"coasts": bool(stored["identity"]["train"].get("without"))} | traits  # A branch's copy has its own.
    proof = {key: value for key, value in proof.items() if key not in retired}
    return unrecorded | stored | {"traits": traits, "proof": proof}


def results_tell_of_proof(checkpoint: Mapping[str, Any]) -> bool:
    return not _is_before(checkpoint["environment"]["cm6"], "0.2")


def had_other_kernels(checkpoint: Mapping[str, Any]) -> bool:
    """Under cm6 0.1, Inductor chose a GPU's kernels by timing and cuBLAS had another workspace."""
    environment = checkpoint["environment"]
    return environment["device"].startswith("cuda") and _is_before(environment["cm6"], "0.2")


def comparable_means(means: Iterable[float]) -> list[float]:
    """By step. Up to cm6 0.2, a step in which no row had a loss has 0 in place of NaN."""
    return [0.0 if math.isnan(mean) else mean for mean in means]


def corrected_since(version: str, weights: bool, filler_rows: Callable[[], bool], *others: bool) -> list[str]:
    """The faults of that version which a run meets, given for each whether it does. One takes time to find out."""
    if not _is_before(version, "0.3"):
        return []
    return [name for name, met in zip(_CORRECTED_IN_0_3, (weights, filler_rows(), *others), strict=True) if met]


def hf_faults(identity: dict[str, Any], task: Any, bf16: bool) -> tuple[bool, bool]:
    if identity["model"]["kind"] != "hf":
        return False, False
    config, published = task.inner.config, json.loads(task.looked_up.get("published", "{}"))
    named = (published | identity["model"]["options"].get("config", {}))["model_type"]
    grouped = bf16 and any(".experts." in name and weight.ndim == 3 for name, weight in task.named_parameters())
    return grouped or getattr(config, "output_router_logits", False), (named, config.model_type) == (
        "mistral",
        "ministral",
    )


def window_corrections(version: str, identity: dict[str, Any], micro_batch: int, task: Any) -> list[str]:
    """Up to cm6 0.3, a lane of sequences had one mask if it was as long as the model's window."""
    packing = getattr(task, "_packing", None)
    if not (_is_before(version, "0.4") and getattr(packing, "end_to_end", False)):
        return []
    config = task.inner.config.get_text_config()
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    is_unused = set(getattr(config, "layer_types", None) or ()) == {"full_attention"}
    block = identity["curriculum"].get("block_size") or math.inf  # A Dataset's sequences may have any length.
    return ["sliding window"] if window and not is_unused and micro_batch * block >= window else []


def order_corrections(version: str, reorders: bool) -> list[str]:
    return ["reordered samples"] if reorders and _is_before(version, "0.4") else []


def corrections_text(names: Sequence[str]) -> str:
    listed = "; ".join(f"{name}: {_CORRECTIONS[name]}" for name in names)
    return f"it began under a cm6 whose step has since been corrected ({listed})"


def why_inexact(inexact: Sequence[str]) -> str:
    """A clause, for a run's `inexact`."""
    corrected, changed = ([name for name in inexact if (name in _CORRECTIONS) == wanted] for wanted in (True, False))
    clauses = [corrections_text(corrected)] if corrected else []
    if HIDDEN_STATE in changed:
        changed.remove(HIDDEN_STATE)
        clauses.append("its task changed state that no checkpoint holds")
    return ", and ".join(clauses + ([f"it had more than one {' and '.join(changed)}"] if changed else []))


def is_earlier_event_file(start: bytes) -> bool:
    """Up to 0.3, cm6's files in a TensorBoard folder had no suffix. Each opened with the config and the charts."""
    return b"config/text_summary" in start and b"custom_scalars__config__" in start
