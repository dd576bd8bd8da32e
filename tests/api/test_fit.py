"""`cm6.fit` is train.py and leaves its caller alone, and `cm6.Run` and the reports read what it wrote."""

import io
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2

from benchmarks.job import CHECKOUT
from benchmarks.warm import WarmJob
from cm6 import Run, UserError, fit
from cm6.config.loading import config_text, load_config
from cm6.data.opening import open_curriculum
from cm6.data.withheld import named_parts
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from tests.api import tasks
from tests.harness import logits

SETTINGS = {"train.lanes": 4, "train.micro_batch": 4, "train.precision": "fp32", "run.device": "cpu"}


def result(run):
    return RunFolder(run.path).final_state.read_bytes(), run.results


@pytest.fixture(scope="module")
def fitted(arrays, tmp_path_factory):
    more = {"model.options.dtype": "bfloat16", "run.keep_every": 4, "run.log_every": 1}
    return fit(tasks.Awkward, str(arrays), str(tmp_path_factory.mktemp("fit") / "run"), SETTINGS | more)


def test_fit_and_train_py_carry_on_each_others_run(arrays, fitted, tmp_path):
    settings = SETTINGS | {"model.options.dtype": "bfloat16"}
    paused = fit(tasks.Awkward, arrays, tmp_path, settings | {"run.stop_after_step": 3})
    assert (paused.status["state"], paused.results) == ("paused", None)
    kind = f"--set=model.kind={CHECKOUT}/tests/api/tasks.py:Awkward"
    with WarmJob(["--config", tmp_path / "config.yaml", kind, "--set=run.stop_after_step=6"]) as job:
        assert job.wait() == 0, job.output
    assert result(fit("tests.api.tasks:Awkward", arrays, tmp_path, settings)) == result(fitted)


