"""The links that run the task: step 0, the replay, and the weights of a step that has no checkpoint."""

from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import pairwise

import torch

import cm6
from cm6.checks.circumstances import known_differences
from cm6.errors import UserError
from cm6.hardware.device import capacity
from cm6.model.building import load_tensors
from cm6.model.trained import Trained
from cm6.run.replay import Replay, open_replay
from cm6.run.trainer import Trainer
from cm6.store.checkpoint import Checkpoint
from cm6.store.identity import describe, differences
from cm6.store.lineage import lineage
from cm6.store.nested import snapshot
from cm6.store.proof import Proof
from cm6.store.results import final_state_sha256
from cm6.store.weights import Weights, load_weights
from cm6.task import Task, stored_state
from cm6.upgrades import corrections_text
from cm6.verify.nearness import (
    FAR,
    STEPS,
    Gap,
    Tolerance,
    draw_alike,
    draws_random_numbers,
    gap_in_first_weights,
    gap_in_steps,
    gap_in_validation,
    tolerance_for,
)
from cm6.verify.written import Broken, CannotCheck, Evidence, Finding, Level

_SHARDS = "checkpoints/step-*.safetensors"
_PRUNED = "the run has deleted a checkpoint meanwhile"


class _RoundsOtherwise(Exception):
    """The bytes differ, and so does the version of torch."""


