"""A cm6 step is the step that a plain PyTorch loop takes on the same rows."""

import copy
import itertools
import types

import numpy as np
import pytest
import torch
from torch.nn import functional

import cm6
from benchmarks.job import CHECKOUT
from cm6.errors import UserError
from cm6.store.checkpoint import read_checkpoint
from tests.api import twins
from tests.harness import DEVICES, Run, flip_bit
from tests.train.test_step import assert_never_waits

STATES, STEPS = 98, 9  # in steps of 12, of which the last has 2 rows
ROWS, HELD_OUT = twins.some_rows(STATES), twins.some_rows(19, seed=1)
STEADY = "train.warmup_steps=0", "train.decay_fraction=0", "train.clip_norm="
LANES = {lanes: (f"train.lanes={lanes}", f"train.micro_batch={12 // lanes}") for lanes in (1, 3, 6)}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    cm6.prepare_arrays(ROWS, folder := tmp_path_factory.mktemp("twins") / "data", validation=HELD_OUT)
    return folder


@pytest.fixture
def twin(rows, tmp_path):
    numbers = itertools.count(1)

    def run_of(name, *settings, lanes=3, without=(), data=rows):
        if len(without):
            np.savetxt(tmp_path / "without.txt", without, "%d")
            settings = *settings, f"train.without={tmp_path / 'without.txt'}"
        kind = f"model.kind={CHECKOUT}/tests/api/twins.py:{name}"
        return Run(tmp_path / f"run {next(numbers)}", data, (kind, *STEADY, *LANES[lanes], *settings))

    return run_of


def batch_of(states, rows=ROWS):
    return {name: torch.from_numpy(array[states]) for name, array in rows.items()}


def fresh(run):
    """The run's task as the seed makes it, which the checks before step 1 have not touched."""
    settings = run.load().model
    torch.manual_seed(0)
    return getattr(twins, settings.kind.rpartition(":")[2])(None, **settings.options)


def lanes_by_step(run):
    fed = cm6.Run(run.path).exposures()
    for step in range(1, STEPS + 1):
        states, lanes = (fed[name][fed["step"] == step] for name in ("state", "lane"))
        yield [states[lanes == lane] for lane in np.unique(lanes)]


def plain_loop(run, optimizers=None):
    """Return the trained task and each step's loss."""
    task, losses = fresh(run), []
    made = optimizers(task) if optimizers else task.optimizers(types.SimpleNamespace(steps=STEPS))
    steppers = [one for part in (made if isinstance(made, tuple) else [made]) for one in np.ravel(part)]
    for step, lanes in enumerate(lanes_by_step(run), 1):
        task.zero_grad()
        states = np.concatenate(lanes)
        losses.append(task.plain(batch_of(states)))
        (losses[-1] * len(states) / min(12, STATES - 12 * (step - 1))).backward()
        for stepper in steppers:
            stepper.step()
        with torch.no_grad():
            task.after_step(step)
    return task, torch.stack(losses).detach()


def assert_twins(run, task, losses=None, **tolerances):
    checkpoint = run.newest()
    torch.testing.assert_close(checkpoint["model"], dict(task.state_dict()), **tolerances)
    if losses is not None:
        torch.testing.assert_close(checkpoint["metrics"]["steps"]["loss"].float(), losses, **tolerances)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("withheld", [0, 40])
