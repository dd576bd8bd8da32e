"""`cm6.fit` takes a Dataset and its collate function, and keeps every promise."""

import collections
import dataclasses
import json
import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import cm6 as api
from benchmarks.job import is_alive, wait_for
from benchmarks.warm import WarmJob
from cm6 import RunFailure, UserError
from cm6.store.folder import RunFolder
from tests.api import sets, tasks
from tests.api.sets import Pictures, Seeing, fit_pictures, result
from tests.harness import DEVICES, contents

SMALL = {"train.micro_batch": 4, "run.device": "cpu"}


def script(folder, run, settings, **options):
    return WarmJob([folder, run, json.dumps(settings)], script=Path(sets.__file__), **options)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    sets.write_pictures(folder := tmp_path_factory.mktemp("pictures") / "files")
    return folder


@pytest.fixture(scope="module")
def straight(pictures):
    return fit_pictures(pictures, pictures.with_name("run"))


def descendants(pid):
    children = [int(one) for path in Path(f"/proc/{pid}/task").glob("*/children") for one in path.read_text().split()]
    return children + [one for child in children for one in descendants(child)]


@pytest.mark.slow
def test_killed_and_resumed_with_other_processes_and_workers_it_ends_the_same(pictures, straight, tmp_path):
    late = straight.exposures()["state"][28]
    with script(
        pictures, tmp_path, {"run.workers": 1, "run.checkpoint_every": 1}, environment={"HANG": f"{late}"}
    ) as job:
        wait_for(lambda: len(RunFolder(tmp_path).checkpoint_steps()) > 1 or not job.running, "a checkpoint")
        family = descendants(job.launcher.pid)
    wait_for(lambda: not any(map(is_alive, family)), "the ranks and their workers to die", 20)
    assert len(family) >= 4
    with script(pictures, tmp_path, {"run.workers": 0, "run.stop_after_step": 6}, processes=3) as job:
        assert job.wait() == 0, job.output
    run = fit_pictures(pictures, tmp_path, {"run.workers": 2})
    assert result(run) == result(straight)
    assert (run.verify(full=True)["status"], multiprocessing.active_children()) == ("PASS", [])


@pytest.mark.parametrize("device", DEVICES)
def test_neither_workers_nor_threads_change_what_is_fed(pictures, tmp_path, device):
    settings = {"run.device": device, "train.threads": 2}
    here, there = (fit_pictures(pictures, tmp_path / f"{n}", settings | {"run.workers": n}) for n in (0, 2))
    assert result(here) == result(there)


def test_a_signal_to_every_process_pauses_it(pictures, straight, tmp_path):
    class Signalling(Seeing):
        def after_step(self, step):
            for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children())) if step == 3 else ():
                os.kill(pid, signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.raises(SystemExit):
        fit_pictures(pictures, tmp_path, {"run.workers": 1}, Signalling)
    signal.signal(signal.SIGTERM, before)
    run = api.Run(tmp_path)
    assert (run.status["state"], run.steps[-1]) == ("paused", 4)
    assert (tmp_path / "checkpoints/step-00000004.next.json").exists()


@pytest.mark.parametrize(("fault", "workers"), [("raise", 0), ("raise", 2), ("die", 2)])
def test_a_bad_item_stops_the_run_with_its_id_and_loses_no_step(
    pictures, straight, tmp_path, monkeypatch, fault, workers
):
    monkeypatch.setattr(
        torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.2,)
    )
    fit_pictures(pictures, tmp_path, {"run.stop_after_step": 1})
    state = straight.exposures()["state"][26]  # which step 3 is the first to show

    class Later(Pictures):
        def __getitem__(self, index):
            if index == state and RunFolder(tmp_path).is_live():
                os.kill(os.getpid(), signal.SIGKILL) if fault == "die" else 1 / 0
            return super().__getitem__(index)

    with pytest.raises(RunFailure, match=rf"sample {state}\b") as caught:
        api.fit(
            Seeing,
            Later(pictures, slice(29)),
            tmp_path,
            {"run.workers": workers},
            validation=Pictures(pictures, slice(29, None)),
            passes=3,
        )
    assert ("in __getitem__" if fault == "raise" else "A worker died") in str(caught.value)
    assert api.Run(tmp_path).status["state"] == "failed"
    assert fault == "die" or api.Run(tmp_path).steps == [0, 1, 2]
    assert result(fit_pictures(pictures, tmp_path)) == result(straight)


