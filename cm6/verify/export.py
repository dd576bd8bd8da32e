"""The last link: an export against the run's weights of its step."""

import safetensors.torch

from cm6 import builtin
from cm6.files import sha256_file
from cm6.store.folder import CONVERTED_RECORD, EXPORT_CONFIG, EXPORT_WEIGHTS, export_record
from cm6.store.lineage import lineage
from cm6.store.results import final_state_sha256
from cm6.store.weights import CONVERTED_FORMAT, Weights, load_weights
from cm6.verify.evidence import Broken, Evidence, Finding
from cm6.verify.recomputing import Recomputation


def check_export(evidence: Evidence, again: Recomputation) -> Finding:
    """One for transformers is compared with the run's weights once those are converted again."""
    if (path := evidence.export) is None:
        return "not checked", "name one with --export"
    record = export_record(path)
    converted = record.get("format") == CONVERTED_FORMAT
    if not converted and load_weights(path).sha256 != record["final_state_sha256"]:
        raise Broken(f"its weights don't have the hash in its {EXPORT_CONFIG}")
    evidence.require_identity(record["identity"], "the export")
    lineage(path, record["identity"])
    files, step = record.get("files_sha256", {}) | {EXPORT_WEIGHTS: record["safetensors_sha256"]}, record["step"]
    for name, sha256 in files.items():
        if sha256_file(path / name) != sha256:
            raise Broken(f"{name} has changed since it was exported")
    level, tensors = again.weights_at(step)
    if isinstance(tensors, str):
        return level, tensors
    same = final_state_sha256(tensors) == record["final_state_sha256"]
    if same and converted:
        expected, _ = builtin.load(builtin.HF_CONVERSION)(Weights(tensors, evidence.identity, step))
        same = final_state_sha256(expected) == final_state_sha256(safetensors.torch.load_file(path / EXPORT_WEIGHTS))
    if not same:
        raise Broken(f"it doesn't hold the run's weights of step {step:,}")
    unlisted = sorted({file.name for file in path.glob("[!.]*")} - {*files, EXPORT_CONFIG, CONVERTED_RECORD})
    return level, f"the weights of step {step:,}" + "".join(f"; not {name}" for name in unlisted)
