"""The links that run the task: step 0, the replay, and the weights of a step that has no checkpoint."""

from contextlib import ExitStack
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
from cm6.verify.written import Broken, CannotCheck, Evidence, Finding, Level

_SHARDS = "checkpoints/step-*.safetensors"
_PRUNED = "the run has deleted a checkpoint meanwhile"


class Retraining:
    def __init__(self, evidence: Evidence, held: ExitStack, task: type[Task] | str | None, trust_code: bool) -> None:
        self._evidence, self._held, self._task, self._trust_code = evidence, held, task, trust_code
        self._at_first_weights = False

    @cached_property
    def _ran_on(self) -> dict[str, str]:
        """The environment of the newest checkpoint that can be read. Whether all can is another link's question."""
        for step in reversed(self._evidence.steps):
            try:
                if checkpoint := self._evidence.checkpoint(step):
                    return checkpoint["environment"]
            except (Broken, UserError):
                continue
        return {}

    @property
    def _fits(self) -> bool:
        """Gradients add a third to a sharded checkpoint, and the host also has the copy that is compared."""
        stored = max((file.stat().st_size for file in self._evidence.folder.path.glob(_SHARDS)), default=0)
        on_gpu = self._ran_on.get("device", "").startswith("cuda")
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
        elif self._ran_on.get("device", "").startswith("cuda") and not torch.cuda.is_available():
            obstacle = "the run was on a GPU, and torch sees none here"
        elif not self._fits:
            obstacle = "it is too large for one process, so use torchrun --nproc_per_node=N -m cm6 replay"
        if obstacle and self._evidence.full:
            raise CannotCheck(f"--full can't be done: {obstacle}.")
        return obstacle

    @cached_property
    def _again(self) -> Replay:
        evidence, device = self._evidence, self._ran_on.get("device", "").partition(" ")[0]
        try:
            again = open_replay(
                evidence.folder, evidence.datasets or evidence.data, self._task, self._trust_code, device
            )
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
        level, remark = self._judged(kept)
        return level, remark or (f"the {whose} weights" if sha256 else "from the seed")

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
        return self._replay_all() if self._evidence.full else self._replay_some()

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
        """Other hardware may round differently, which breaks a link only where all of them are asked for.

        `since` is the earliest cm6 that may have taken these steps.
        """
        found, corrections = self._again.divergence_from(kept), self._trainer.corrections(since)
        if not found:
            return "recomputed", f"; but {corrections_text(corrections)}" if corrections else ""
        if corrections:
            if self._evidence.full:
                raise CannotCheck(f"--full can't be done: {corrections_text(corrections)}.")
            return "not checked", corrections_text(corrections)
        here, now = self._trainer.context.hardware.environment(), self._trainer.circumstances
        changes = differences(kept["environment"] | {"cm6": ""}, here | {"cm6": ""})
        if changes and not self._evidence.full:
            return (
                "not checked",
                f"this machine's results are not bitwise identical: {describe(changes, 'in the run', 'here')}",
            )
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
        if self._obstacle or not start:
            return "not checked", f"step {step:,} is not kept, and {self._obstacle or 'neither is an earlier one'}"
        self._trainer.restore(start)
        self._again.run_to(step)
        return "recomputed", snapshot(stored_state(self._trainer.task))
