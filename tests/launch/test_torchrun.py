"""The torchrun that the batch script starts, without SLURM."""

import subprocess
import sys

import pytest

from tests.harness import two_nodes

# It takes as many seconds to end as its argument says.
WORKER = """
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("log level", os.environ.get("TORCH_CPP_LOG_LEVEL"), flush=True)
signal.sigtimedwait([signal.SIGTERM], 60)
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_node_that_stops_after_the_first_has_gone_says_nothing(tmp_path, monkeypatch):
    """Its heartbeat then finds the connection closed."""
    monkeypatch.delenv("TORCH_CPP_LOG_LEVEL", raising=False)
    (worker := tmp_path / "worker.py").write_text(WORKER)
    torchrun = [sys.executable, "-m", "cm6.slurm.torchrun", *two_nodes()]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--rdzv-conf=is_host={is_host},keep_alive_interval=1", worker, seconds],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for is_host, seconds in [(True, "0"), (False, "5")]
    ]
    try:
        first_lines = [node.stdout.readline() for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.communicate(timeout=60)[0] for node in nodes] == ["", ""]
    assert [node.returncode for node in nodes] == [143, 143]
    assert first_lines == ["log level None\n"] * 2  # The workers keep torch's warnings.
