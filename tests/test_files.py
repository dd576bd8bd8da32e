"""Folders that appear whole: after a kill, on a mount point, and without locks."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from cm6.errors import UserError
from cm6.files import atomic_folder
from tests.harness import Run


def write(folder):
    with atomic_folder(folder) as partial:
        (partial / "file").touch()


def kill_while_writing(folder):
    code = "from cm6.files import *\nwith atomic_folder(Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, folder]).returncode == -signal.SIGKILL


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_what_a_kill_left_is_named_by_a_neighbour_and_removed_by_the_same_command(tmp_path, capsys):
    kill_while_writing(tmp_path / "out [1].x")
    (partial,) = tmp_path.glob(".*.partial")
    write(tmp_path / "other")
    assert f"{partial} is unfinished" in capsys.readouterr().err
    write(tmp_path / "out [1].x")
    assert names(tmp_path) == ["other", "out [1].x"]


def test_a_folder_that_is_still_being_written_stays(tmp_path, capsys):
    with atomic_folder(tmp_path / "out", same=lambda *_: True) as partial:
        write(tmp_path / "out")
        assert partial.is_dir()
    assert (names(tmp_path), capsys.readouterr().err) == (["out"], "")


@pytest.mark.parametrize("mount", ["-t tmpfs tmpfs", '--bind "$OUT"'])
def test_an_empty_mount_point_is_refused_with_a_folder_that_works(tmp_path, mount):
    (out := tmp_path / "a disk").mkdir()
    private, mount = ["unshare", "--map-root-user", "--mount", "bash", "-c"], f'mount {mount} "$OUT"'
    environment = os.environ | {"OUT": str(out)}
    if subprocess.run([*private, mount], env=environment).returncode:
        pytest.skip("needs a mount namespace")
    script = f'{mount}; "$@" "$OUT"; "$@" "$OUT/out"'
    np.savez(tmp_path / "rows.npz", x=np.arange(3))
    command = [sys.executable, "-m", "cm6", "prepare", "arrays", tmp_path / "rows.npz", "--out"]
    done = subprocess.run([*private, script, "-", *command], env=environment, capture_output=True, text=True)
    assert (
        done.stderr == f"cm6: error: {out} is a mount point, which a finished folder can't replace. Choose {out}/out.\n"
    )
    assert done.returncode == 0


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_launch_says_what_to_do_and_the_rest_works(reference, tmp_path, monkeypatch, cm6, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    for settings in ((), (f"run.stage_dir={tmp_path / 'stage'}",)):
        with pytest.raises(UserError, match=r"without flock.*Choose a folder on another"):
            Run(tmp_path / "run", reference.data).train(*settings)
    write(tmp_path / "out")
    assert not reference.is_live()