class Summing(api.Task):
    def __init__(self, data):
        super().__init__()
        self.table, self.length = nn.Embedding(9, 3), len(data)

    def forward(self, batch):
        logits = (self.table(batch.words) * batch.more["mask"][..., None]).sum(1)
        return api.cross_entropy(logits, batch.more["pair"].label)

    def optimizers(self, settings):
        return torch.optim.SGD(self.parameters(), 0.1)


Pair = collections.namedtuple("Pair", "label names")


@dataclasses.dataclass(frozen=True)
class Padded:
    words: torch.Tensor
    more: dict


def padded(items):
    words = nn.utils.rnn.pad_sequence([torch.tensor(item["words"]) for item in items], True, -1)
    pair = Pair(torch.tensor([item["label"] for item in items]), [f"{item}" for item in items])
    return Padded(words.clamp(min=0), {"mask": words >= 0, "pair": pair})


def sentences(count):
    rng = random.Random(count)
    return [{"words": rng.choices(range(9), k=rng.randint(1, 7)), "label": rng.randrange(3)} for _ in range(count)]


@pytest.mark.parametrize("form", ["list", "columns", "datasets"])
def test_rows_of_different_lengths_in_any_nest_train_as_in_plain_torch(tmp_path, form):
    items = data = sentences(21)
    if form != "list":
        data = {name: [item[name] for item in items] for name in items[0]}
        data = pytest.importorskip("datasets").Dataset.from_dict(data) if form == "datasets" else data
    settings = SMALL | {"train.warmup_steps": 0, "train.decay_fraction": 0, "train.clip_norm": None}
    run = api.fit(Summing, data, tmp_path, settings, validation=sentences(5), collate=padded, passes=2)
    plain, fed = run.model(step=0), run.exposures()
    for step in range(1, 7):
        plain.zero_grad()
        plain(padded([items[state] for state in fed["state"][fed["step"] == step]])).loss.mean().backward()
        plain.optimizers(None).step()
    torch.testing.assert_close(run.model().state_dict(), plain.state_dict())
    assert plain.length == 21
    for rows in (None, sentences(13)):
        assert run.evaluate(rows)["loss"] == pytest.approx(plain(padded(rows or sentences(5))).loss.mean().item())
    assert run.verify(full=True)["status"] == "PASS"


def test_arrays_in_a_dict_a_list_or_a_curriculum_train_alike_and_none_is_copied(tmp_path):
    rows = tasks.some_arrays(512)  # A pass then ends with a full step.
    api.prepare_arrays(rows, tmp_path / "data", passes=1.5)
    items = [{name: array[index] for name, array in rows.items()} for index in range(512)]
    runs = [api.fit(tasks.Plain, data, tmp_path / name, passes=1.5) for name, data in (("a", rows), ("b", items))]
    runs.append(api.fit(tasks.Plain, tmp_path / "data", tmp_path / "c"))
    assert len({result(run)[::2] for run in runs}) == 1
    assert {path.name for path in (tmp_path / "a/schedule").iterdir()} == {
        "manifest.json",
        "schedule.bin",
        "item_hashes.npz",
    }
    assert len({run.evaluate(given)["loss"] for run in runs for given in (rows, items)}) == 1


def test_each_showing_draws_anew_and_the_order_goes_by_the_length_and_the_seed(tmp_path):
    drawn = []

    class Drawing(list):
        def __getitem__(self, index):
            return {
                "draws": np.array([random.random(), np.random.rand(), torch.rand(()).item()]),
                **super().__getitem__(index),
            }

    class Noting(Summing):
        def forward(self, batch):
            drawn.append(batch["draws"])
            return self.table(batch["label"])

    def order(name, labels, seed):
        data = Drawing({"label": label} for label in labels)
        return (
            api.fit(Noting, data, tmp_path / name, SMALL | {"train.seed": seed}, passes=3).exposures()["state"].tolist()
        )

    first = order("first", [0] * 8, 0)
    assert len(torch.cat(drawn[-6:]).float().unique()) == 3 * 8 * 3
    assert order("relabelled", [0] * 7 + [1], 0) == first != order("seed", [0] * 8, 1)


