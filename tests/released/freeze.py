"""Has a release of cm6 write curricula, runs and an export, and packs them for the tests of every later commit.

    python tests/released/freeze.py COMMIT

writes COMMIT.tar.xz beside this file. An archive that is in git is never written again. This file imports cm6 only
in the process that has the release on its path, and uses nothing of it but its two command lines.
"""

import contextlib
import io
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

PAUSE = 4

CURRICULA = {
    "chess": "chess --source0 in/games/games.pgn --book in/games/book.tsv --max-states 200 --validation-share 0.3 "
    "--validation-states 20",
    "rows": "rows in/rows.npz --theory-layout spread --shuffle full",
    "composite": "rows in/rows.npz --composite-schedule in/order.bin",
    "text": "tokens in/rhyme.txt --block-size 8 --stride 3",
    "tokens": "tokens in/tokens --block-size 8",
}

SMALL = "model.width=8 model.heads=2 model.layers=1 train.micro_batch=4 train.max_steps=8 run.device=cpu"
# Each run's shipped config, curriculum and settings. The precision is named, since `auto` depends on the CPU.
RUNS = {
    "tiny": ("tiny", "chess", "train.precision=fp32 train.lanes=4"),
    "cpu": ("cpu", "chess", "train.precision=fp32 train.init_from=finished/tiny model.mlp_ratio=4"),
    "looped": ("looped", "chess", "train.precision=bf16"),
    "two-gpu": ("two-gpu", "chess", "train.precision=fp32 train.compile=false"),
    "rows": ("causal", "rows", "train.precision=fp32 train.optimizer=adamw model.attention=sdpa"),
    "composite": ("causal", "composite", "train.precision=fp32 train.split=strided train.tail=drop"),
    "text": ("text", "text", "train.precision=fp32 train.decay=cosine"),
    "tokens": ("text", "tokens", "train.precision=bf16"),
}

# Commands of the manual. Their answers are kept.
QUESTIONS = [
    *(f"inspect data/{name}" for name in CURRICULA),
    *(f"audit data/{name}" for name in CURRICULA),
    *(f"inspect finished/{name} --data data/{data}" for name, (_, data, _) in RUNS.items()),
    *(f"trace paused/{name} --step 3 --data data/{data}" for name, (_, data, _) in RUNS.items()),
    "inspect paused/tiny --data data/chess",
    "trace finished/tiny --state 7 --data data/chess",
    "trace finished/tiny --games in/games/games.pgn --data data/chess",
    "compare finished/tiny finished/tiny",
    "eval finished/tiny --data data/chess",
    "eval finished/looped --loops 2 --data data/chess",
    "eval paused/tiny/checkpoints/step-00000004.pt --data data/chess",
    "eval export --data data/chess",
    "sample finished/text --prompt one --tokens 20 --temperature 0",
    "sample finished/tokens --prompt 3 --tokens 20 --temperature 0",
]


def training_arguments(name, folder):
    config, data, settings = RUNS[name]
    overrides = [f"--set={setting}" for setting in f"{SMALL} {settings}".split()]
    return ["--config", config, "--data", f"data/{data}", "--run-dir", str(folder), *overrides]


def check_out(commit, folder):
    """The release's files, from this checkout's history."""
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def write_with(release, folder):
    """Have the cm6 in the folder `release` fill `folder`."""
    folder.mkdir()
    environment = os.environ | {"PYTHONPATH": str(release)}
    subprocess.run([sys.executable, __file__, "--here", release], cwd=folder, env=environment, check=True)
    return folder


def _write_inputs():
    rng, ids = np.random.default_rng(0), np.arange(60)
    kind = np.where(ids % 10 >= 8, 1 + ids % 2, 0)
    offsets = np.concatenate([[0], np.cumsum(np.where(kind, 1 + ids % 3, 1))])
    ties = rng.integers((0, 0, 64), (64, 64, 69), (offsets[-1], 3))
    y = ties[offsets[:-1]]
    x = np.column_stack([rng.integers(0, 80, (60, 120)), y[:, :2]])
    labels = {"source": ids % 2, "phase": ids % 3, "kind": kind}
    np.savez_compressed("in/rows.npz", x=x, y=y, offsets=offsets, ties=ties, val_x=x[:9], val_y=y[:9], **labels)
    entries = [(0, source, row, 0) for source in range(2) for row in range(24)]
    entries += [(1, 1, row, showing) for row in range(6) for showing in range(3)]
    random.Random(0).shuffle(entries)
    Path("in/order.bin").write_bytes(b"".join(struct.pack("<BBIB", *entry) for entry in entries))
    Path("in/rhyme.txt").write_text("one two, buckle my shoe;\nthree four, knock at the door.\n" * 8)
    Path("in/tokens").mkdir()
    for name, size in (("train", 700), ("val", 60)):
        rng.integers(0, 40, size).astype("<u2").tofile(f"in/tokens/{name}.bin")


def _write_here(release):
    import cm6.cli
    import cm6.train

    def call(main, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main(arguments) == 0, arguments
        return output.getvalue()

    assert Path(cm6.__file__).is_relative_to(release)
    call(cm6.cli.main, "generate", "--games=16", "--out=in/games")
    _write_inputs()
    for name, command in CURRICULA.items():
        call(cm6.cli.main, "prepare", *command.split(), f"--out=data/{name}")
    for name in RUNS:
        call(cm6.train.main, *training_arguments(name, f"finished/{name}"))
        call(cm6.train.main, *training_arguments(name, f"paused/{name}"), f"--set=run.stop_after_step={PAUSE}")
        assert json.loads(Path("paused", name, "status.json").read_text())["state"] == "paused"
    call(cm6.cli.main, "export", "finished/tiny", "--out=export")
    answers = {question: json.loads(call(cm6.cli.main, *question.split(), "--json")) for question in QUESTIONS}
    Path("answers.json").write_text(json.dumps(answers))
    shutil.copytree(Path(release, "configs"), "configs")


def _freeze(commit):
    with tempfile.TemporaryDirectory(prefix="cm6-") as scratch:
        folder = write_with(check_out(commit, Path(scratch, "source")), Path(scratch, "files"))
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz"), "x:xz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    _write_here(sys.argv[2]) if sys.argv[1] == "--here" else _freeze(sys.argv[1])
