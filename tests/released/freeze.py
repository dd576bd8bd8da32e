"""Has a release of cm6 write curricula, runs and an export, and packs them for the tests of every later commit.

    python tests/released/freeze.py COMMIT

writes COMMIT.tar.xz beside this file. An archive that is in git is never written again. This file imports cm6 only
in the process that has the release on its path, and uses nothing of it but its two command lines and `fit`.
"""

import contextlib
import functools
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
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

PAUSE = 4

SMALL = "train.micro_batch=4 train.max_steps=8 run.device=cpu"
SHAPE = "model.width=8 model.heads=2 model.layers=1"


@dataclass(frozen=True)
class Release:
    commit: str
    curricula: dict  # the command that writes each
    runs: dict  # each one's shipped config, curriculum and settings. The precision is named: `auto` depends on the CPU
    exports: dict  # the arguments of `cm6 export`, by folder
    questions: tuple  # commands of the manual, whose answers are kept
    branches: dict = field(default_factory=dict)  # runs that `cm6 branch` begins, with these arguments
    fits: tuple = ()  # the calls in scripts.py. Their runs lie in fits/

    def training_arguments(self, name, folder):
        config, data, settings = self.runs[name]
        shape = "" if config in (None, "hf", "chat") else SHAPE
        overrides = [f"--set={setting}" for setting in f"{shape} {SMALL} {settings}".split()]
        return [*(["--config", config] if config else []), f"--data=data/{data}", f"--run-dir={folder}", *overrides]

    def all_questions(self):
        return [
            *(f"{command} data/{name}" for command in ("inspect", "audit") for name in self.curricula),
            *(f"inspect finished/{name} --data data/{data}" for name, (_, data, _) in self.runs.items()),
            *(f"trace paused/{name} --step 3 --data data/{data}" for name, (_, data, _) in self.runs.items()),
            *self.questions,
        ]


_CHESS = "prepare chess --source0 in/games/games.pgn --book in/games/book.tsv --max-states 200 --validation-share 0.3"

FIRST = Release(
    "fb52beb",
    curricula={
        "chess": f"{_CHESS} --validation-states 20",
        "rows": "prepare rows in/rows.npz --theory-layout spread --shuffle full",
        "composite": "prepare rows in/rows.npz --composite-schedule in/order.bin",
        "text": "prepare tokens in/rhyme.txt --block-size 8 --stride 3",
        "tokens": "prepare tokens in/tokens --block-size 8",
    },
    runs={
        "tiny": ("tiny", "chess", "train.precision=fp32 train.lanes=4"),
        "cpu": ("cpu", "chess", "train.precision=fp32 train.init_from=finished/tiny model.mlp_ratio=4"),
        "looped": ("looped", "chess", "train.precision=bf16"),
        "two-gpu": ("two-gpu", "chess", "train.precision=fp32 train.compile=false"),
        "rows": ("causal", "rows", "train.precision=fp32 train.optimizer=adamw model.attention=sdpa"),
        "composite": ("causal", "composite", "train.precision=fp32 train.split=strided train.tail=drop"),
        "text": ("text", "text", "train.precision=fp32 train.decay=cosine"),
        "tokens": ("text", "tokens", "train.precision=bf16"),
    },
    exports={"export": "finished/tiny"},
    questions=(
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
    ),
)

_WHOLE = "train.precision=fp32 train.max_steps="  # with the short last step
_USERS = f"{_WHOLE} model.kind=in/tasks.py"