def test_a_dataset_that_has_changed_is_found_at_a_launch_and_by_verify(pictures, tmp_path):
    own, run = shutil.copytree(pictures, tmp_path / "files"), tmp_path / "run"
    paused = fit_pictures(own, run, {"run.stop_after_step": 3})
    before = contents(run)
    Image.new("RGB", (9, 9)).save(own / "05.png")
    with pytest.raises(UserError, match="The dataset gives other items"):
        fit_pictures(own, run)
    assert contents(run) == before
    assert paused.verify()["first_broken"] == "curriculum"
    assert fit_pictures(own, run, {"run.allow_inexact": True}).results["inexact"][-1] == "dataset"
    with pytest.raises(UserError, match="The dataset gives other items"):
        fit_pictures(own, run)
    with pytest.raises(UserError, match=r"len\(data\) is 29 there and 34 now.*passes is 3"):
        api.fit(Seeing, Pictures(own), run)


def test_a_moved_run_is_traced_inspected_exported_and_branched_with_no_dataset(pictures, straight, cm6, tmp_path):
    run = fit_pictures(pictures, tmp_path / "first").path.rename(tmp_path / "run")
    showings = cm6("trace", run, "--state=7", "--json")["showings"]
    assert [(at["showing"], at["origin"]["item"]) for at in showings] == [(0, 7), (1, 7), (2, 7)]
    assert "showing 2" in cm6("inspect", run, "--html", tmp_path / "page.html")
    cm6("export", run)
    assert "cm6.Run(path, data=dataset).verify" in cm6("verify", run, "--trust-code", status=3)
    for command in ("eval", "replay"):
        assert "doesn't store your Dataset" in cm6(command, run, "--trust-code", status=2)

    late = straight.exposures()["state"][26:28]
    np.savetxt(tmp_path / "late.txt", late, "%d")
    assert "from step 2 of 9" in cm6("branch", run, "--without", tmp_path / "late.txt", "--out", tmp_path / "new")
    shutil.rmtree(run)
    assert cm6("trace", tmp_path / "new", "--state", late[0], "--json")["showings"][0]["withheld"]
    branch = fit_pictures(pictures, tmp_path / "new", {"train.lanes": 6})
    assert result(branch) == result(
        fit_pictures(pictures, tmp_path / "whole", {"train.without": tmp_path / "late.txt"})
    )
    assert not np.isin(branch.exposures()["state"], late).any()
    assert branch.verify(full=True)["status"] == "PASS"
    change = branch.evaluate()["loss"] - straight.evaluate()["loss"]
    assert straight.effect(branch)["validation"]["mean_change"] == pytest.approx(change, rel=1e-3)


def test_a_run_that_is_opened_again_needs_its_datasets_and_its_task(pictures, straight):
    training, validation = Pictures(pictures, slice(29)), Pictures(pictures, slice(29, None))
    assert api.Run(straight.path, training, validation=validation).verify(task=Seeing)["status"] == "PASS"
    assert api.Run(straight.path, training, validation=validation).verify()["status"] == "UNPROVEN"
    for method in (api.Run.verify, api.Run.evaluate):
        with pytest.raises(UserError, match="validation"):
            method(api.Run(straight.path, training), task=Seeing)
    expected = straight.results["metrics"]["validation"]["all"]["loss"]
    assert api.Run(straight.path).evaluate(validation, task=Seeing)["loss"] == pytest.approx(expected)


class Stream(IterableDataset):
    def __iter__(self):
        yield from range(3)

    def __len__(self):
        return 3


