"""The shape of the package, and that it works once installed."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.job import CHECKOUT, wait_for
from benchmarks.warm import WarmJob
from cm6.report.compare import compare
from cm6.store.folder import RunFolder

SOURCES = "cm6", "configs", "pyproject.toml", "README.md"
CHESS_LIBRARIES = "chess", "llvmlite", "numba"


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
    done = without(CHESS_LIBRARIES, "cm6.train", *run.arguments())
    assert done.returncode == 0, done.stderr


# Runs each command that it is given as JSON, and prints its exit status and standard error.
EACH_COMMAND = """
import contextlib, io, json, sys
sys.modules |= dict.fromkeys(json.loads(sys.argv[1]))
from cm6.cli import main
for arguments in json.loads(sys.argv[2]):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(arguments)
    print(json.dumps([status, errors.getvalue()]))
"""


def test_without_the_chess_extra_a_command_works_or_says_in_one_line_what_to_install(games, data, reference, tmp_path):
    run, pgn, manifest = reference.path, games / "games.pgn", (data / "manifest.json").read_bytes()
    working = [["inspect", data], ["compare", run, run], ["export", run, "--out", "exported"]]
    refused = [
        ["generate", "--out", "new"],
        ["prepare", "chess", "--source0", pgn, "--out", "new"],
        ["prepare", "chess", "--source0", pgn, "--dry-run"],
        ["audit", data],
        ["verify", run],
        ["inspect", run],
        ["inspect", run, "--html"],
        ["trace", run, "--step", "3"],
        ["trace", run, "--games", pgn],
        ["eval", run],
        ["blame", run, "--games", pgn],
        ["export", run, "--onnx", "--out", "new"],
        ["uci", run],
    ]
    given = json.dumps(CHESS_LIBRARIES), json.dumps(working + refused, default=str)
    code = f"import sys; sys.path.insert(0, {str(CHECKOUT)!r})" + EACH_COMMAND
    answers = [json.loads(line) for line in call(sys.executable, "-c", code, *given, cwd=tmp_path).splitlines()]
    advice = r"cm6: error: This needs \w+, from the extra cm6\[chess\]\. .* pip install '\.\[chess\]'\n"
    for command, (status, errors) in zip(working + refused, answers, strict=True):
        assert status == (0 if command in working else 2), (command, errors)
        assert command in working or re.fullmatch(advice, errors), (command, errors)
    assert (data / "manifest.json").read_bytes() == manifest
    assert [path.name for path in tmp_path.iterdir()] == ["exported"]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def borrow_libraries(folder, left_out):
    """Link to each library of this environment but those that are left out."""
    folder.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.partition("-")[0] not in left_out:
            (folder / path.name).symlink_to(path)
    return folder


def required_without_extras(distribution):
    """The names of all that pip would install with it, directly or through another library."""
    names, waiting = set(), [distribution]
    while waiting:
        for required in map(Requirement, waiting.pop().requires or ()):
            if required.name not in names and (not required.marker or required.marker.evaluate({"extra": ""})):
                names.add(required.name)
                waiting += Distribution.discover(name=required.name)
    return names


def install(form, folder, left_out=()):
    """Return the bin folder of a new environment. It borrows this one's libraries, but not the editable cm6."""
    source, prefix = folder / "source", folder / "venv"
    shutil.copytree(
        CHECKOUT,
        source,
        symlinks=True,
        ignore=lambda at, names: [name for name in names if Path(at) == CHECKOUT and name not in SOURCES],
    )
    venv.create(prefix)
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        str(borrow_libraries(folder / "libraries", left_out))
    )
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


@pytest.mark.slow
def test_installed_from_git_it_trains_a_shipped_config_outside_the_checkout(data, tmp_path):
    programs = install("git", tmp_path)
    call(programs / "python", "-m", "cm6.train", "--config=tiny", "--data", data, cwd=tmp_path)
    assert "finished" in call(programs / "cm6", "inspect", "runs/tiny", "--html", cwd=tmp_path)
    call(programs / "cm6", "sbatch", cwd=tmp_path)
    assert (tmp_path / "train.sbatch").read_text() == (CHECKOUT / "launch/train.sbatch").read_text()


@pytest.mark.slow
def test_from_a_wheel_the_digits_example_learns_and_is_exact_through_a_pause_on_other_processes(tmp_path, monkeypatch):
    python = install("wheel", tmp_path, left_out=CHESS_LIBRARIES) / "python"
    script = shutil.copy(CHECKOUT / "examples/digits.py", tmp_path)
    required = required_without_extras(Distribution.at(next(tmp_path.glob("venv/lib/*/site-packages/cm6-*"))))
    assert {"torch", "sympy"} <= required
    assert required.isdisjoint(CHESS_LIBRARIES)
    found = f"from importlib.util import find_spec; print([name for name in {CHESS_LIBRARIES} if find_spec(name)])"
    assert call(python, "-c", found, cwd=tmp_path) == "[]\n"
    assert "prepare" in call(python.with_name("cm6"), "--help", cwd=tmp_path)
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
