"""`train.shard` takes the unsharded step up to rounding, and gives the same bytes on any number of processes."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import cm6 as api
from benchmarks.job import CHECKOUT, wait_for
from benchmarks.warm import WarmJob
from cm6.checks import memory
from cm6.errors import UserError
from cm6.run import context
from cm6.step import model_state
from cm6.store.checkpoint import file_beside, read_checkpoint, write_checkpoint
from cm6.store.nested import snapshot
from cm6.store.tensor_files import safetensors_pieces
from cm6.train.dry_run import check
from cm6.verify import retraining
from tests.harness import DEVICES, Run, flip_bit, slow, two_nodes

SHARD, SIX_LANES = "train.shard=true", ("train.lanes=6", "train.micro_batch=2")


class Mixed(api.Task):
    """Sizes that no number of processes divides, and some of everything that lanes or processes could disagree on."""

    def __init__(self, data, skips=False, frozen=False):
        super().__init__()
        self.skips, self.first = skips, nn.Linear(5, 7)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(7, 37), nn.BatchNorm1d(37, 1), nn.Dropout(0.1), nn.Linear(37, 7)) for _ in range(2)
        )
        self.rare, self.gain, self.last = nn.Linear(7, 7), nn.Parameter(torch.ones(1)), nn.Linear(7, 5)
        self.twin = nn.Linear(7, 5)
        self.twin.weight = self.last.weight
        self.first.requires_grad_(not frozen)

    def forward(self, batch):
        h = self.first(batch["x"])
        for block in self.blocks[int(self.skips and bool(batch["x"][0, 0] > 0)) :]:
            h = block(h).tanh_() + h
        if batch["x"][0, 1] > 1.3:
            h = self.rare(h)
        return api.cross_entropy((self.last(h) + self.twin(h)) * self.gain, batch["y"], torch.arange(1.0, 6).to(h))


class Averaging(Mixed):
    def __init__(self, data):
        super().__init__(data)
        self.mean = nn.Parameter(torch.zeros(5, 7), requires_grad=False)

    def optimizers(self, settings):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.1, 0.9)

    def after_step(self, step):
        self.mean.lerp_(self.last.weight, 0.1)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("sharding") / "data"
    training, held_out = ({"x": rng.normal(size=(n, 5)).astype("f4"), "y": rng.integers(5, size=n)} for n in (76, 14))
    api.prepare_arrays(training, folder, validation=held_out)  # The last of 7 steps has rows for 2 lanes.
    return folder


def settings_of(task):
    quick = "train.warmup_steps=0", "train.clip_norm=0.5", "run.checkpoint_every=2"
    return f"model.kind={__file__}:{task}", *SIX_LANES, *quick


@pytest.fixture
def mixed(rows, tmp_path):
    return lambda name, *settings, task="Mixed": Run(tmp_path / name, rows, (*settings_of(task), *settings))


@pytest.fixture(scope="module")
def undisturbed(rows):
    return Run(rows.with_name("undisturbed"), rows, (*settings_of("Mixed"), SHARD)).train()


def assert_close(sharded, plain, tolerance=1e-4):
    ours, theirs = sharded.newest(), plain.newest()
    torch.testing.assert_close(ours["metrics"]["steps"], theirs["metrics"]["steps"], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(
        sharded.report["metrics"]["validation"], plain.report["metrics"]["validation"], rtol=tolerance, atol=0.01
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("task", "optimizer"), [("Mixed", "adamw"), slow("Mixed", "batched_muon"), slow("Averaging", "adamw")]
)
def test_two_three_and_one_process_give_the_bytes_of_one_and_the_unsharded_losses(mixed, task, optimizer, device):
    settings = f"train.optimizer={optimizer}", f"run.device={device}"
    straight, moved = (mixed(name, SHARD, *settings, task=task) for name in ("straight", "moved"))
    moved.torchrun("run.stop_after_step=2", "run.validate_every=1").train("run.stop_after_step=4")
    assert moved.torchrun(processes=3).result == straight.train().result
    assert_close(straight, mixed("plain", *settings, task=task).train())
    assert not moved.read_status().get("not_measured")


@pytest.mark.parametrize("settings", ["model.kind=causal", "model.loops=2", "train.precision=bf16"])
def test_the_built_in_models_do_too(new_run, settings):
    common = settings, "model.layers=2", "train.max_steps=3", "train.lanes=4", "train.micro_batch=3"
    straight = new_run(SHARD, *common).train()
    assert new_run(SHARD, *common).torchrun().result == straight.result
    assert_close(straight, new_run(*common).train(), 0.01 if "bf16" in settings else 1e-4)


@pytest.mark.slow
def test_killed_on_two_nodes_it_ends_with_the_bytes_of_one_process(mixed, undisturbed):
    run, node = mixed("run", SHARD), {"flags": two_nodes(), "processes": 1, "fault": ["die_after_flushing", 5]}
    with run.start(**node) as first, run.start(**node) as second:
        assert 0 not in (first.wait(), second.wait())
    wait_for(lambda: not run.is_live(), "the workers to die")
    assert 0 < run.checkpoint_steps()[-1] < 7
    node = {"flags": two_nodes(), "processes": 1}
    with run.start(**node) as first, run.start(**node) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert run.result == undisturbed.result


@pytest.mark.slow
def test_every_command_takes_a_sharded_run(mixed, cm6, tmp_path):
    run, trust = mixed("run", SHARD).train(), "--trust-code"
    stored = safetensors.torch.load_file(file_beside(run.checkpoint(7), "step"))
    model = api.Run(run.path).model(Mixed)
    assert torch.equal(stored["model.last.weight"], model.twin.weight)
    assert "model.twin.weight" not in stored
    cm6("export", run.path)
    assert cm6("verify", run.path, trust, "--full", "--export", run.path / "export", "--json")["status"] == "PASS"
    assert cm6("eval", run.path, trust, "--json")["scores"]["all"]["loss"] == pytest.approx(
        run.report["metrics"]["validation"]["all"]["loss"]
    )

    fed = api.Run(run.path).exposures()
    np.savetxt(without := tmp_path / "without.txt", fed["state"][fed["step"] == 5][:4], "%d")
    assert cm6("branch", run.path, "--without", without, "--out", tmp_path / "new", "--json")["from_step"] == 4
    straight = mixed("straight", SHARD, f"train.without={without}").train()
    assert mixed("new", SHARD).train().result == straight.result != run.result
    assert cm6("effect", run.path, tmp_path / "new", trust, "--json")["withheld"]["mean_change"] > 0
    tuned = mixed("tuned", SHARD, f"train.init_from={run.path}").torchrun()
    assert torch.equal(read_checkpoint(tuned.checkpoint(0))["model"]["gain"], model.gain)


@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_damaged_or_missing_piece_falls_back_and_old_pieces_go(mixed, undisturbed, damage, capsys):
    run = mixed("run", SHARD, "run.keep_last=2").train("run.stop_after_step=4")
    damage(file_beside(run.checkpoint(4), "step"))
    assert run.train().result == undisturbed.result
    assert "Using step-00000002.pt instead" in capsys.readouterr().err
    kept = sorted(int(path.stem[5:]) for path in run.path.glob("checkpoints/*.safetensors"))
    assert kept == [0, 4, 6, 7]  # That of step 4 is beside the file that was set aside.


def test_a_full_disk_stops_every_process_and_loses_only_the_unsaved_steps(mixed, undisturbed):
    run = mixed("run", SHARD)
    with run.start("run.checkpoint_every=4", fault=["full_disk", 3, 5000]) as job:
        assert job.wait() != 0
    assert "Can't write" in run.read_status()["reason"]
    assert run.checkpoint_steps() == [0]
    assert run.train().result == undisturbed.result


def test_blocks_that_only_some_batches_use_are_refused_unless_left_out(mixed, monkeypatch):
    with pytest.raises(UserError, match="other blocks than it did"):
        mixed("run", SHARD, "model.options.skips=true").train()
    monkeypatch.setattr(api.Task, "sharded_blocks", lambda task: [task.blocks[1]])
    assert_close(*(mixed(f"{n}", f"train.shard={n}", "model.options.skips=true").train() for n in ("true", "false")))


@pytest.mark.parametrize("shard", ["false", "true"])
def test_frozen_weights_are_stored_once_and_tied_ones_too(mixed, monkeypatch, shard):
    settings = f"train.shard={shard}", "model.options.frozen=true"
    straight = mixed("straight", *settings).train()
    monkeypatch.setattr(model_state, "_LEAST_APART", 10)
    run = mixed("run", *settings).train("run.stop_after_step=3")
    assert run.train().result == straight.result
    frozen = safetensors.torch.load_file(run.path / "checkpoints/frozen.safetensors")
    assert sorted(frozen) == ["model.first.bias", "model.first.weight"]
    assert torch.load(run.checkpoint(3), weights_only=True)["model"]["first.weight"] is None
    weights = run.newest()["model"]
    assert weights["twin.weight"].data_ptr() == weights["last.weight"].data_ptr()


def test_the_files_are_those_that_safetensors_writes():
    types = torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.float64, torch.uint8, torch.int32, torch.half
    tensors = {f"é{n % 3}.{n}": torch.rand(n % 4, 3).mul(9).to(types[n % 8]) for n in range(24)} | {"": torch.ones(())}
    assert b"".join(safetensors_pieces(tensors, {"format": "pt"})) == safetensors.torch.save(tensors, {"format": "pt"})


def test_a_kernel_that_is_not_deterministic_is_named_before_step_1(mixed, monkeypatch):
    class Unsteady(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, x: x.clone().put_(torch.tensor([0]), torch.zeros(1)))

    monkeypatch.setattr(torch.Tensor, "tanh_", lambda x: Unsteady.apply(x))
    with pytest.raises(UserError, match="uses put_, which has no deterministic kernel"):
        (run := mixed("run")).train()
    assert not run.path.exists()


def test_several_processes_replay_a_run_that_is_too_large_for_one(new_light, cm6, monkeypatch):
    run = new_light(SHARD, *SIX_LANES, "train.max_steps=3", "run.checkpoint_every=2").train()
    with monkeypatch.context() as patch:
        patch.setattr(retraining, "capacity", lambda kind: 1000)
        assert "-m cm6 replay" in cm6("verify", run.path, "--trust-code", status=3)

    def replay():
        with WarmJob(["replay", run.path, "--trust-code"], 3, script=CHECKOUT / "cm6/__main__.py") as job:
            return job.wait(), job.output

    status, output = replay()
    assert (status, output.count("PASS: steps 3 to 3")) == (0, 1), output
    changed = snapshot(run.newest())
    name, weight = max(changed["model"].items(), key=lambda pair: pair[1].numel())
    weight[-1] += 1  # The last process has this row.
    write_checkpoint(run.checkpoint(3), changed)
    assert f"model.{name} comes out differently" in replay()[1]


@pytest.mark.parametrize("shard", ["false", "true"])
def test_check_counts_the_memory_before_any_weight_is_made(mixed, shard, monkeypatch, capsys):
    run = mixed("run", f"train.shard={shard}", "train.optimizer=adamw", "train.lanes=1", "train.max_steps=2")
    check(run.request(), None, as_json=True)
    needs, task = json.loads(capsys.readouterr().out)["estimated_bytes"], Mixed(None)
    size = sum(weight.nbytes for weight in task.parameters())
    assert [needs[part] / size for part in ("weights", "gradients", "optimizer", "checkpoint_copy")] == [1, 1, 2, 3]

    monkeypatch.setattr(memory, "capacity", lambda kind: 1000)
    monkeypatch.setattr(context, "build_task", None)
    with pytest.raises(UserError, match="Set train.shard=true" if shard == "false" else "more GPUs or nodes"):
        check(run.request(), None, as_json=False)
    with pytest.raises(UserError, match=r"Halve train\.micro_batch"):
        check(run.request("train.micro_batch=500"), None, as_json=False)


@pytest.mark.parametrize(("name", "foreach"), [("Adam", True), ("Adam", False), ("RMSprop", True), ("NAdam", False)])
def test_torchs_optimizers_work_on_shards(mixed, monkeypatch, name, foreach, capsys):
    def optimizers(task, settings):
        return getattr(torch.optim, name)(task.parameters(), 1e-3, foreach=foreach)

    monkeypatch.setattr(api.Task, "optimizers", optimizers)
    assert_close(*(mixed(n, f"train.shard={n}", "train.max_steps=3").train() for n in ("true", "false")), 1e-3)
    assert name in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "code", "words"),
    [
        ("after_step", lambda task, step: task.gain.div_(task.last.weight.norm().item()), "use linalg_vector_norm"),
        ("after_step", lambda task, step: task.gain.add_(torch.randn_like(task.gain)), "use randn_like"),
        ("after_step", lambda task, step: task.last.bias.add_(torch.ones(5)), "with a whole tensor"),
        ("after_step", lambda task, step: setattr(task.gain, "data", task.gain / 2), "in place"),
        ("report", lambda task, step, scores: task.last.weight.mean().item(), "use mean"),
        ("optimizers", lambda task, settings: torch.optim.Adafactor(task.parameters()), "can't use"),
        ("augment", lambda task, batch: batch | {"x": batch["x"] * task.blocks[0][0].weight.sum()}, "use sum"),
    ],
)
def test_code_that_would_take_a_shard_for_the_weight_is_refused(rows, tmp_path, monkeypatch, method, code, words):
    monkeypatch.setattr(Mixed, method, code)
    with pytest.raises(UserError, match=words):
        api.fit(Mixed, rows, tmp_path / "run", {"train.shard": True, "train.micro_batch": 6})


class Plain(api.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))

    def forward(self, batch):
        return api.cross_entropy(self.net(batch["x"]), batch["y"])

    def optimizers(self, settings):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, 0.9)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def test_the_steps_are_those_of_a_plain_loop(tmp_path):
    x, y = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 5
    api.prepare_arrays({"x": x.numpy(), "y": y.numpy()}, tmp_path / "data", passes=3)  # Each step has all rows.
    settings = f"model.kind={__file__}:Plain", SHARD, *SIX_LANES, "train.clip_norm=0.1"
    run, task = Run(tmp_path / "run", tmp_path / "data", settings).torchrun(), Plain(None)
    task.load_state_dict(read_checkpoint(run.checkpoint(0))["model"])
    optimizer, scheduler = task.optimizers(None)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(task.net(x), y).backward()
        assert nn.utils.clip_grad_norm_(task.parameters(), 0.1) > 0.1
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(run.newest()["model"], dict(task.state_dict()))