REFUSED = {
    "generator, which can't be asked for its length": ((n for n in range(9)), {}),
    "Stream, which can't be asked for its length and for an item": (Stream(), {}),
    "a DataLoader of an IterableDataset": (DataLoader(Stream()), {}),
    "with batch_size=None": (DataLoader([1, 2], None), {}),
    "has a collate function of its own": (DataLoader([1, 2]), {"collate": default_collate}),
    "gives no batch in epoch 1": (DataLoader([1, 2], 3, drop_last=True), {}),
    "whole numbers from 0 to 1": (DataLoader([1, 2], sampler=[0, 2]), {}),
    "it is the DataLoader that makes the batches": (DataLoader([1, 2]), {"settings": {"train.micro_batch": 2}}),
    "has no items": ([], {}),
    "data is a tuple. Give a TensorDataset": ((torch.ones(3), torch.ones(3)), {}),
    "validation is a float. Give": ([1], {"validation": 0.1}),
    "give passes=N": ([1], {"settings": {"train.epochs": 3}}),
    "columns of data need one length": ({"a": [1], "b": []}, {"collate": default_collate}),
    "apply only to a Dataset": ("data", {"passes": 2}),
    "passes must be above 0": ([1], {"passes": 0}),
    "x is int64.* in validation": ({"x": [1.0]}, {"validation": {"x": [1]}}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_dataset_is_refused_with_the_reason_and_leaves_nothing(tmp_path, message):
    with pytest.raises(UserError, match=message):
        api.fit(tasks.Plain, REFUSED[message][0], tmp_path / "run", **REFUSED[message][1])
    assert not list(tmp_path.iterdir())


def test_items_that_cannot_be_collated_are_named_and_the_folder_serves_the_next_try(tmp_path):
    with pytest.raises(RunFailure, match=r"Collating sample \d+, \d+.* failed: .*equal size"):
        api.fit(Summing, sentences(9), tmp_path)
    with pytest.raises(AttributeError):
        api.fit(Summing, [{"words": [1]}] * 5, tmp_path)
    with pytest.raises(UserError, match="give a task of your own"):
        api.fit("causal", [1], tmp_path)
    assert api.fit(Summing, sentences(9), tmp_path, collate=padded).results["steps"] == 1


class Reading(api.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.GRU(1, 2)

    def forward(self, batch):
        return self.net(batch[0])[1][0].square().sum(1)


def packed(items):
    sequences = [torch.linspace(0, 1, 2 + item % 3)[:, None] for item in items]
    return nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False), Path("any.png")


def test_a_run_is_never_scored_or_verified_without_its_collate(tmp_path):
    items = list(range(9))
    run = api.fit(Reading, items, tmp_path, SMALL, collate=packed)
    expected = run.model()(packed(items)).mean().item()
    assert api.Run(tmp_path, task=Reading, collate=packed).evaluate(items)["loss"] == pytest.approx(expected)
    with pytest.raises(UserError, match="has a collate function"):
        api.Run(tmp_path, task=Reading).evaluate(items)
    with pytest.raises(UserError, match="and collate= that"):
        api.Run(tmp_path, items, Reading).verify()


def test_a_call_cannot_undo_what_a_branch_has_changed(cm6, tmp_path):
    rows, settings = tasks.some_arrays(9), SMALL | {"train.lr": 0.1}
    parent = api.fit(tasks.Plain, rows, tmp_path / "run", settings)
    cm6("branch", parent.path, "--set=train.lr=0.01", "--out", tmp_path / "new")
    with pytest.raises(UserError, match=r"train\.lr is 0\.01 in the run"):
        api.fit(tasks.Plain, rows, tmp_path / "new", settings)
    assert api.fit(tasks.Plain, rows, tmp_path / "new").config.train.lr == 0.01


def test_an_ended_run_does_not_pass_for_that_of_an_edited_task(tmp_path, monkeypatch):
    first = api.fit(tasks.Plain, tasks.some_arrays(9), tmp_path).results
    assert api.fit(tasks.Plain, tasks.some_arrays(9), tmp_path).results == first
    monkeypatch.setattr(nn, "GELU", nn.Tanh)
    with pytest.raises(UserError, match="its task gave other losses"):
        api.fit(tasks.Plain, tasks.some_arrays(9), tmp_path)


def test_a_table_may_have_any_names_and_text(tmp_path):
    pandas = pytest.importorskip("pandas")

    class Measuring(Reading):
        def forward(self, batch):
            assert [f"leaf {int(one)}" for one in batch["length (cm)"]] == batch.get("name", []) or len(batch) == 1
            return self.net(batch["length (cm)"].float()[None, :, None])[1][0].sum(1)

    table = pandas.DataFrame({"length (cm)": range(9), "name": [f"leaf {n}" for n in range(9)]}, index=range(9, 0, -1))
    whole, numbers = (api.fit(Measuring, table.iloc[:, :n], tmp_path / f"{n}") for n in (2, 1))
    assert whole.results["final_state_sha256"] == numbers.results["final_state_sha256"]


def test_a_batch_as_long_as_the_classes_are_many_has_them_where_the_others_had():
    logits, labels = torch.randn(2, 11, 11), torch.randint(11, (2, 11))
    api.cross_entropy(logits[:, :5], labels[:, :5])
    expected = nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    torch.testing.assert_close(api.cross_entropy(logits, labels).loss, expected)
