"""The links that need none of the task's code: what the run wrote down, against the curriculum and each other."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import cm6
from cm6.audit.review import examine, problems
from cm6.config.loading import load_config
from cm6.config.settings import Config
from cm6.data.curriculum import Curriculum
from cm6.data.gather import Chains, read_again
from cm6.data.items import SAME_DATA, Datasets
from cm6.data.manifest import MANIFEST, read_manifest
from cm6.data.opening import open_curriculum
from cm6.data.plan import Plan
from cm6.data.withheld import ids_sha256
from cm6.errors import UserError
from cm6.feed.item_hashes import compare_items
from cm6.feed.loader import Loader
from cm6.feed.prefetch import Feeder, Padding
from cm6.files import json_text, read_json, sha256_file
from cm6.hardware.device import device_name
from cm6.hardware.randomness import CPU
from cm6.report.trace import earlier_text, pretrained_text
from cm6.store import identity as identities
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.divergence import first_differing_step
from cm6.store.folder import EXPORT_WEIGHTS, RunFolder
from cm6.store.identity import Identity, describe, differences, reacts, with_defaults, with_parent
from cm6.store.ledger import Ledger
from cm6.store.lineage import Ancestor, lineage, pretrained_sha256
from cm6.store.losses import RowValues, files_of, mapped_values
from cm6.store.proof import Proof
from cm6.store.record import Record, withheld_by
from cm6.store.results import final_state_sha256, results_of
from cm6.store.weights import load_weights
from cm6.upgrades import comparable_means, comparable_results

Level = Literal["recomputed", "consistent", "hashed", "not checked"]
Finding = tuple[Level, str]

_ENDED = ("finished", "deadline")


class Broken(Exception):
    """A link doesn't hold."""


class CannotCheck(Exception):
    """The command lacks something, which says nothing against the run."""


@dataclass
class Evidence:
    folder: RunFolder
    data: Path | None
    datasets: Datasets | None
    export: Path | None
    full: bool
    steps: list[int] = field(default_factory=list)  # whose checkpoints are kept. A live run may drop one at any time
    newest: Checkpoint | None = None  # once the checkpoints have passed
    terminal: Checkpoint | None = None  # kept, or else recomputed
    recomputed_steps: int = 0
    compared_by_value: str | None = None  # why, if they were compared within a tolerance and not bit for bit
    largest_gap: float | None = None  # that was then found, as a share of the tolerance
    doubt: str | None = None  # a difference that other hardware may have made, or may not

    @cached_property
    def identity(self) -> Identity:
        return read_json(self.folder.identity)

    @cached_property
    def config(self) -> Config:
        return load_config(self.folder.config)

    @cached_property
    def curriculum(self) -> Curriculum:
        assert self.data is not None
        return Record.of(self.folder, self.identity, open_curriculum(self.data), 0).curriculum

    @cached_property
    def _last_launch(self) -> tuple[dict[str, str], list[str]]:
        """By the newest checkpoint that can be read. Whether all can is another link's question."""
        for step in reversed(self.steps):
            with suppress(Broken, UserError):
                if checkpoint := self.checkpoint(step):
                    return checkpoint["environment"], checkpoint["inexact"]
        return {}, []

    @property
    def ran_on(self) -> str:
        return self._last_launch[0].get("device", "")

    @cached_property
    def device(self) -> torch.device:
        """On which the steps are taken again."""
        return torch.device("cuda" if self.ran_on.startswith("cuda") and torch.cuda.is_available() else "cpu")

    @cached_property
    def other_hardware(self) -> str | None:
        """Why this machine can't be expected to repeat the run's bytes."""
        if moved := {"device", "torch"} & set(self._last_launch[1]):
            return f"the run's {' and '.join(sorted(moved))} changed while it trained"
        if self.ran_on not in ("", here := device_name(self.device)):
            return f"the run was on {self.ran_on}, and this is {here}"
        return None

    def other_items(self, finding: str) -> None:
        """A Dataset's transforms may round otherwise on other hardware too."""
        if not (self.datasets and self.other_hardware):
            raise Broken(finding)
        self.doubt = self.doubt or f"{finding}, which may be other data, or its transforms may round otherwise here"

    @property
    def lacks_dataset(self) -> bool:
        return "length" in self.identity["curriculum"] and not self.datasets

    def read_again(self, chains: Chains, after_step: int, checkpoint: Checkpoint) -> Chains:
        if not self.datasets:
            return read_again(self.curriculum, self.plan, chains, after_step, checkpoint["step"])
        train, form = self.config.train, self.curriculum.manifest.rows
        loader = Loader(form, CPU, self.datasets, train.seed, self.config.run.workers)
        traits = checkpoint["traits"]
        padding: Padding = "none" if traits["rows_interact"] or not traits.get("knows_rows", True) else "copies"
        feeder = Feeder(self.curriculum, self.plan, range(train.lanes), padding, loader)
        return feeder.read_again(chains, after_step, checkpoint["step"])

    @cached_property
    def plan(self) -> Plan:
        return Plan.of(self.curriculum, self.config.train)

    @cached_property
    def results(self) -> dict[str, Any] | None:
        return self.folder.read_results() if self.folder.results.exists() else None

    def checkpoint(self, step: int) -> Checkpoint | None:
        if self.newest and self.newest["step"] == step:
            return self.newest
        path = self.folder.checkpoint(step)
        try:
            checkpoint = read_checkpoint(path)
        except FileNotFoundError:
            return None
        self.require_identity(checkpoint["identity"], path.name)
        if checkpoint["step"] != step:
            raise Broken(f"{path.name} holds step {checkpoint['step']:,}")
        return checkpoint

    def require_identity(self, identity: Identity, file: str) -> None:
        if changes := differences(with_defaults(identity), with_defaults(self.identity)):
            raise Broken(f"{file} is another run's: {describe(changes, 'there', f'in {self.folder.identity.name}')}")


