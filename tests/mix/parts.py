"""Small parts and recipes for the tests of mixes and branches."""

import numpy as np
import yaml

import cm6
from cm6.cli import main
from cm6.data.manifest import ENTRY
from tests.api.tasks import some_arrays


def part(folder, rows, seed=0, held_out=0, **options):
    validation = some_arrays(held_out, 1000 + seed) if held_out else None
    cm6.prepare_arrays(some_arrays(rows, seed), folder, validation=validation, seed=seed, **options)
    return folder


def by_passes(passes):
    return {"parts": {str(folder): {"passes": amount} for folder, amount in passes.items()}}


def by_shares(entries, shares):
    return {"entries": entries, "parts": {str(folder): {"share": share} for folder, share in shares.items()}}


def recipe(path, *stages, seed=7):
    path.write_text(yaml.safe_dump({"seed": seed, "stages": list(stages)}, sort_keys=False))
    return path


def mixed(out, *stages, seed=7):
    assert main(["mix", str(recipe(out.with_suffix(".yaml"), *stages, seed=seed)), "--out", str(out)]) == 0
    return out


def schedule(folder):
    return np.fromfile(folder / "schedule.bin", ENTRY)
