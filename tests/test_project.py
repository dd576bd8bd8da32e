"""The shape of the package, and that it works once installed."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from benchmarks.job import CHECKOUT

# A module may import from its own stage and from those before it.
FLOW = [
    *("__init__", "errors", "rows", "context", "files", "hashing", "parallel", "tables", "torch_private", "config"),
    *(
        "readers",
        "curriculum",
        "audit",
        "prepare",
        "feed",
        "model",
        "step",
        "run",
        "train",
        "play",
        "evaluate",
        "report",
        "cli",
        "__main__",
    ),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cm6"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_flow_of_data():
    for path in (CHECKOUT / "cm6").rglob("*.py"):
        stage = path.relative_to(CHECKOUT / "cm6").parts[0].removesuffix(".py")
        for name in set(imports(path)) - {"cm6.__version__"}:
            assert FLOW.index(name.split(".")[1]) <= FLOW.index(stage), f"{path} imports {name}"


def test_the_audit_shares_no_logic_with_the_builder():
    names = {name for path in (CHECKOUT / "cm6/audit").glob("*.py") for name in imports(path)}
    allowed = ("cm6.audit.", "cm6.curriculum.manifest.", "cm6.files.", "cm6.parallel.", "cm6.rows.Array")
    assert {name for name in names if not name.startswith(allowed)} == set()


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
    done = without(["chess", "zstandard"], "cm6.train", *run.arguments())
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_package_prepares_and_trains_outside_the_checkout(tmp_path, form):
    """The new environment borrows this one's libraries through a path file, which leaves out the editable cm6."""
    source, work, prefix = tmp_path / "source", tmp_path / "work", tmp_path / "venv"
    shutil.copytree(CHECKOUT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "data", "runs", "build"))
    work.mkdir()
    venv.create(prefix)
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = prefix / "bin/python"

    def call(*command, cwd=work):
        done = subprocess.run(command, cwd=cwd, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    offline = "--no-deps", "--no-build-isolation", "--no-index"
    if form == "wheel":
        call(python, "-m", "pip", "wheel", *offline, source)
        package = next(work.glob("*.whl"))
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test commit --no-gpg-sign -m test"):
            call("git", *words.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    call(python, "-m", "pip", "install", "--ignore-installed", *offline, package)
    shutil.rmtree(source)

    assert call(python, "-c", "import cm6; print(cm6.__file__)").startswith(str(prefix))
    call(prefix / "bin/cm6", "generate", "--games", "10", "--out", "games")
    call(prefix / "bin/cm6", "prepare", "chess", "--source0", "games", "--out", "data/chess")
    call(
        python, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m", "cm6.train", "--config=tiny"
    )
    assert "finished" in call(prefix / "bin/cm6", "inspect", "runs/tiny")
