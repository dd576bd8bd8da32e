"""`cm6 export` in cm6's own format, and how any export is compared with the trained model before it counts as done."""

import gc
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cm6 import builtin
from cm6.data.gather import first_fed, gather
from cm6.data.opening import sound_tokenizer
from cm6.errors import UserError, explain, is_out_of_memory
from cm6.feed.loader import Loader
from cm6.hardware.device import capacity
from cm6.hardware.randomness import CPU, Purpose, drawing_from, kept_randomness, seeded_state
from cm6.model.trained import Trained
from cm6.store.export import Comparison, beside, tokenizer_home, write_export
from cm6.store.weights import EXPORT_OBJECTS, Weights, load_weights
from cm6.task import Losses, Task
from cm6.types import Report, Rows

_ROWS, _TOKENS = 4, 16  # of what both models are asked
_ROUNDING = 1e-3  # as a share of the largest value. It leaves room for a merge in fp32 in a deep model.
_HEADROOM = 1.25  # Loading and running a model take some memory beside its weights.
_NO_SAMPLES = "A run doesn't store its Dataset, so there are no samples to give the model."


def export(trained: Trained, out: Path | None = None) -> Report:
    weights = trained.weights
    form = weights.rows.tokenizer
    paths = sound_tokenizer(tokenizer_home(weights, trained.data), form) if form else []
    files = {path.name: path.read_bytes() for path in paths}
    if not weights.config.model.built_in and weights.objects:
        torch.save(weights.objects, objects := io.BytesIO())
        files[EXPORT_OBJECTS] = objects.getvalue()
    return write_export(weights, out or beside(trained.model, "export"), files, compare=partial(_compare_own, trained))


def _compare_own(trained: Trained, folder: Path) -> Comparison:
    """The weights are always read back, which maps them and needs none of the task's code."""
    weights, stored = trained.weights, load_weights(folder)
    if stored.sha256 != weights.sha256:
        raise UserError(
            "The export was read back, and its weights differ from the trained model's, so nothing was written."
        )
    try:
        if weights.rows.length and not (trained.task or trained.trust_code):  # Trusting the code would seldom help.
            raise _Obstacle(_NO_SAMPLES)
        with _as_an_obstacle():
            size = _size(weights)
        return compare_if_it_fits(size, partial(_compare_models, trained, stored))
    except _Obstacle as obstacle:
        return Comparison("outputs", not_made_because=f"Its weights were read back, and are the run's. {obstacle}")


class _Obstacle(Exception):
    """The run's own model can't be run here, which says nothing against the export."""


@contextmanager
def _as_an_obstacle() -> Iterator[None]:
    """Such as code that isn't trusted, frozen weights that have gone, or a task that needs a GPU."""
    try:
        yield
    except Exception as error:
        raise _Obstacle(explain(error)) from error


def _size(weights: Weights) -> int:
    """In bytes and in fp32, with the frozen weights that LoRA would load."""
    loaded = weights.identity.get("loaded", {})
    base = loaded.get("options", {}).get("published") if "reloaded_sha256" in loaded else None
    frozen = 4 * builtin.load(builtin.HF_PARAMETER_COUNT)(base) if base else 0
    return frozen + sum(tensor.nbytes for tensor in weights.tensors.values())


def _compare_models(trained: Trained, stored: Weights) -> Comparison:
    with _as_an_obstacle():
        task = trained.built()
        of, ask = _question(trained, task)
        expected = ask(task)
    again = replace(trained, model=stored.path, given=stored, task=type(task))
    del task
    gc.collect()
    return require_alike(of, expected, ask(again.built()))


def _question(trained: Trained, task: Any) -> tuple[str, Callable[[Task], Tensor]]:
    """What a model of this kind can be asked, by name: a language model for logits, and any other for losses."""
    rows = trained.weights.rows
    if hasattr(task, "reader") and (rows.block_size or hasattr(task, "token_losses")):
        vocabulary = task.inner.config.get_text_config().vocab_size if hasattr(task, "inner") else rows.classes
        return "logits", partial(_logits, probing_tokens(vocabulary, rows.block_size))
    if rows.length:
        raise UserError(_NO_SAMPLES)
    curriculum = trained.curriculum
    return "losses", partial(_losses, Loader(rows, CPU), gather(curriculum, first_fed(curriculum, _ROWS)).rows)


@torch.no_grad()
def _logits(x_BT: Tensor, task: Any) -> Tensor:
    return torch.stack([task.reader()(x_T[None]) for x_T in x_BT])


@torch.no_grad()
def _losses(loader: Loader, rows: Rows, task: Task) -> Tensor:
    """Both models draw the same random numbers, if they draw any."""
    with kept_randomness(), drawing_from(seeded_state(0, (Purpose.VALIDATION, 0), CPU), CPU):
        answer = task(loader.batch(rows))
    return torch.atleast_1d(answer.loss if isinstance(answer, Losses) else answer)


def probing_tokens(vocabulary: int, longest: int | None) -> Tensor:
    """Each row begins with the last token, which is the one most likely to have been added."""
    shape = _ROWS, min(longest or _TOKENS, _TOKENS)
    x_BT = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    x_BT[:, 0] = vocabulary - 1
    return x_BT


def compare_if_it_fits(size: int, compare: Callable[[], Comparison]) -> Comparison:
    """`compare` loads a model of `size` bytes. Past a job's limit, the process would be killed and not told."""
    gc.collect()
    needed, free = _HEADROOM * size, max(0, capacity("cpu") - _memory_held())
    if needed > free:
        lack = f"Loading it needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} are free."
        return Comparison(not_made_because=lack)
    try:
        return compare()
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        return Comparison(not_made_because="Memory ran out while it was loaded.")


def _memory_held() -> int:
    """By this process, without the files that it has mapped. Only Linux tells."""
    with suppress(OSError):
        _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
    return 0


def require_alike(of: str, expected: Tensor, found: Tensor, spared_rows: int = 0) -> Comparison:
    """Up to rounding, in all rows but `spared_rows`. Both tensors have their rows first."""
    refusal = "The export was loaded again, and it differs from the trained model, so nothing was written"
    if expected.shape != found.shape:
        raise UserError(f"{refusal}: its {of} have the shape {tuple(found.shape)}, and not {tuple(expected.shape)}.")
    same = (expected == found) | (expected.isnan() & found.isnan())
    errors = (expected - found).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    errors_B = errors.reshape(len(errors), -1).amax(1)
    tolerance = _ROUNDING * expected.nan_to_num(0, 0, 0).abs().max()
    if (errors_B > tolerance).sum() > spared_rows:
        raise UserError(f"{refusal}: its {of} are off by up to {errors_B.max():.2g}. The run itself is unharmed.")
    return Comparison(of, errors_B.max().item())