SECOND = Release(
    "d60f8db",
    curricula={
        "chess": f"{_CHESS} --validation-states 20 --layout v2",
        "arrays": "prepare arrays in/arrays.npz --validation in/held-out.npz --passes 2",
        "once": "prepare arrays in/arrays.npz",
        "text": "prepare text in/documents.jsonl --tokenizer in/gpt2 --block-size 8 --validation-share 0.2",
        "twice": "prepare tokens in/rhyme.txt --block-size 16 --passes 2",
        "mix": "mix in/mix.yaml",
    },
    runs={
        "board": ("chess", "chess", f"{_WHOLE} train.compile=false train.micro_batch=13 model.dropout=0.1"),
        "branch": (
            "chess",
            "chess",
            f"{_WHOLE} train.compile=false train.micro_batch=13 model.dropout=0.1 train.without=in/without.txt",
        ),
        "mix": ("tiny", "mix", "train.precision=bf16 train.lanes=4"),
        "causal": (None, "twice", f"{_WHOLE} {SHAPE} model.kind=causal"),
        "hf": ("hf", "text", f"{_WHOLE} model.options.name=in/gpt2"),
        "sound": (None, "arrays", f"{_USERS}:Sound model.options.hidden=4 train.lanes=4"),
        **{name.lower(): (None, "arrays", f"{_USERS}:{name}") for name in ("Weighted", "Contrastive", "Spare")},
        "late": (None, "once", f"{_USERS}:Late train.lanes=1 train.tail=drop"),
    },
    branches={"branch": "finished/board --without in/without.txt"},
    exports={"export": "finished/board", "export-sound": "finished/sound", "export-hf": "finished/hf --format hf"},
    questions=(
        "trace finished/branch --step 6 --data data/chess",
        "trace finished/hf --text buckle --data data/text",
        "eval export --data data/chess",
        "eval finished/hf --documents in/documents.jsonl --data data/text",
        "sample finished/hf --prompt one --tokens 6 --temperature 0 --data data/text",
        "effect finished/board finished/branch --data data/chess",
    ),
)

_CHAT = "--tokenizer in/llama --block-size 48 --validation-share 0.2 --passes 3"
_LLAMA = "model.options.name=in/llama train.lr=0.01"
_SHARD = "train.shard=true train.lanes=4 train.micro_batch=2"

THIRD = Release(
    "95b7253",
    curricula={
        "chess": f"{_CHESS} --validation-states 20 --layout v2",
        "arrays": "prepare arrays in/arrays.npz --validation in/held-out.npz --passes 2",
        "chat": f"prepare chat in/chats.jsonl {_CHAT}",
        "separate": f"prepare text in/documents.jsonl --separate {_CHAT}",
    },
    runs={
        "lora": ("chat", "chat", f"{_LLAMA} train.precision=fp32"),
        "sharded": ("hf", "chat", f"{_LLAMA} {_SHARD} train.precision=bf16"),
        "sharded-lora": ("chat", "chat", f"{_LLAMA} {_SHARD} train.precision=bf16"),
        "sharded-sound": (None, "arrays", f"{_SHARD} model.kind=in/tasks.py:Sound"),
        "sliding": ("hf", "separate", "model.options.name=in/mistral train.precision=fp32"),
        "value": ("chess", "chess", "train.precision=fp32 train.compile=false model.value_weight=0.5"),
    },
    fits=("items", "batched", "arrays"),
    exports={
        "export-merged": "finished/lora --format hf",
        "export-adapter": "finished/lora --format hf --adapter",
        "export-sharded": "finished/sharded --format hf",
        "export-sound": "finished/sharded-sound",
        "export-items": "fits/finished/items",
    },
    questions=(
        "inspect fits/paused/items",
        "trace fits/finished/batched --state 7",
        "trace finished/lora --text buckle --data data/chat",
        "eval finished/lora --documents in/chats.jsonl --data data/chat",
        "sample finished/lora --chat --prompt one --tokens 6 --temperature 0 --data data/chat",
    ),
)

RELEASES = {release.commit: release for release in (FIRST, SECOND, THIRD)}


def check_out(commit, folder):
    """The release's files, from this checkout's history."""
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def write_with(commit, source, folder, data_from=None):
    """Have the cm6 in the folder `source` fill `folder`. With `data_from`, it only trains on the data there."""
    folder.mkdir()
    for name in ("in", "data") if data_from else ():
        shutil.copytree(data_from / name, folder / name)
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, __file__, commit, source], cwd=folder, env=environment, check=True)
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