class Retraining:
    def __init__(self, evidence: Evidence, held: ExitStack, task: type[Task] | str | None, trust_code: bool) -> None:
        self._evidence, self._held, self._task, self._trust_code = evidence, held, task, trust_code
        self._at_first_weights = False
        self._rounds_otherwise: str | None = None  # why, once another version of torch has shown that

    @property
    def _elsewhere(self) -> str | None:
        """Why values are compared, and not bytes."""
        return self._evidence.other_hardware or self._rounds_otherwise

    @property
    def _fits(self) -> bool:
        """Gradients add a third to a sharded checkpoint, and the host also has the copy that is compared."""
        stored = max((file.stat().st_size for file in self._evidence.folder.path.glob(_SHARDS)), default=0)
        on_gpu = self._evidence.device.type == "cuda"
        return stored * 4 / 3 < (capacity("cuda") if on_gpu else capacity("cpu") - stored)

    @cached_property
    def _obstacle(self) -> str | None:
        model, obstacle = self._evidence.config.model, None
        if self._evidence.lacks_dataset:
            obstacle = (
                "it was trained on a Dataset, so call cm6.Run(path, data=dataset).verify(task=...) in Python, and give "
                "cm6.Run any validation and collate that cm6.fit had"
            )
        elif not (model.built_in or self._task or self._trust_code):
            obstacle = f"it would run {model.kind!r}: add --trust-code, or name the class with --task"
        elif not self._fits:
            obstacle = "it is too large for one process, so use torchrun --nproc_per_node=N -m cm6 replay"
        if obstacle and self._evidence.full:
            raise CannotCheck(f"--full can't be done: {obstacle}.")
        return obstacle

    @cached_property
    def _again(self) -> Replay:
        evidence = self._evidence
        opened = evidence.folder, evidence.datasets or evidence.data, self._task, self._trust_code
        try:
            again = open_replay(*opened, evidence.device.type, allow_inexact=bool(evidence.doubt))
            return self._held.enter_context(again)
        except UserError as error:
            raise CannotCheck(str(error)) from error

    @property
    def _trainer(self) -> Trainer:
        return self._again.trainer

    def step_zero(self) -> Finding:
        evidence = self._evidence
        kept, parent = evidence.checkpoint(0), evidence.identity["train"]["init_from"]
        loaded = evidence.identity.get("loaded", {})
        sha256, whose = parent or loaded.get("weights_sha256"), "parent's" if parent else "pretrained"
        if kept and sha256 and final_state_sha256(kept["model"]) != sha256:
            raise Broken(f"the first weights are not the {whose}" + " ones" * (not parent))
        if self._obstacle:
            return ("hashed", f"the {whose} weights") if kept and sha256 else ("not checked", self._obstacle)
        if not kept:
            return "not checked", "its checkpoint is not kept"
        self._begin(kept)
        origin = f"the {whose} weights" if sha256 else "from the seed"
        with suppress(_RoundsOtherwise):
            if not self._elsewhere:
                level, remark = self._judged(kept)
                return level, remark or origin
        if (gap := gap_in_first_weights(self._again, kept, self._tolerance)).size > 1:
            raise Broken(f"the first weights are not those that the seed gives: {gap.what}")
        return "consistent" if gap.size else "recomputed", origin

    def _begin(self, kept: Checkpoint | None) -> None:
        """Give a fine-tune its first weights."""
        evidence = self._evidence
        if parent := evidence.identity["train"]["init_from"]:
            home = lineage(evidence.folder.path, evidence.identity)[0].found
            tensors = kept["model"] if kept else load_weights(home).tensors if home else {}
            if final_state_sha256(tensors) != parent:
                raise CannotCheck("--full can't be done: neither step 0 nor the parent's weights are available.")
            load_tensors(self._trainer.task, tensors)
        self._at_first_weights = True

    def replay(self) -> Finding:
        if self._obstacle:
            return "not checked", self._obstacle
        with suppress(_RoundsOtherwise):
            if not self._elsewhere:
                return self._replay_all() if self._evidence.full else self._replay_some()
        return self._compare_values()

    @property
    def _devices(self) -> list[str]:
        return [self._evidence.ran_on, self._trainer.context.hardware.name]

    @property
    def _tolerance(self) -> Tolerance:
        return tolerance_for(self._again, self._devices)

    def _compare_values(self) -> Finding:
        """Of a few steps after each kept checkpoint, and of the newest one's validation."""
        evidence, newest = self._evidence, self._evidence.newest
        evidence.recomputed_steps, evidence.compared_by_value = 0, self._elsewhere
        if not (newest and evidence.steps[1:]):
            return "not checked", f"{self._elsewhere}, so it needs two kept checkpoints"
        worst, steps, starts = Gap(), 0, 0
        for first, following in pairwise(evidence.steps):
            if not (start := evidence.checkpoint(first)):
                continue
            last = min(first + STEPS, following)
            gap = gap_in_steps(self._again, start, last, newest, self._tolerance)
            if gap.size > 1:
                return self._unconfirmed(gap, start)
            worst, steps, starts = max(worst, gap), steps + last - first, starts + 1
        if (of_validation := gap_in_validation(self._again, newest, self._tolerance)) and of_validation.size > 1:
            return self._unconfirmed(of_validation, start or newest)
        evidence.recomputed_steps, evidence.largest_gap = steps, max(worst, of_validation or worst).size
        ending = "and the last validation" if of_validation else "but nothing tests the newest checkpoint's weights"
        return "consistent", f"{steps:,} steps after {starts:,} checkpoint(s), {ending}"

    def _unconfirmed(self, gap: Gap, start: Checkpoint) -> Finding:
        """Broken, unless something honest could explain the gap."""
        devices = [start["environment"]["device"], *self._devices]
        if corrections := self._trainer.corrections(start["environment"]["cm6"]):
            return "not checked", corrections_text(corrections)
        if not draw_alike(devices) and draws_random_numbers(self._again, start):
            drawer = "a GPU" if any(one.startswith("cuda") for one in devices[:2]) else "another kind of CPU"
            return "not checked", f"{drawer} drew its dropout or noise, which this machine can't repeat"
        if gap.size <= FAR:
            return "not checked", f"{gap.what}, which is more than other hardware usually explains, but not by much"
        raise Broken(f"{gap.what}, which is {gap.size:,.0f} times what rounding on other hardware explains")

    def _replay_some(self) -> Finding:
        """The last interval, and across each resume from the kept checkpoint before it to the one after."""
        evidence, kept = self._evidence, self._evidence.steps
        if not (evidence.newest and kept[1:]):
            return "not checked", "it needs two kept checkpoints, or --full"
        resumes = [step for step, _ in Proof.of(evidence.newest).seams]
        wanted = [(a, b) for a, b in pairwise(kept) if b == kept[-1] or any(a <= step <= b for step in resumes)]
        stretches: list[list[int]] = []
        for first, last in wanted:
            if not (stretches and stretches[-1][1] == first):
                if not (start := evidence.checkpoint(first)):
                    return "not checked", _PRUNED
                self._trainer.restore(start)
                stretches.append([first, first])
                since = start["environment"]["cm6"]
            if not (end := evidence.checkpoint(last)):
                return "not checked", _PRUNED
            level, remark = self._judged(end, since)
            if level != "recomputed":
                return level, remark
            stretches[-1][1], evidence.recomputed_steps = last, evidence.recomputed_steps + last - first
        listed = ", ".join(f"{first + 1:,} to {last:,}" for first, last in stretches)
        return "recomputed", f"steps {listed}" + f", across {len(resumes):,} resume(s)" * bool(resumes) + remark

    def _replay_all(self) -> Finding:
        evidence, trainer = self._evidence, self._trainer
        if not self._at_first_weights:
            self._begin(None)
        for kept in filter(None, map(evidence.checkpoint, evidence.steps)):
            self._judged(kept, kept["begun_by"])
        if not evidence.terminal and (results := evidence.results):
            if step := self._again.run_to(min(results["steps"], evidence.plan.steps)):
                raise Broken(f"step {step:,} gives other losses than those on file")
            self._again.validate()
            trainer.state.inexact = results["inexact"]
            trainer.state.proof.not_measured = tuple(results.get("not_measured", ()))
            early = results["ended"] if trainer.context.settings.patience else "deadline"
            evidence.terminal = trainer.checkpoint("finished" if trainer.step == evidence.plan.steps else early)
        evidence.recomputed_steps = trainer.step
        return "recomputed", f"all {trainer.step:,} steps"

    def _judged(self, kept: Checkpoint, since: str = cm6.__version__) -> Finding:
        """Go on to its step, and compare the bytes. `since` is the earliest cm6 that may have taken these steps."""
        found, corrections = self._again.divergence_from(kept), self._trainer.corrections(since)
        if not found:
            return "recomputed", f"; but {corrections_text(corrections)}" if corrections else ""
        if corrections:
            if self._evidence.full:
                raise CannotCheck(f"--full can't be done: {corrections_text(corrections)}.")
            return "not checked", corrections_text(corrections)
        here, now = self._trainer.context.hardware.environment(), self._trainer.circumstances
        changes = differences(kept["environment"] | {"cm6": ""}, here | {"cm6": ""})
        if changes:
            self._rounds_otherwise = describe(changes, "in the run", "here")
            raise _RoundsOtherwise
        raise Broken(f"{found}. {known_differences(kept['environment'], Proof.of(kept).circumstances, here, now)}")

    def trained(self, tensors: dict[str, torch.Tensor], step: int) -> Trained | None:
        """None if that would run code which isn't trusted."""
        evidence = self._evidence
        if not (evidence.config.model.built_in or self._task or self._trust_code):
            return None
        weights = Weights(tensors, evidence.identity, step, evidence.folder.path)
        return Trained(evidence.folder.path, self._task, self._trust_code, given=weights)

    def weights_at(self, step: int) -> tuple[Level, dict[str, torch.Tensor] | str]:
        """The run's weights, or why they aren't known."""
        evidence = self._evidence
        if evidence.results and evidence.results["steps"] == step:
            return "hashed", load_weights(evidence.folder.path).tensors
        if step > (evidence.results["steps"] if evidence.results else max(evidence.steps)):
            raise Broken(f"the run has not reached its step, {step:,}")
        start = evidence.checkpoint(max((kept for kept in evidence.steps if kept <= step), default=0))
        if start and start["step"] == step:
            return "hashed", start["model"]
        if (obstacle := self._obstacle or self._elsewhere) or not start:
            return "not checked", f"step {step:,} is not kept, and {obstacle or 'neither is an earlier one'}"
        self._trainer.restore(start)
        self._again.run_to(step)
        return "recomputed", snapshot(stored_state(self._trainer.task))
