"""`run.keep_best`: which checkpoint has the lowest validation loss, and the link that names it."""

from collections.abc import Container, Mapping

from cm6.store.folder import RunFolder

Validations = Mapping[int, Mapping[str, Mapping[str, float]]]  # by step and part


def best_step(validations: Validations, among: Container[int] | None = None) -> int | None:
    """The earliest of equals."""
    steps = [step for step in sorted(validations) if validations[step] and (among is None or step in among)]
    return min(steps, key=lambda step: validations[step]["all"]["loss"], default=None)


def link_best(folder: RunFolder, step: int) -> None:
    partial = folder.best.with_name(f".{folder.best.name}.partial")
    folder.guard()
    partial.unlink(missing_ok=True)
    partial.symlink_to(folder.checkpoint(step).relative_to(folder.path))
    partial.replace(folder.best)
