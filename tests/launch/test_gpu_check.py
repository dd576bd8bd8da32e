"""The GPU check's own workings, on the CPU and at a small size."""

import subprocess
import sys
import time

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.job import CHECKOUT, is_alive, wait_for


def test_the_report_grows_part_by_part_past_a_failure_until_the_time_is_up(tmp_path):
    def report():
        return [" ".join(line.split()) for line in (tmp_path / "report.txt").read_text().splitlines()]

    def hang(visit):
        assert "first PASS 0 s fine" in report()
        visit.deadline = time.monotonic() + 3
        visit.python("-u", "-c", "import os, time; print(os.getpid()); time.sleep(600)")

    parts = {"first": lambda visit: "fine", "second": lambda visit: visit.python("-c", "1 / 0"), "third": hang}
    assert not gpu_check.check(parts | {"fourth": lambda visit: "late"}, tmp_path, seconds=60)
    verdicts = ["second FAIL", "third OUT OF TIME", "fourth NOT REACHED"]
    assert [line[: len(verdict)] for line, verdict in zip(report()[3:], verdicts, strict=True)] == verdicts
    assert "ZeroDivisionError" in (tmp_path / "second.log").read_text()
    wait_for(lambda: not is_alive(int((tmp_path / "third.log").read_text())), "the part to be killed", seconds=10)


def test_the_commands_run_beside_the_parts_before_them(tmp_path):
    begun = []
    parts = {"first": lambda visit: wait_for(lambda: begun, "the commands", seconds=10)[0]}
    parts["every command and example"] = lambda visit: begun.append("together") or "9 PASS"
    assert gpu_check.check(parts, tmp_path, seconds=60)
    assert "9 PASS" in (tmp_path / "report.txt").read_text()
    assert "every command and example" in gpu_check.parts(1)


def test_runs_that_differ_fail_it(new_light, light_reference, tmp_path):
    (tmp_path / "first").symlink_to(light_reference.path)
    visit = gpu_check.Visit(tmp_path, (), 0, tmp_path)
    assert visit.same_as_first(new_light().train().path.name) == "byte-identical"
    with pytest.raises(gpu_check.Failed, match=r"train\.seed"):
        visit.same_as_first(new_light("train.seed=1").train().path.name)


@pytest.mark.slow
def test_it_leaves_runs_that_another_processor_verifies(tmp_path, monkeypatch):
    """Here, the other processor is this one with its plainest kernels."""
    other = 'import os; os.environ["ATEN_CPU_CAPABILITY"] = "default"\n'
    monkeypatch.setattr(gpu_check, "_WITHOUT_A_GPU", other + gpu_check._WITHOUT_A_GPU)
    name = "small runs that a CPU verifies"
    assert gpu_check.check({name: gpu_check.parts(1)[name]}, tmp_path, seconds=200)
    assert sorted(path.name for path in (tmp_path / "for-a-cpu").iterdir()) == ["bf16", "data", "fp32"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    script = CHECKOUT / "launch/gpu-check.sh"
    done = subprocess.run(["env", f"PYTHON={sys.executable}", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "sees no GPU" in done.stderr) == (2, True)
