"""torch's global flags, as scripts set them: pinned or recorded, given back, and told truly in the log."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import cm6
from cm6.checks.circumstances import known_differences
from cm6.hardware import flags
from tests.harness import DEVICES

ROWS = list(torch.randn(16, 2, 9, generator=torch.Generator().manual_seed(0)))
SETTINGS = {"train.micro_batch": 2, "run.device": "cpu"}

# What a script says, and how to see it without cm6.
LINES = [
    ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", None),
    ("torch.backends.fp32_precision = 'tf32'", None),
    ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", None),
    ("torch.backends.mkldnn.matmul.fp32_precision = 'bf16'", None),
    ("torch.backends.cuda.matmul.allow_tf32 = True", None),
    ("torch.backends.cudnn.allow_tf32 = False", None),
    ("torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False", None),
    ("torch.backends.mkldnn.enabled = False", None),
    ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision()"),
    ("torch.backends.cuda.enable_flash_sdp(False)", "torch.backends.cuda.flash_sdp_enabled()"),
    ("torch.set_flush_denormal(True)", "(torch.tensor(1e-30) * 1e-10).item()"),
]
UNSTEADY = "torch.backends.cudnn.benchmark = True; torch.use_deterministic_algorithms(True, warn_only=True)"
STEADINESS = "torch.backends.cudnn.benchmark, torch.is_deterministic_algorithms_warn_only_enabled()"


class Convolution(cm6.Task):
    def __init__(self, data, line="", probe="None", expected=None):
        super().__init__()
        exec(line)
        self.net, self.probe, self.expected = nn.Conv1d(2, 3, 3), probe, expected

    def forward(self, batch):
        assert self.expected in (None, str(eval(self.probe)))
        return self.net(batch).square()


@pytest.fixture(autouse=True)
def undone():
    with flags.kept_flags():
        yield


def fit(folder, settings=(), **options):
    options = {f"model.options.{name}": value for name, value in options.items()}
    return cm6.fit(Convolution, ROWS, folder, SETTINGS | dict(settings) | options)


@pytest.mark.parametrize(("line", "probe"), LINES)
def test_a_way_to_round_holds_in_the_step_as_the_script_or_the_task_set_it(line, probe, tmp_path):
    probe = probe or line.partition(" =")[0]
    before = eval(probe), flags.read_flags()
    with flags.kept_flags():
        exec(line)
        expected = str(eval(probe))
        fit(tmp_path / "by the script", probe=probe, expected=expected)
        assert str(eval(probe)) == expected != str(before[0])
    fit(tmp_path / "by the task", line=line, probe=probe, expected=expected)
    assert (eval(probe), flags.read_flags()) == before
    assert torch.backends.cudnn.allow_tf32  # torch raises if its older and newer flags disagree.


@pytest.mark.parametrize("by_the_task", [False, True])
def test_kernels_are_never_chosen_by_timing(by_the_task, tmp_path):
    exec("" if by_the_task else UNSTEADY)
    before = eval(STEADINESS)
    fit(tmp_path / "run", line=UNSTEADY * by_the_task, probe=STEADINESS, expected="(False, False)")
    assert eval(STEADINESS) == before


def test_what_a_tasks_module_sets_holds_at_every_fit_but_for_the_pinned(tmp_path, monkeypatch):
    lines = f"import torch; {UNSTEADY}; torch.backends.mkldnn.enabled = False; from {__name__} import Convolution"
    (tmp_path / "flagged.py").write_text(lines)
    monkeypatch.syspath_prepend(tmp_path)
    probe = {"model.options.probe": f"{STEADINESS}, torch.backends.mkldnn.enabled"}
    for name in ("first", "second"):
        settings = SETTINGS | probe | {"model.options.expected": "(False, False, False)"}
        cm6.fit("flagged:Convolution", ROWS, tmp_path / name, settings)
        assert torch.backends.mkldnn.enabled


def test_a_resume_that_a_flag_has_changed_names_it(tmp_path, monkeypatch):
    def forward(task, batch):  # It stands for a kernel that rounds otherwise, which no CPU is sure to have.
        return task.net(batch).square() * (1 + 1e-3 * (torch.backends.cuda.matmul.fp32_precision == "tf32"))

    monkeypatch.setattr(Convolution, "forward", forward)
    with flags.kept_flags():
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        fit(tmp_path, {"run.stop_after_step": 2})
    with pytest.raises(cm6.UserError, match=r"torch\.backends\.cuda\.matmul\.fp32_precision is tf32 in the run"):
        fit(tmp_path)


def test_a_flag_that_an_older_checkpoint_lacks_is_no_known_difference():
    then, now = {"NumPy": "1"}, {"NumPy": "2", "torch.backends.cudnn.enabled": "True"}
    assert known_differences({}, then, {}, now) == "What is known to differ: NumPy is 1 in the run and 2 now"


def test_blame_takes_the_newer_flags(tmp_path):
    class Plain(Convolution):
        def forward(self, batch):
            return super().forward(batch["x"])

    torch.backends.cudnn.conv.fp32_precision = "ieee"
    rows = torch.stack(ROWS).numpy()
    cm6.prepare_arrays({"x": rows[:12]}, tmp_path / "data", validation={"x": rows[12:]})
    assert len(cm6.fit(Plain, tmp_path / "data", tmp_path / "run", SETTINGS).blame(check=0)["forecast"]) == 12


def test_another_default_device_is_refused_and_inference_mode_is_left(tmp_path):
    with torch.device("meta"), pytest.raises(cm6.UserError, match="set_default_device"):
        fit(tmp_path)
    with torch.inference_mode():
        assert fit(tmp_path).results["steps"] == 4


@pytest.mark.parametrize(
    ("line", "capability", "expected"),
    [
        ("", (9, 0), {"TF32": ["convolutions", "RNNs"]}),
        ("", (7, 5), {}),
        ("torch.backends.cudnn.allow_tf32 = False", (9, 0), {}),
        ("torch.backends.cudnn.enabled = False", (9, 0), {}),
        ("torch.set_float32_matmul_precision('high')", (8, 0), {"TF32": ["matrix products", "convolutions", "RNNs"]}),
    ],
)
def test_tf32_is_named_where_a_gpu_may_use_it(line, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    exec(line)
    gpu = torch.device("cuda", 0)
    assert flags.shortened_fp32(nn.Sequential(nn.Conv2d(1, 1, 1), nn.GRU(1, 1)), gpu) == expected
    assert flags.shortened_fp32(nn.Linear(1, 1), gpu) == ({"TF32": ["matrix products"]} if "high" in line else {})


@pytest.mark.parametrize("device", DEVICES)
def test_the_log_names_a_shorter_format_whenever_a_product_is_rounded(device, tmp_path, capsys):
    a = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(device)
    for precision in ("highest", "medium"):
        torch.set_float32_matmul_precision(precision)
        is_rounded = bool((a @ a - a.double() @ a.double()).abs().max() > 1e-3)
        fit(tmp_path / precision, {"run.device": device})
        assert bool(re.search(r"in fp32, with \w+ for matrix products", capsys.readouterr().out)) == is_rounded


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it runs no eager operation on Triton")
def test_no_eager_operation_runs_on_triton(tmp_path):
    torch.backends.python_native.triton.enabled = True  # An earlier launch in this process may have turned it off.
    fit(tmp_path, probe="torch.backends.python_native.triton.enabled", expected="False")
    assert torch.backends.python_native.triton.enabled


@pytest.mark.cuda
def test_the_board_model_trains_on_a_gpu_with_no_c_compiler(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "/bin/false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    arguments = run.arguments("run.device=cuda", "train.compile=false", "train.max_steps=2")
    subprocess.run([sys.executable, "-m", "cm6.train", *arguments], check=True)
    assert run.state == ("finished", 2)