@pytest.mark.parametrize("name", ["Twin", "Tokens", "Smoothed", "ClassWeights", "Heads"])
def test_separate_rows_on_three_lanes_train_and_validate_as_one_plain_batch(twin, name, withheld, device):
    run = twin(name, f"run.device={device}", without=np.arange(withheld)).train()
    task, losses = plain_loop(run)
    assert_twins(run, task, losses)
    expected = task.eval().plain(batch_of(slice(None), HELD_OUT)).item()
    assert run.report["metrics"]["validation"]["all"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert run.newest()["traits"]["rows_interact"] is False


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("withheld", [0, 9])
@pytest.mark.parametrize("name", ["Negatives", "Normed", "Averaged", "Counting", "ResNet", "LongRope"])
def test_rows_that_act_on_each_other_train_on_one_lane_as_in_plain_torch(twin, name, withheld, device):
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        run = twin(name, "run.validate_every=2", f"run.device={device}", lanes=1, without=np.arange(withheld)).train()
    assert_twins(run, *plain_loop(run), rtol=1e-3, atol=1e-4 if name == "ResNet" else 1e-5)


def test_lists_of_weights_that_init_has_made_follow_them_into_shards(twin):
    run = twin("Averaged", "train.shard=true", lanes=1).train()
    expected = dict(plain_loop(run)[0].state_dict())
    torch.testing.assert_close(
        dict(cm6.Run(run.path).model(twins.Averaged).state_dict()), expected, rtol=1e-3, atol=1e-5
    )


def test_on_two_processes_those_lists_give_the_bytes_of_one(twin):
    one, two = (twin("Averaged", "train.shard=true", lanes=6) for _ in range(2))
    assert two.torchrun("run.stop_after_step=4").torchrun(processes=3).result == one.train().result


@pytest.mark.parametrize("name", ["Normed", "Counting", "ResNet"])
def test_the_trial_and_the_count_of_flops_leave_no_mark_on_the_buffers(twin, name, monkeypatch):
    monkeypatch.setattr("cm6.run.context.peak_flops", lambda *_: 1.0)
    run = twin(name).train("run.stop_after_step=1")
    first, built = read_checkpoint(run.checkpoint(0)), fresh(run)
    expected = dict(built.named_buffers(remove_duplicate=False)) | built.state_dict()
    torch.testing.assert_close(first["model"] | first["buffers"], expected, rtol=0, atol=0)
    assert any(not torch.equal(run.newest()["model"][key], expected[key]) for key, _ in built.named_buffers())


def test_lanes_average_a_norms_statistics_and_other_buffers_are_the_first_lanes(twin):
    for name in ("Normed", "Counting"):
        run = twin(name).train()
        task = fresh(run)
        optimizer = task.optimizers(None)
        for lanes in lanes_by_step(run):
            copies = [copy.deepcopy(task) for _ in lanes]
            for one, states in zip(copies, lanes, strict=True):
                (one(batch_of(states)).sum() / sum(map(len, lanes))).backward()
            for key, weight in task.named_parameters():
                weight.grad = sum(one.get_parameter(key).grad for one in copies)
            optimizer.step()
            for key, _ in list(task.named_buffers(remove_duplicate=False)):
                values, (path, _, own) = [one.get_buffer(key) for one in copies], key.rpartition(".")
                setattr(task.get_submodule(path), own, sum(values) / len(values) if "running" in key else values[0])
        assert_twins(run, task)


def test_gradients_that_share_their_memory_are_divided_once(twin):
    run = twin("Aliased", lanes=1).train()
    assert_twins(run, *plain_loop(run))


def test_an_objective_and_a_metric_with_one_value_a_row_take_the_rows_weight(twin):
    run = twin("Penalized").train()
    task, _ = plain_loop(run)
    assert_twins(run, task)
    batch = batch_of(slice(None), HELD_OUT)
    size = (task.plain(batch) - twins.Tokens.plain(task, batch)).item()
    assert run.report["metrics"]["validation"]["all"]["size"] == pytest.approx(size, rel=1e-4)


def test_a_row_with_no_weight_has_no_loss_and_neither_has_a_step(twin, cm6, tmp_path):
    from cm6 import Run as Opened

    run = twin("HalfMasked", "train.lanes=1", "train.micro_batch=2", "run.log_every=1").train()
    assert run.newest()["metrics"]["steps"]["loss"].isnan().any()
    assert run.report["metrics"] == {"train": {"loss": 1.0}, "validation": {"all": {"states": 19, "loss": 1.0}}}
    fed = Opened(run.path).exposures()
    np.testing.assert_array_equal(fed["loss"], np.where(fed["state"] % 2, np.nan, 1))
    np.testing.assert_array_equal(fed["weight"], np.where(fed["state"] % 2, 0, 2))
    assert {point["loss"] for point in cm6("inspect", run.path, "--json")["curves"]["train"]} == {1.0}
    assert "nan" not in cm6("trace", run.path, "--step=1") + cm6("trace", run.path, "--csv")
    assert cm6("verify", run.path, "--full", "--trust-code", "--json")["status"] == "PASS"


def test_verify_recomputes_each_mean_from_the_rows_weights_and_a_branch_takes_them_along(twin, cm6, tmp_path):
    run = twin("Tokens", "run.checkpoint_every=1").train()
    late = next(itertools.islice(lanes_by_step(run), 6, None))[0]
    np.savetxt(tmp_path / "late.txt", late, "%d")
    assert cm6("branch", run.path, "--without", tmp_path / "late.txt", "--out", tmp_path / "new", "--json")["from_step"]
    branch = Run(tmp_path / "new", run.data, twin("Tokens", without=late).settings).train()
    assert branch.result == twin("Tokens", without=late).train().result
    assert cm6("verify", branch.path, "--trust-code", "--json")["status"] == "PASS"

    change = cm6("effect", run.path, branch.path, "--trust-code", "--json")["withheld"]["mean_change"]
    before, after = (plain_loop(one)[0].plain(batch_of(late)).item() for one in (run, branch))
    assert change == pytest.approx(after - before, rel=1e-3)
    flip_bit(run.weights, 2)
    assert cm6("verify", run.path, "--json", status=1)["first_broken"] == "losses"


@pytest.mark.parametrize("name", ["Twin", "Normed"])
def test_only_rows_that_the_step_records_reach_the_task_and_a_withheld_ones_content_is_nothing(twin, name, tmp_path):
    seen, withheld = [], np.arange(0, 20, 2)

    def note(module, inputs):
        if isinstance(module, cm6.Task) and module.training:
            seen.append(inputs[0]["id"].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run = twin(name, lanes=1, without=withheld).train()
    assert not np.isin(np.concatenate(seen), withheld).any()
    for given, (states,) in zip(seen[-STEPS:], lanes_by_step(run), strict=True):
        assert (set(given), len(given)) == (set(states), 12 if name == "Twin" else len(states))

    cm6.prepare_arrays(ROWS | {"x": np.where(np.isin(ROWS["id"], withheld)[:, None], 9, ROWS["x"])}, tmp_path / "other")
    assert twin(name, lanes=1, without=withheld, data=tmp_path / "other").train().result[0] == run.result[0]


def test_a_step_that_feeds_nothing_changes_nothing(twin):
    third = np.concatenate(list(lanes_by_step(twin("Normed").train()))[2])
    for name in ("Normed", "Tokens"):
        run = twin(name, "run.checkpoint_every=1", without=third).train()
        torch.testing.assert_close(*(read_checkpoint(run.checkpoint(step))["model"] for step in (2, 3)), rtol=0, atol=0)


@pytest.mark.parametrize("interact", [None, True])
def test_withholding_moves_no_other_rows_dropout_unless_the_task_says_that_its_rows_interact(twin, interact):
    runs = (twin("Dropping", f"model.options.interact={interact}", without=ids).train() for ids in ([], [5, 6, 7]))
    whole, less = (np.fromfile(run.losses, "<f4") for run in runs)
    assert np.array_equal(whole[~np.isnan(less)], less[~np.isnan(less)]) == (interact is None)


@pytest.mark.parametrize("task", ["Mixing", "Normed model.options.statistics=false", "Negatives"])
def test_the_trial_finds_rows_that_interact_rarely_or_behind_a_layer_of_zeros(twin, task):
    assert twin(*task.split()).train("run.stop_after_step=1").newest()["traits"]["rows_interact"] is True


def test_a_fine_tune_with_an_ema_resumes(twin):
    parent = f"train.init_from={twin('Averaged').train().path}"
    assert (
        twin("Averaged", parent).train("run.stop_after_step=3").train().result
        == twin("Averaged", parent).train().result
    )


def test_a_run_keeps_what_its_first_trial_found(twin, monkeypatch):
    run = twin("Dropping", without=[5, 6, 7]).train("run.stop_after_step=4")
    straight = twin("Dropping", without=[5, 6, 7]).train()
    monkeypatch.setattr("cm6.checks.preflight.Preflight._rows_interact", lambda self: True)
    assert run.train().result == straight.result


def test_a_lane_of_one_row_that_batch_norm_would_fail_on_is_refused_before_step_1(twin):
    run = twin("Normed", "train.lanes=1", "train.micro_batch=97")
    with pytest.raises(
        UserError, match=r"Step 2 has a micro-batch of only one sample.*more than 1 value.*train\.tail=drop"
    ):
        run.train()
    assert not run.path.exists()
    assert run.train("train.tail=drop").state == ("finished", 1)


def test_a_matrix_that_a_step_does_not_use_stands_still_under_muon_too(twin):
    run = twin("Heads", "model.options.own=false", "train.optimizer=batched_muon", "run.checkpoint_every=1").train()
    weights = [read_checkpoint(run.checkpoint(step))["model"]["rare.weight"] for step in range(STEPS + 1)]
    used = [ROWS["rare"][np.concatenate(lanes)].any() for lanes in lanes_by_step(run)]
    assert [not torch.equal(*pair) for pair in itertools.pairwise(weights)] == used
    assert (True, False) in itertools.pairwise(used)
    torchs = twin("Heads", "model.options.own=false", "train.optimizer=muon").train()
    torch.testing.assert_close(weights[-1], torchs.newest()["model"]["rare.weight"], rtol=0, atol=2e-3)


@pytest.mark.parametrize("lr", [2e-4, 1e-9])
def test_by_default_train_lr_is_adamws_rate_for_every_matrix(twin, lr, capsys):
    run = twin("LowRank", f"train.lr={lr}").train()
    task, _ = plain_loop(run, lambda task: torch.optim.AdamW([task.down.weight, task.up.weight], lr, (0.9, 0.95)))
    torch.testing.assert_close(run.newest()["model"]["up.weight"], task.up.weight, rtol=1e-3, atol=lr / 100)
    assert f"steps of AdamW at {lr:g}, not clipped, in fp32." in capsys.readouterr().out.splitlines()[0]


def test_by_default_a_task_computes_in_fp32_where_the_device_has_bf16(rows, tmp_path, monkeypatch):
    monkeypatch.setattr("cm6.hardware.device._cpu_bf16", lambda: ["amx_bf16"])
    runs = (("default", {}), ("auto", {"train.precision": "auto"}))
    default, auto = (cm6.fit(twins.Large, rows, tmp_path / name, {"train.lr": 1e-12} | more) for name, more in runs)
    assert default.results["metrics"]["validation"]["all"]["loss"] == 0
    assert auto.results["metrics"]["validation"]["all"]["loss"] > 1


@pytest.mark.parametrize("kind", ["step", "milestones", "one cycle", "numpy", "sequence"])
def test_a_scheduler_steps_in_place_of_the_warm_up_and_through_a_pause(twin, kind):
    run = twin("Scheduled", f"model.options.kind={kind}", "train.warmup_steps=5", "train.decay_fraction=1")
    assert_twins(run.train("run.stop_after_step=4").train(), *plain_loop(run))
    assert run.result == Run(run.path.with_name("straight"), run.data, run.settings).train().result


def test_a_branch_of_another_length_shares_no_step_with_a_run_that_has_a_scheduler(twin, cm6, tmp_path):
    run = twin("Scheduled", "model.options.kind=one cycle").train()
    assert cm6("branch", run.path, "--set=train.max_steps=8", "--out", tmp_path / "new", "--json")["from_step"] == 0


REFUSED = {
    ("Scheduled", "model.options.kind=plateau"): "ReduceLROnPlateau needs a score",
    ("Scheduled", "model.options.kind=a function"): "gave a function, which is not a torch scheduler",
    ("Scheduled", "model.options.kind=another's"): "a scheduler without its optimizer",
    ("Scheduled", "model.options.returned=false"): r"Return \(optimizer, scheduler\)",
    ("Talking", "model.options.where=forward"): "torch.distributed's all_gather, so",
    ("Talking", "model.options.where=later"): "torch.distributed's all_gather, so",
    ("Talking", "model.options.where=functional"): "torch.distributed's all_reduce, so",
    ("Talking", "model.options.where=backward"): "torch.distributed's all_reduce, so",
    ("Talking", "model.options.where=validation"): "torch.distributed's all_reduce, so",
    ("Talking", "model.options.where=after_step"): "torch.distributed's broadcast, so",
}


@pytest.mark.parametrize("mistake", REFUSED, ids=" ".join)
def test_what_could_not_be_right_is_refused_by_name(twin, mistake):
    run = twin(*mistake)
    with pytest.raises(UserError, match=REFUSED[mistake]):
        run.train()
    assert run.checkpoint_steps() == ([0] if mistake[1].endswith("later") else [])


@pytest.fixture(scope="module")
def first_half_of_step_2(rows):
    run = Run(rows.with_name("six lanes"), rows, (f"model.kind={twins.__file__}:Twin", *LANES[6])).train()
    return np.concatenate(list(lanes_by_step(run))[1][:3])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["Smoothed", "Heads", "Averaged", "Counting", "LongRope"])
def test_the_bytes_are_the_same_on_one_two_and_three_processes(twin, first_half_of_step_2, name, device):
    """Rank 0 has no rows in step 2."""
    straight, moved = (twin(name, f"run.device={device}", lanes=6, without=first_half_of_step_2) for _ in range(2))
    moved.torchrun("run.stop_after_step=4", "run.validate_every=3").torchrun(processes=3)
    assert moved.result == straight.train().result
    torch.testing.assert_close(moved.newest()["buffers"], straight.newest()["buffers"], rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["Smoothed", "Normed", "Spare"])
def test_weights_buffers_and_an_unused_head_never_make_a_step_wait_for_the_gpu(twin, name):
    assert_never_waits(twin(name, "run.device=cuda", "train.lanes=2", "train.micro_batch=3", without=[5]).load())


@pytest.mark.parametrize("seed", range(40))
def test_cross_entropy_has_torchs_mean_and_gradient(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    shape = [4, *rng.choice([2, 3], rng.integers(3))]
    logits = torch.randn(shape[0], 5, *shape[1:], dtype=torch.float64, requires_grad=True)
    soft, last = rng.random(2) < (0.2, 0.5)
    labels = torch.randn_like(logits).softmax(1) if soft else torch.randint(5, shape)
    options = {"weight": torch.rand(5).double()} if rng.random() < 0.5 else {}
    options |= {"label_smoothing": rng.choice([0, 0.2])} | ({} if soft else {"ignore_index": int(labels.min())})
    moved = (logits.movedim(1, -1), labels.movedim(1, -1) if soft else labels) if last else (logits, labels)
    losses = cm6.cross_entropy(*moved, **options, class_dim=(-1 if last else 1) if soft else None)
    weights = torch.ones_like(losses.loss) if losses.weights is None else losses.weights
    means = (losses.loss * weights).sum() / weights.sum(), functional.cross_entropy(logits, labels, **options)
    torch.testing.assert_close(*means)
    torch.testing.assert_close(*(torch.autograd.grad(mean, logits) for mean in means))


def test_cross_entropy_refuses_what_is_ambiguous_or_no_weighted_mean():
    logits, labels = torch.zeros(2, 3, 3), torch.zeros(2, 3, dtype=torch.int32)
    with pytest.raises(UserError, match="Give class_dim"):
        cm6.cross_entropy(logits, labels)
    with pytest.raises(UserError, match="can't match"):
        cm6.cross_entropy(logits, labels.float())
    with pytest.raises(UserError, match="a class of weight 0"):
        cm6.cross_entropy(logits, labels, torch.tensor([0.0, 1, 1]), label_smoothing=0.1, class_dim=-1)
