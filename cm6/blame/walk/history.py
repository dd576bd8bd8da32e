"""What the walk needs of a run: each step's rates, and the weights and gains of some steps. One replay makes it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.blame.walk.averages import Averages
from cm6.blame.walk.scaling import Scaling, StepFactors, step_factors
from cm6.checks.circumstances import OF_A_FILE, known_differences
from cm6.errors import UserError
from cm6.hardware.randomness import generator_of
from cm6.reruns.progress import Progress
from cm6.reruns.rerun import Rerun, Reruns, size_of
from cm6.run.trainer import Trainer
from cm6.step.optim.clipping import clip_factor
from cm6.step.optim.lr_schedule import Phases
from cm6.store.checkpoint import Checkpoint
from cm6.store.identity import differences
from cm6.store.proof import Proof
from cm6.store.work_file import read_work

STATES = 20  # that are enough for any run
MOST_STATES, CHEAP_BYTES = 100, 5e8  # A small model's cost so little that it gets more.

_GRAM_EVERY, _GRAM_DECAY = 5, 0.98  # in steps, and for each step. Muon's momentum changes slowly.
# What may differ from the run without explaining another gradient. torchrun and scikit-learn set these variables.
_NOT_OF_ROUNDING = "cm6", OF_A_FILE, "OMP_NUM_THREADS", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"


@dataclass(frozen=True)
class History:
    folder: Path
    intervals: list[range]  # of steps, each with the weights from its start and the gains from its end
    factors: StepFactors  # from the first of those steps on, as are the next three
    clips: list[float]  # what clipping multiplied the gradient by
    moves: Tensor  # `Averages.after_step`
    generators: Tensor  # the state of each lane's, from which its dropout was drawn. Empty if they are too many
    is_exact: bool  # Did the replay give the run's own gradients?

    def weights(self, steps: range) -> dict[str, Any]:
        """The `trained` ones, the `followers` and the `buffers`, whole and on the host."""
        return read_work(_file(self.folder, "weights", steps.start))

    def gains(self, steps: range) -> dict[int, Tensor]:
        return read_work(_file(self.folder, "gains", steps.start))


def _file(folder: Path, kind: str, first_step: int) -> Path:
    return folder / f"{kind}-{first_step}.safetensors"


def _gram_share(last_mixed: int, step: int, start: int) -> float:
    """Of the present Gram matrix in their moving average, which began after the step `start`."""
    return (1 - _GRAM_DECAY ** (step - last_mixed)) / (1 - _GRAM_DECAY ** (step - start))


def intervals_of(steps: range, state_bytes: int, room: float) -> list[range]:
    """Of about one length, and no more than there is room for."""
    wanted = max(STATES, min(MOST_STATES, CHEAP_BYTES // state_bytes))
    count = int(min(len(steps), wanted, room // state_bytes))
    edges = [steps.start + len(steps) * number // count for number in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        reruns: Reruns,
        end: Checkpoint,
        scaling: Scaling,
        averages: Averages,
        generator_bytes: float,
    ) -> None:
        """It keeps the generators' states if they fit `generator_bytes`."""
        self._generator_bytes = generator_bytes
        self._trainer, self._reruns, self._scaling, self._averages = trainer, reruns, scaling, averages
        self._norms = end["metrics"]["steps"]["gradient_norm"]
        self._then = end["environment"], Proof.of(end).circumstances

    @property
    def state_bytes(self) -> int:
        """On disk, at most. A gain takes two bytes, and a tensor's entry in a header some hundred."""
        weights = self._weights()
        tensors = sum(map(len, weights.values())) + len(weights["trained"])
        return size_of(weights) + sum(2 * weight.numel() for weight in weights["trained"]) + 200 * tensors + 4000

    def _weights(self) -> dict[str, Any]:
        buffers = self._trainer.state.model.buffers.named()
        return {"trained": self._scaling.weights, "followers": self._averages.followers, "buffers": buffers}

    def history(self, folder: Path, intervals: list[range], read: Collection[int], progress: Progress) -> History:
        """From the folder, if an earlier question has left it there. The targets `read` those of the followers."""
        files, first = self._reruns.files, intervals[0].start
        start, steps_file = self._reruns.start_before(first), folder / "steps.safetensors"
        paths = [_file(folder, kind, steps.start) for kind in ("weights", "gains") for steps in intervals]
        # A replay that resumes trusts the files that were written before the kill, so it may take two.
        while not files.are_sound([steps_file, *paths]):
            files.write(steps_file, self._replay(folder, start, intervals, read, progress))
        notes = read_work(steps_file)
        self._averages.require_averages(read, notes["moves"], ended=True)
        phases = Phases(self._trainer.context.settings, self._trainer.context.plan)
        limits = (phases.settings(step).clip_norm for step in itertools.count(first))
        clips = [clip_factor(norm, limit).item() for norm, limit in zip(notes["norms"], limits, strict=False)]
        factors = step_factors(self._scaling.groups, notes["settings"], first)
        return History(folder, intervals, factors, clips, notes["moves"], notes["generators"], notes["is_exact"])

    def _replay(
        self, folder: Path, start: int, intervals: list[range], read: Collection[int], progress: Progress
    ) -> dict[str, Any]:
        reruns, averages, first = self._reruns, self._averages, intervals[0].start
        starts, ends = {steps.start for steps in intervals}, {steps[-1]: steps.start for steps in intervals}
        notes = self._blank_notes(reruns.last_step + 1 - first)
        notes |= {"grams": self._scaling.blank_grams(), "gram_step": start}

        def before(step: int) -> None:
            if step < first:
                return
            self._scaling.require_the_same_weights()
            self._trainer.train_step.update.set_rates(step)
            notes["settings"][step - first] = torch.tensor(self._scaling.settings(), dtype=torch.float64)
            if len(notes["generators"]):
                notes["generators"][step - first] = self._generators()
            if step in starts:
                reruns.files.write(_file(folder, "weights", step), self._weights())
            averages.before_step()

        taken = reruns.take(Rerun(start), folder / "replay.safetensors", notes, before)
        for number, (step, outcome) in enumerate(taken):
            if not number:
                progress.expect(reruns.last_step + 1 - step)
            norm = outcome.gradient_norm.item()
            if notes["is_exact"] and norm != self._norms[step - 1]:
                progress.say(self._admit_difference(step))
                notes["is_exact"] = False
            if step >= first:
                notes["norms"][step - first], notes["moves"][step - first] = norm, averages.after_step()
            if step in ends or step % _GRAM_EVERY == 0:
                self._scaling.mix_in_grams(notes["grams"], _gram_share(notes["gram_step"], step, start))
                notes["gram_step"] = step
            if step in ends:
                averages.require_averages(read, notes["moves"], ended=False)
                reruns.files.write(_file(folder, "gains", ends[step]), self._scaling.gains(notes["grams"]))
            if not notes["is_exact"] and step in reruns.checkpoints[:-1]:  # It would drift ever further from the run.
                reruns.restore(step)
            progress.advance("replaying the run")
        return notes | {"grams": None}

    def _blank_notes(self, steps: int) -> dict[str, Any]:
        generators = self._generators()
        kept = steps if steps * generators.nbytes <= self._generator_bytes else 0
        return {
            "settings": torch.zeros(steps, *np.shape(self._scaling.settings()), dtype=torch.float64),
            "moves": torch.zeros(steps, len(self._averages.followers), 3, dtype=torch.float64),
            "norms": torch.zeros(steps, dtype=torch.float64),
            "generators": generators.new_zeros(kept, *generators.shape),
            "is_exact": True,
        }

    def _generators(self) -> Tensor:
        """The state of each lane's generator on the run's device."""
        context, states = self._trainer.context, self._trainer.state.model.lane_states.states
        own = [state[generator_of(context.hardware.device)].numpy() for state in states]
        return torch.from_numpy(np.stack(context.world.by_lane(own)))

    def _admit_difference(self, step: int) -> str:
        """On other hardware, a replay rounds differently. With no such cause, the task or its data has changed."""
        here, now = self._trainer.context.hardware.environment(), self._trainer.circumstances
        (there, then), known = self._then, known_differences(*self._then, here, now)
        changes = differences(there, here) | differences(then or now, now)
        if self._reruns.was_exact and all(name.startswith(_NOT_OF_ROUNDING) for name in changes):
            raise UserError(
                f"Step {step:,} gives another gradient than it did in the run, though the hardware is the same. blame "
                f"needs the task and the data that the run had. {known}."
            )
        return (
            f"note: from step {step:,}, the replay is not bitwise identical to the run, so the check will compare with "
            f"a rerun here. {known}."
        )
