"""A script goes on after `cm6.fit` only with the model that it asked for."""

import os
import signal

import pytest

import cm6
from benchmarks.warm import WarmJob
from tests.api.lines import SETTINGS, Line, Rows, some_rows

SCRIPT = """
import os, pathlib, signal, sys
import cm6
from tests.api.lines import SETTINGS, Line, Rows, some_rows

folder, how = pathlib.Path(sys.argv[1]), sys.argv[2]

class Paused(Line):
    def after_step(self, step):
        if step == 3 and os.environ["RANK"] == "1":
            (folder / "stop").touch() if how == "file" else os.kill(os.getpid(), signal.Signals[how])

cm6.fit(Paused, Rows(some_rows()), folder, SETTINGS, passes=9)
print("the final model")
"""


@pytest.mark.parametrize("how", ["file", "SIGTERM"])
def test_a_pause_from_outside_ends_the_script_on_every_rank_with_status_0(tmp_path, how):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with WarmJob([tmp_path / "run", how], script=script) as job:
        assert job.wait() == 0, job.output
        assert "(paused)" in job.output
        assert "Traceback" not in job.output
        assert "the final model" not in job.output


def fit_with_signal(folder, number, step=3):
    class Signalling(Line):
        def after_step(self, now):
            if now == step:
                os.kill(os.getpid(), number)

    return cm6.fit(Signalling, Rows(some_rows(48)), folder, SETTINGS)


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def test_ctrl_c_saves_and_can_be_caught_and_otherwise_exits_with_status_0(tmp_path, handle):
    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_with_signal(tmp_path, signal.SIGINT)
    assert (isinstance(caught.value, SystemExit), caught.value.code) == (True, 0)
    assert (cm6.Run(tmp_path).status["state"], cm6.Run(tmp_path).steps) == ("paused", [0, 4])


def test_the_scripts_own_handler_runs_after_the_save_and_then_the_script_ends(tmp_path, handle):
    states = []
    handle(signal.SIGUSR1, lambda *_: states.append(cm6.Run(tmp_path).status["state"]))
    with pytest.raises(SystemExit) as caught:
        fit_with_signal(tmp_path, signal.SIGUSR1)
    assert (states, caught.value.code) == (["paused"], 0)


def test_a_signal_in_the_last_step_reaches_the_script_with_the_finished_run(tmp_path, handle):
    received = []
    handle(signal.SIGUSR1, lambda number, _: received.append(number))
    assert fit_with_signal(tmp_path, signal.SIGUSR1, step=6).status["state"] == "finished"
    assert received == [signal.SIGUSR1]