def settings(evidence: Evidence) -> Finding:
    parent = evidence.identity["train"]["init_from"]
    train, without = evidence.config.train, ids_sha256(withheld_by(evidence.folder, evidence.identity))
    configured = identities.identified_settings(evidence.config, without or "a hash", reacts(evidence.identity))
    configured = with_parent(configured, (parent or "a hash") if train.init_from else None)
    evidence.require_identity(evidence.identity | configured, evidence.folder.config.name)
    return "hashed", "config.yaml agrees with identity.json"


def curriculum(evidence: Evidence) -> Finding:
    data = evidence.data = evidence.data or evidence.config.run.data
    if data is None or not (data / MANIFEST).is_file():
        raise CannotCheck(f"The curriculum of {evidence.folder.path} is not in {data}. Say where with --data DIR.")
    manifest = read_manifest(data)
    if changes := differences(identities.identified_rows(manifest), evidence.identity["curriculum"]):
        raise Broken(f"{data} is not the run's: {describe(changes, 'there', 'in the run', most=1)}")
    if found := problems(examine(data, manifest, evidence.full)):
        raise Broken(f"{data} fails the audit: {found[0]}")
    if given := evidence.datasets:
        if not manifest.rows.length or given.lacks_a_part(manifest):
            raise CannotCheck(SAME_DATA)
        if (len(given.training), len(given.validation)) != (manifest.unique_states, manifest.validation_states):
            raise Broken("the data or the validation has another length than it had")
        loader = Loader(manifest.rows, CPU, given, workers=evidence.config.run.workers)
        if change := compare_items(loader, data, manifest).change:
            evidence.other_items(f"the dataset {change}")
    return "recomputed", f"the hashes of {len(manifest.hashes())} files, and the audit"


def earlier_training(evidence: Evidence) -> Finding:
    ancestors = lineage(evidence.folder.path, evidence.identity)
    sha256 = pretrained_sha256(evidence.identity, ancestors)
    if sha256 and not ancestors:
        return "not checked", pretrained_text(sha256)
    if not ancestors:
        return "hashed", "none: the run began from its seed"
    hashed = [_weights_agree(ancestor) for ancestor in ancestors]
    texts = [earlier_text(ancestor.described()) for ancestor in ancestors]
    listed = "; before that, ".join([*texts, pretrained_text(sha256)] if sha256 else texts)
    return "hashed" if all(hashed) else "not checked", f"{listed}. Verify each on its own"


def _weights_agree(ancestor: Ancestor) -> bool:
    """False if they are gone."""
    if not (home := ancestor.found):
        return False
    run, path = RunFolder(home), home
    if not (home / EXPORT_WEIGHTS).exists():
        ended_there = run.results.exists() and run.read_results()["steps"] == ancestor.step
        path = run.final_state if ended_there else run.checkpoint(ancestor.step or 0)
    if path.exists() and load_weights(path).sha256 != ancestor.final_state_sha256:
        raise Broken(f"{path} doesn't hold the weights that were taken from it")
    return path.exists()


def checkpoints(evidence: Evidence) -> Finding:
    """One sweep over the schedule serves them all."""
    ledger, plan, before = Ledger(evidence.curriculum), evidence.plan, None
    content, reached = Chains.begun(0, plan.settings.lanes), 0
    for checkpoint in filter(None, map(evidence.checkpoint, evidence.steps)):
        step, fed = checkpoint["step"], Proof.of(checkpoint).content
        name = evidence.folder.checkpoint(step).name
        try:
            ledger.restore(checkpoint["exposures"], checkpoint["breakdown"], plan.cursor(step))
        except UserError as error:
            raise Broken(f"{name}: {error}") from error
        if ledger.breakdown() != checkpoint["breakdown"]:
            raise Broken(f"{name}: its breakdown disagrees with the schedule")
        if fed.after_step != content.after_step:
            content, reached = Chains.begun(fed.after_step, plan.settings.lanes), fed.after_step
        content = fed if evidence.lacks_dataset else evidence.read_again(content, reached, checkpoint)
        if fed != content:
            whose = "dataset's" if evidence.datasets else "curriculum's"
            evidence.other_items(f"{name}: the samples that were trained on after step {reached:,} are not the {whose}")
        reached = step
        if before and (parting := first_differing_step(before, checkpoint)):
            raise Broken(f"{name} doesn't follow from step {before['step']:,}: their losses differ at {parting:,}")
        before = checkpoint
    if before is None:
        if not evidence.folder.results.exists():
            raise Broken("the run has no checkpoint")
        return "not checked", "none is kept"
    evidence.newest, evidence.terminal = before, before if before["terminal"] else None
    unhashed = f"; the run hashed no content, up to step {content.after_step:,}" if content.after_step else ""
    what = (
        "ledgers"
        if content.after_step == reached > 0 or evidence.lacks_dataset or evidence.doubt
        else "sample records and content hashes"
    )
    return "recomputed", f"the {what} of {len(evidence.steps):,}, up to step {reached:,}{unhashed}"