def test_a_script_under_torchrun_can_be_refused_or_fail_and_then_fit_twice(arrays, fitted, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import cm6, pytest
from tests.api.tasks import Awkward
for mistake in ({{"model.options.typo": 1}}, {{"train.lanes": 3}}, {{"train.tail": "drop", "train.micro_batch": 99}}):
    with pytest.raises(cm6.UserError):
        cm6.fit(Awkward, {str(arrays)!r}, "{tmp_path}/run", {SETTINGS} | mistake)
with pytest.raises(cm6.RunFailure, match="not finite"):
    cm6.fit(Awkward, {str(arrays)!r}, "{tmp_path}/diverged", {SETTINGS | {"train.lr": 1e6, "train.weight_decay": 1e6}})
for stop in (5, None):
    settings = {SETTINGS} | {{"model.options.dtype": "bfloat16", "run.stop_after_step": stop}}
    run = cm6.fit(Awkward, {str(arrays)!r}, "{tmp_path}/run", settings)
assert len(run.exposures()["loss"]) == 150 and isinstance(run.model(), Awkward)
""")
    with WarmJob([], script=tmp_path / "script.py") as job:
        assert job.wait() == 0, job.output
    assert result(Run(tmp_path / "run")) == result(fitted)


def callers_state():
    flags = torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory
    compiler = (
        torch._dynamo.config.optimize_ddp,
        torch._dynamo.config.recompile_limit,
        torch._inductor.config.deterministic,
    )
    randomness = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)]
    process = torch.get_num_threads(), torch.is_grad_enabled(), torch.distributed.is_initialized()
    return flags, compiler, randomness, handlers, process, os.environ["CUBLAS_WORKSPACE_CONFIG"]


def test_fit_leaves_the_caller_as_it_was_also_after_a_refusal_and_from_a_thread(arrays, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(2)
    with torch.no_grad():
        before = callers_state()
        fit(tasks.Awkward, arrays, tmp_path / "one", SETTINGS).model()
        with pytest.raises(UserError, match="SyncBatchNorm"):
            fit(tasks.Broken, arrays, tmp_path / "two", SETTINGS | {"model.options.fault": "sync"})
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(fit, tasks.Plain, arrays, tmp_path / "three", SETTINGS).result().results["exact"]
        assert callers_state() == before


def test_a_class_with_no_file_as_in_a_notebook_resumes_after_it_is_defined_again(arrays, tmp_path):
    for stop in (3, None):
        cell = {"__name__": "__notebook__", "Plain": tasks.Plain}
        exec("class Mine(Plain): pass", cell)
        run = fit(cell["Mine"], arrays, tmp_path, SETTINGS | {"run.stop_after_step": stop})
    assert (run.results["steps"], type(run.model())) == (10, cell["Mine"])


def test_the_exposures_are_the_schedule_with_its_losses_and_the_csv_says_the_same(fitted, arrays, cm6):
    exposures, schedule = fitted.exposures(), open_curriculum(arrays).schedule
    assert list(exposures) == ["step", "lane", "state", "showing", "loss"]
    expected = [(1 + n // 16, n % 16 // 4, state, n // 50) for n, state in enumerate(schedule["record"].tolist())]
    assert list(zip(*(exposures[name].tolist() for name in list(exposures)[:4]), strict=True)) == expected
    means = [exposures["loss"][exposures["step"] == step].mean() for step in range(1, 11)]
    assert means == pytest.approx(
        read_checkpoint(fitted.path / "checkpoints/step-00000010.pt")["metrics"]["steps"]["loss"].tolist()
    )

    def csv(*query):
        return np.genfromtxt(io.StringIO(cm6("trace", fitted.path, "--csv", *query)), delimiter=",", names=True)

    assert csv().dtype.names == tuple(exposures)
    for name, column in exposures.items():
        assert (csv()[name].astype(column.dtype) == column).all()
    assert csv("--state", 7)["showing"].tolist() == [0, 1, 2]


def test_what_is_still_to_come_is_no_exposure_and_has_empty_cells(arrays, tmp_path, cm6):
    run = fit(tasks.Plain, arrays, tmp_path, SETTINGS | {"train.max_steps": 7, "run.stop_after_step": 1})
    assert len(run.exposures()["loss"]) == 16
    state = open_curriculum(arrays).schedule["record"][140]
    (name,) = named_parts(open_curriculum(arrays))
    assert cm6("trace", run.path, "--csv", "--state", state).splitlines()[3] == f",,{state},2,,{name}"
    assert "Say what to trace" in cm6("trace", run.path, status=2)


def test_importing_loads_nothing_heavy_and_exposures_need_no_torch(fitted):
    code = "import sys, cm6; assert not {'torch', 'numpy', 'pydantic'} & set(sys.modules); sys.modules['torch'] = None;"
    code += f"run = cm6.Run({str(fitted.path)!r}); print(len(run.exposures()['step']), run.config.train.lanes)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT, text=True) == "150 4\n"


def test_a_run_and_its_export_give_the_model_and_a_kept_step_its_own(fitted, cm6, tmp_path):
    cm6("export", fitted.path, "--out", tmp_path / "export")
    export = Run(tmp_path / "export")
    torch.testing.assert_close(export.model(tasks.Awkward).state_dict(), fitted.model().state_dict(), rtol=0, atol=0)
    assert (export.config.model.options, export.config.train.lanes) == ({"dtype": "bfloat16"}, 4)
    assert not fitted.model().training
    assert not torch.equal(fitted.model(step=4).hidden.weight, fitted.model().hidden.weight)
    with pytest.raises(UserError, match=r"no checkpoint of step 3. It has the checkpoints of steps \[0, 4, 8, 10\]"):
        fitted.model(step=3)
    with pytest.raises(UserError, match="is an export"):
        export.exposures()


def test_a_built_in_model_needs_no_trust(reference):
    assert logits(Run(reference.path).model(), torch.zeros(2, 122, dtype=torch.int64)).shape == (2, 3, 69)


def test_a_parent_must_have_the_weights_of_the_task(arrays, tmp_path):
    parent = fit(tasks.Plain, arrays, tmp_path / "parent", SETTINGS)
    settings = SETTINGS | {"train.init_from": parent.path}
    child = fit(tasks.Particular, arrays, tmp_path / "child", settings)
    torch.testing.assert_close(child.model(step=0).state_dict(), parent.model().state_dict())
    with pytest.raises(UserError, match=r"don't fit Plain: size mismatch for net\.1\.weight"):
        fit(tasks.Plain, arrays, tmp_path / "wider", settings | {"model.options.hidden": 9})


def test_the_reports_and_the_dashboard_have_only_what_applies_to_arrays(fitted, arrays, cm6, tmp_path):
    texts = [cm6("inspect", path, "--html", tmp_path / "report.html") for path in (arrays, fitted.path)]
    texts += [cm6("trace", fitted.path, "--step", 1), (tmp_path / "report.html").read_text().partition("<body>")[2]]
    assert not re.search("opening|ordinary (state|sample|position)|FEN|[Tt]heory |source|accuracy", "".join(texts))
    assert re.search(r"array image +float32 \(1, 6, 6\)", texts[0])
    for pattern in (r"showing 0 +showing 1 +showing 2", r"all +50 +150", r"loss +right"):
        assert re.search(pattern, texts[1])
    assert re.search(r"label=\d .*\(arrays\), row \d+", texts[2])

    events = EventAccumulator(str(fitted.path / "tensorboard")).Reload()
    layout = layout_pb2.Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    tags = events.Tags()["scalars"]
    assert {tag.partition("/")[0] for tag in tags} == {"train", "validation", "exposure", "seen", "speed"}
    assert events.Scalars("validation/right")[-1].value == pytest.approx(
        fitted.results["metrics"]["validation"]["all"]["right"]
    )
    for folder in {path.parent for path in (fitted.path / "tensorboard").rglob("events.*")}:
        tags = tags + EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    for chart in (chart for category in layout.category for chart in category.chart):
        assert any(re.match(chart.multiline.tag[0], tag) for tag in tags), chart.title


OPTIONS = {
    "a": 128,
    "b": 1e-05,
    "c": "1e-3",
    "d": "none",
    "e": None,
    "f": True,
    "g": [1, "2", {"k": [0.5]}],
    "h": "no",
    "i": "",
}


def test_options_keep_their_types_through_python_the_command_line_and_a_file(tmp_path):
    config = load_config(None, values={"model": {"kind": "a.b:C", "options": OPTIONS | {"a": np.int64(128)}}})
    texts = "a=128", "b=1e-5", "c='1e-3'", 'd="none"', "e=", "f=True", "g=[1, '2', {k: [.5]}]", "h=no", "i=''"
    (tmp_path / "config.yaml").write_text(config_text(config))
    typed = load_config(None, ["model.kind=a.b:C", *(f"model.options.{text}" for text in texts)])
    assert [repr(one.model.options) for one in (config, typed, load_config(tmp_path / "config.yaml"))] == [
        repr(OPTIONS)
    ] * 3
    with pytest.raises(UserError, match=r"model\.options\.act can't be <class"):
        load_config(None, values={"model.options.act": torch.nn.GELU})
    with pytest.raises(UserError, match=r"Did you mean train\.lr"):
        load_config(None, values={"lr": 1})
