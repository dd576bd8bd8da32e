"""cm6 changes no file that isn't its own, keeps what it has promised to, and runs no code that lies in a folder."""

import os
import resource
import shutil
import subprocess
import sys

import pytest
from torch.utils.tensorboard import SummaryWriter

from benchmarks.job import CHECKOUT
from cm6.config.loading import read_request
from cm6.errors import UserError
from cm6.run.launch import launch
from tests.harness import STEPS, Run, contents
from tests.text.corpora import jsonl, saved_tokenizer, some_documents


def log_to(folder):
    with SummaryWriter(folder) as writer:
        for step in range(30):
            writer.add_scalar("theirs", step, step)
    return contents(folder)


THEIRS = (
    "status.json",
    "identity.json",
    "config.yaml",
    "best.pt",
    "final_state.npz",
    "stop",
    "without.txt",
    "tensorboard",
)


@pytest.mark.parametrize("name", THEIRS)
def test_another_programs_folder_is_refused_where_a_run_would_change_a_file_in_it(run, name):
    run.path.mkdir()
    log_to(run.path / name) if name == "tensorboard" else (run.path / name).write_text('{"state": "theirs"}')
    before = contents(run.path)
    with pytest.raises(UserError, match=f"is not a cm6 run folder, and the run would overwrite or change .*{name}"):
        run.train()
    assert contents(run.path) == before


def test_other_files_and_a_users_own_log_beside_the_runs_stay_as_they_are(light):
    (light.path / "checkpoints").mkdir(parents=True)
    for name in ("notes.txt", ".download.partial", "checkpoints/last.ckpt"):
        (light.path / name).write_text("mine")
    before = contents(light.path)
    light.train("run.stop_after_step=3")
    ours = contents(light.tensorboard)
    before |= {f"tensorboard/{name}": log for name, log in log_to(light.tensorboard).items() if name not in ours}
    assert len(before) == 4
    assert before.items() <= contents(light.train().path).items()


@pytest.mark.parametrize(
    "later", [(), ("run.keep_every=", "run.keep_steps=", "run.keep_best=false"), ("run.keep_every=11",)]
)
def test_what_was_kept_for_good_stays_whatever_a_later_launch_says(light, later):
    light.train(
        "run.keep_every=4", "run.keep_steps=1", "run.keep_best=true", "run.validate_every=7", "run.stop_after_step=9"
    )
    light.train("run.keep_last=1", "run.stop_after_step=13", *later).train("run.keep_last=1")
    assert {0, 1, 4, 8, STEPS} <= set(light.checkpoint_steps())
    assert light.best.exists()


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_runs_config_carries_on_the_run_that_it_lies_in(light, light_reference, tmp_path, move):
    light.train("run.stop_after_step=3")
    new = Run(move(light.path, tmp_path / "new"), light.data)
    launch(read_request(new.config))
    assert new.result == light_reference.result
    assert not light.results.exists()


def command(*arguments, cwd, module=False, **options):
    start = ["-m", "cm6"] if module else ["-P", "-c", "import sys, cm6.cli; sys.exit(cm6.cli.main())"]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "PYTHONDONTWRITEBYTECODE": "1"}
    line = [sys.executable, *start, *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(("name", "module"), [("verify", False), ("replay", True)])
def test_no_code_in_the_working_folder_runs(reference, tmp_path, name, module):
    folder = shutil.copytree(reference.path, tmp_path / "run")
    for optional in ("tabulate", "dill", "optree", "triton", "opt_einsum"):
        (folder / f"{optional}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise ImportError\n")
    assert "PASS" in command(name, ".", cwd=folder, module=module).stdout
    assert not (tmp_path / "ran").exists()


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


LEVELS = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 20)}]" for n in range(8))
ALIASES = "model:\n  options:\n    " + "\n    ".join(LEVELS)
ABSURD = {
    "aliases": ("config.yaml", ALIASES, "more than 100,000 values"),
    "a circle": ("config.yaml", "model: &a {options: {x: *a}}", "nested more than"),
    "deep YAML": ("config.yaml", "[" * 5000 + "]" * 5000, "nested more than"),
    "long YAML": ("config.yaml", "# remark\n" * 200_000, "too large for a file of settings"),
    "deep JSON": ("identity.json", "[" * 5000 + "]" * 5000, "nested too deeply"),
}


@pytest.mark.parametrize("kind", ABSURD)
def test_absurd_input_is_refused_within_ten_seconds_and_two_gigabytes(reference, tmp_path, kind):
    name, content, message = ABSURD[kind]
    (shutil.copytree(reference.path, tmp_path / "run") / name).write_text(content)
    lines = [("trace", "run", "--step=1"), ("mix", f"run/{name}", "--dry-run")]
    for line in lines[: 1 + name.endswith("yaml")]:
        done = command(*line, cwd=tmp_path, preexec_fn=capped)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_an_absurd_setting_is_refused_too():
    with pytest.raises(UserError, match="nested more than"):
        read_request(None, ["model.options.x=" + "[" * 5000])
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(UserError, match=r"model\.options\.x can't be"):
        read_request(None, values={"model.options.x": deep})


@pytest.mark.parametrize("name", ["mix", "branch", "export", "prepare text"])
def test_a_failed_write_names_its_file_and_leaves_nothing(monkeypatch, reference, cm6, tmp_path, name):
    (tmp_path / "mix.yaml").write_text(f"stages:\n  - parts:\n      {reference.data}: {{passes: 9}}\n")
    (tmp_path / "in.jsonl").write_text(jsonl(some_documents(900)))
    arguments = {
        "mix": [tmp_path / "mix.yaml"],
        "prepare text": [
            tmp_path / "in.jsonl",
            "--tokenizer",
            saved_tokenizer(tmp_path),
            "--block-size=8",
            "--workers=1",
        ],
    }.get(name, [reference.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep a .pyc that the limit has cut short.
    before, limits = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))  # Python ignores SIGXFSZ.
    try:
        message = cm6(*name.split(), *arguments, "--out", tmp_path / "out", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"cm6: error: {tmp_path / 'out'}/")
    assert message.endswith(": File too large.\n")
    assert set(tmp_path.iterdir()) == before
