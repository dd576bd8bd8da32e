"""Turns `cm6 branch --at STEP --set ...` into the setting `train.changes`."""

import json
from collections.abc import Sequence

from cm6.config.loading import load_config
from cm6.config.settings import CHANGEABLE
from cm6.errors import UserError, whole
from cm6.store.folder import RunFolder


def as_changes(parent: RunFolder, overrides: Sequence[str], at: int) -> list[str]:
    """The overrides, with one for `train.changes` in place of those of training. It overrides later changes too."""
    at, keys = whole("--at", at, least=1), [override.partition("=")[0].strip() for override in overrides]
    names = [key.removeprefix("train.") for key in keys if not key.startswith("run.")]
    before, asked = load_config(parent.config).train, load_config(parent.config, overrides).train
    if (others := [key for key in keys if key.removeprefix("train.") in set(names) - set(CHANGEABLE)]) or not names:
        allowed = ", ".join(f"train.{name}" for name in CHANGEABLE)
        fault = f"{others[0]} can't change in mid-run" if others else "--at has nothing to change"
        raise UserError(f"{fault}. With --at, --set takes only these: {allowed}.")
    if "muon_lr" in names and before.optimizer == "adamw":
        raise UserError("The run's train.optimizer is adamw, so train.muon_lr would change nothing. Set train.lr.")
    by_step = {change["step"]: dict(change) for change in before.changes}
    for later in (change for step, change in by_step.items() if step > at):
        for name in names:
            later.pop(name, None)
    by_step.setdefault(at, {"step": at}).update(asked.model_dump(include=set(names)))
    changes = [change for _, change in sorted(by_step.items()) if len(change) > 1]
    of_the_launch = [override for override, key in zip(overrides, keys, strict=True) if key.startswith("run.")]
    return [*of_the_launch, f"train.changes={json.dumps(changes)}"]
