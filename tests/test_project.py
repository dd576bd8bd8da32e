"""The shape of the package, and that it works once installed."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.job import CHECKOUT, wait_for
from benchmarks.warm import WarmJob
from cm6.report.compare import compare
from cm6.store.folder import RunFolder

SOURCES = "cm6", "configs", "pyproject.toml", "README.md"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cm6"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_audit_shares_no_logic_with_the_builder():
    sources = [
        path
        for pattern in ("audit/*.py", "chess/audit/*.py", "text/audit.py")
        for path in CHECKOUT.glob(f"cm6/{pattern}")
    ]
    names = {name for path in sources for name in imports(path)}
    allowed = "audit", "chess.audit", "builtin", "data.manifest", "errors", "files", "parallel", "tables", "types"
    allowed = tuple(f"cm6.{name}" for name in allowed)
    assert {name for name in names if not name.startswith(allowed)} == set()


def test_the_engine_knows_no_chess():
    apart = "chess", "text", "builtin.py", "upgrades.py"
    files = [path for path in CHECKOUT.glob("cm6/**/*.py") if path.relative_to(CHECKOUT).parts[1] not in apart]
    assert len(files) > 50
    assert [path.name for path in files if re.search("(?i)chess|theory", path.read_text())] == []


def without(libraries, module, *arguments):
    code = f"import sys; sys.modules |= dict.fromkeys({libraries}); from {module} import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_preparing_and_inspecting_need_no_torch(games, reference, tmp_path):
    for arguments in (
        ["prepare", "chess", "--source0", games / "games.pgn", "--out", tmp_path / "data"],
        ["inspect", tmp_path / "data"],
        ["trace", reference.path, "--step", "3"],
        ["compare", reference.path, reference.path],
    ):
        done = without(["torch"], "cm6.cli", *arguments)
        assert done.returncode == 0, done.stderr
    assert "ModuleNotFoundError" in without(["torch"], "cm6.cli", "replay", reference.path).stderr


def test_training_needs_no_chess_library(run):
    done = without(["chess", "numba"], "cm6.train", *run.arguments())
    assert done.returncode == 0, done.stderr


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(form, folder):
    """Return the bin folder of a new environment. It borrows this one's libraries, but not the editable cm6."""
    source, prefix = folder / "source", folder / "venv"
    shutil.copytree(
        CHECKOUT,
        source,
        symlinks=True,
        ignore=lambda at, names: [name for name in names if Path(at) == CHECKOUT and name not in SOURCES],
    )
    venv.create(prefix)
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, offline = prefix / "bin/python", ("--no-deps", "--no-build-isolation", "--no-index")
    if form == "wheel":
        call(python, "-m", "pip", "wheel", *offline, source, cwd=folder)
        package = next(folder.glob("*.whl"))
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test commit --no-gpg-sign -m test"):
            call("git", *words.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    call(python, "-m", "pip", "install", "--ignore-installed", "--no-compile", *offline, package, cwd=folder)
    shutil.rmtree(source)
    assert call(python, "-c", "import cm6; print(cm6.__file__)", cwd=folder).startswith(str(prefix))
    return prefix / "bin"


def test_installed_from_git_it_trains_a_shipped_config_outside_the_checkout(data, tmp_path):
    programs = install("git", tmp_path)
    call(programs / "python", "-m", "cm6.train", "--config=tiny", "--data", data, cwd=tmp_path)
    assert "finished" in call(programs / "cm6", "inspect", "runs/tiny", "--html", cwd=tmp_path)


def test_from_a_wheel_the_digits_example_learns_and_is_exact_through_a_pause_on_other_processes(tmp_path, monkeypatch):
    python, script = install("wheel", tmp_path) / "python", shutil.copy(CHECKOUT / "examples/digits.py", tmp_path)
    call(python, script, cwd=tmp_path)
    run = RunFolder(tmp_path / "runs/digits")
    straight = RunFolder(run.path.rename(tmp_path / "straight"))
    assert straight.read_results()["metrics"]["validation"]["all"]["accuracy"] >= 0.95

    monkeypatch.chdir(tmp_path)
    with WarmJob([], script=Path(script)) as job:
        wait_for(lambda: run.losses.exists() and run.losses.stat().st_size > 70_000, "most of the steps")
        run.stop_file.touch()
        assert job.wait() == 0, job.output
    with WarmJob([], script=Path(script), processes=4) as job:
        assert job.wait() == 0, job.output
        assert "Resuming after step" in job.output
    assert compare(straight.path, run.path)["status"] == "PASS"