def losses(evidence: Evidence) -> Finding:
    """By their running hash, and where that doesn't reach, by each step's mean."""
    if not (newest := evidence.newest):
        return "not checked", "no checkpoint is kept"
    plan, recorded, cursor = evidence.plan, Proof.of(newest).losses, evidence.plan.cursor(newest["step"])
    paths = files_of(evidence.folder, newest["traits"]["weighted"])
    for path in paths:
        if (known := path.stat().st_size / 4) < cursor or (newest["terminal"] and known > cursor):
            raise Broken(f"{path.name} has {known:,.0f} values for {cursor:,} trained samples")
    on_file, *weights = map(mapped_values, paths)
    rows, names = RowValues({"loss": on_file}, next(iter(weights), None)), " with ".join(path.name for path in paths)
    chain, unknown = Chains.begun(recorded.after_step, 1), 0
    for step, mean in enumerate(comparable_means(newest["metrics"]["steps"]["loss"].tolist()), 1):
        own = rows[plan.cursor(step - 1) : plan.cursor(step)]
        if step > chain.after_step:
            chain = chain.extended([own.digest()])
        if not newest["traits"].get("knows_rows", True) or comparable_means(own.known().means().values()) == [mean]:
            continue
        if step > chain.after_step or not np.isnan(own.recorded()).any():
            raise Broken(f"{names} has other losses for step {step:,}")
        unknown += 1
    if chain != recorded:
        raise Broken(f"{names} doesn't have the hash that the checkpoint holds")
    by_means = f"; up to step {chain.after_step:,} only by each step's mean" if chain.after_step else ""
    return "hashed", f"{cursor:,}{by_means}" + (f"; those of {unknown:,} steps were lost" if unknown else "")


def final_weights(evidence: Evidence) -> Finding:
    folder, terminal = evidence.folder, evidence.terminal
    if not _written(evidence, folder.final_state):
        return "not checked", "the run has not ended"
    if terminal:
        if sha256_file(folder.final_state) != final_state_sha256(terminal["model"]):
            raise Broken(f"{folder.final_state.name} doesn't hold the weights of step {terminal['step']:,}")
        return "recomputed", f"from step {terminal['step']:,}"
    if not evidence.results or sha256_file(folder.final_state) != evidence.results["final_state_sha256"]:
        raise Broken(f"{folder.final_state.name} doesn't have a hash that the results give")
    return "hashed", "against the results only: the last checkpoint is gone"


def results(evidence: Evidence) -> Finding:
    folder, terminal = evidence.folder, evidence.terminal
    if not _written(evidence, folder.results) or not (found := evidence.results):
        return "not checked", "the run has not ended"
    evidence.require_identity(found["identity"], folder.results.name)
    status = folder.read_status()
    claimed = status["state"], status["step"], status["cursor"]
    if status["state"] in _ENDED and claimed != (found["ended"], found["steps"], found["exposures"]["cursor"]):
        raise Broken(f"{folder.status.name} and {folder.results.name} disagree on how the run ended")
    if not terminal:
        return "not checked", "the last checkpoint is gone, and only --full can recompute it"
    expected, newest = json_text(results_of(terminal, sha256_file(folder.final_state))), evidence.newest
    if terminal is newest or (newest and newest["begun_by"] == cm6.__version__):
        same = folder.results.read_bytes() == expected.encode()
    else:  # This cm6 has recomputed what an earlier one may have written.
        same = comparable_results(found) == comparable_results(json.loads(expected))
    if not same:
        changes = describe(differences(found, json.loads(expected)), "there", "by the checkpoint", most=1)
        raise Broken(f"{folder.results.name} is not what the run wrote: {changes or 'only its formatting differs'}")
    return "recomputed", f"from step {terminal['step']:,}"


def _written(evidence: Evidence, path: Path) -> bool:
    """A kill may come between the last checkpoint and the result files, but not between those and the status."""
    if not path.exists() and evidence.folder.read_status()["state"] in _ENDED:
        raise Broken(f"{path.name} is missing")
    return path.exists()