def _write_later_inputs():
    import tokenizers
    import torch
    import transformers

    x = np.random.default_rng(1).normal(size=(37, 3)).astype("float32")
    np.savez("in/arrays.npz", x=x, late=np.zeros(37, bool))
    np.savez("in/held-out.npz", x=-x[:5], late=np.zeros(5, bool))
    shutil.copy(Path(__file__).with_name("tasks.py"), "in/tasks.py")
    Path("in/mix.yaml").write_text("seed: 7\nstages:\n  - parts:\n      data/chess: {passes: 1.5}\n")
    words = Path("in/rhyme.txt").read_text().split()
    texts = [" ".join(words[start : start + 9 + start % 7]) for start in range(30)]
    Path("in/documents.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 300}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained("in/gpt2")
    tokenizer.save("in/gpt2/tokenizer.json")


def _write_chat_inputs():
    import torch
    import transformers

    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file="in/gpt2/tokenizer.json", eos_token="<|endoftext|>", chat_template=template
    )
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 300}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": 0}
    for family, more in (("llama", {"tie_word_embeddings": True}), ("mistral", {"sliding_window": 4})):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes, **more)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(f"in/{family}")
        tokenizer.save_pretrained(f"in/{family}")
    words = Path("in/rhyme.txt").read_text().split()
    pairs = ((words[start : start + 2 + start % 3], words[start + 5 : start + 7 + start % 2]) for start in range(30))
    chats = [{"prompt": " ".join(prompt), "completion": " ".join(answer)} for prompt, answer in pairs]
    Path("in/chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def _states_in(curriculum):
    """In the order of its schedule."""
    return [state for state, _, _ in struct.iter_unpack("<QBH", Path(curriculum, "schedule.bin").read_bytes())]


def _call(main, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0, arguments
    return output.getvalue()


def _write_data(release, command):
    command("generate", "--games=16", "--out=in/games")
    _write_inputs()
    if release is not FIRST:
        _write_later_inputs()
        command("prepare", "arrays", "in/arrays.npz", "--out=in/order")
        arrays = dict(np.load("in/arrays.npz"))
        arrays["late"][_states_in("in/order")[21]] = True
        np.savez("in/arrays.npz", **arrays)
    if release is THIRD:
        _write_chat_inputs()
    for name, words in release.curricula.items():
        command(*words.split(), f"--out=data/{name}")
    if release.branches:  # A few entries, and the whole of step 6.
        np.savetxt("in/without.txt", np.take(_states_in("data/chess"), [60, 61, 110, *range(130, 156)]), "%d")


def _write_here(release, source):
    import cm6.cli
    import cm6.train

    assert Path(cm6.__file__).is_relative_to(source)
    command, whole = functools.partial(_call, cm6.cli.main), not Path("data").exists()
    if whole:
        _write_data(release, command)
    for name in release.runs:
        for folder, more in ((f"finished/{name}", ()), (f"paused/{name}", (f"--set=run.stop_after_step={PAUSE}",))):
            if name in release.branches:
                command("branch", *release.branches[name].split(), f"--out={folder}")
            _call(cm6.train.main, *release.training_arguments(name, folder), *more)
        assert json.loads(Path("paused", name, "status.json").read_text())["state"] == "paused"
    for name in release.fits:
        from scripts import fit  # It lies beside this file.

        fit(name, f"fits/finished/{name}")
        fit(name, f"fits/paused/{name}", {"run.stop_after_step": PAUSE})
    if not whole:
        return
    for folder, arguments in release.exports.items():
        command("export", *arguments.split(), f"--out={folder}")
    answers = {asked: json.loads(command(*asked.split(), "--json")) for asked in release.all_questions()}
    Path("answers.json").write_text(json.dumps(answers))
    shutil.copytree(Path(source, "configs"), "configs")


def _freeze(commit):
    with tempfile.TemporaryDirectory(prefix="cm6-") as scratch:
        folder = write_with(commit, check_out(commit, Path(scratch, "source")), Path(scratch, "files"))
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz"), "x:xz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    _write_here(RELEASES[sys.argv[1]], sys.argv[2]) if sys.argv[2:] else _freeze(sys.argv[1])
