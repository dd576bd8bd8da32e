"""Under torchrun and through a real kill, `diagnose` and `effect` give the answer of one unbroken process."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.warm import WarmJob
from cm6.cli import main
from tests.harness import slow
from tests.reruns.killing import kill_if_asked
from tests.reruns.spiking import planted_rows, trained


def on_two(*arguments, **environment):
    with WarmJob(list(map(str, arguments)), script=Path(__file__), environment=environment) as job:
        return job.wait(), job.output


@pytest.mark.parametrize(("command", "is_sharded", "kill_at"), [slow("diagnose", True, 90), ("effect", False, 70)])
def test_killed_on_two_processes_it_carries_on_to_the_answer_of_one(cm6, tmp_path, command, is_sharded, kill_at):
    rows, ids = planted_rows()
    run = trained(tmp_path, rows, {"train.shard": is_sharded})
    np.savetxt(tmp_path / "ids.txt", ids, "%d")
    np.savez(tmp_path / "rows.npz", **{name: array[-50:] for name, array in rows.items()})
    asked = "--without", tmp_path / "ids.txt", "--rows", tmp_path / "rows.npz", "--placebos=3"
    flags = "--trust-code", "--json", *(asked if command == "effect" else ())
    expected = cm6(command, shutil.copytree(run, tmp_path / "alone"), *flags)
    assert expected["states"] == ids if command == "diagnose" else expected["target"]["change"] < -0.3

    assert on_two(command, run, *flags, KILL_AT=str(kill_at))[0] != 0
    assert list(run.glob(f"{command}/answers/*"))
    status, output = on_two(command, run, *flags)
    assert (status, output.count('"verdict"')) == (0, 1), output
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
    assert command == "effect" or 0 < report["steps_taken"] < expected["steps_taken"] - 30
    assert report | (ignored := dict.fromkeys(["path", "parent", "steps_taken"])) == expected | ignored
    assert not list(run.glob(f"{command}/unfinished-*"))


if __name__ == "__main__":
    kill_if_asked()
    sys.exit(main(sys.argv[1:]))
