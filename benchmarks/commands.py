"""Runs every command and every example once, at a small size, on the device that each would take for a user.

Each is a process of its own. The chains run side by side, and a step that fails doesn't stop its chain.
"""

import argparse
import gzip
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.job import CHECKOUT
from cm6.parallel import core_count

_SHORT = "--set train.max_steps=4 --set train.micro_batch=4 --set run.checkpoint_every=2 --set train.compile=false"
_GAMES = "--source0 games/games.pgn --book games/book.tsv --validation-share 0.2 --max-states 400 --workers 1"
_TEXT = "--tokenizer ../model --block-size 64 --validation-share 0.2 --workers 1"
_MODEL = "--set model.options.name=../model"
_ANSWER = "--prompt 'What is 3 + 3?' --tokens 4"
_INPUT = "uci\nposition startpos moves e2e4\ngo\nquit\n"  # Only `cm6 uci` reads it.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


@dataclass(frozen=True)
class Step:
    line: str  # `cm6 ...`, `train.py ...` or `examples/NAME.py ...`
    needs: str = "torch"  # a library without which it is skipped
    statuses: tuple[int, ...] = (0,)

    def command(self) -> list[str]:
        program, *arguments = shlex.split(self.line)
        return [sys.executable, *(["-m", "cm6"] if program == "cm6" else [str(CHECKOUT / program)]), *arguments]


def _steps(*lines: str, needs: str = "torch") -> list[Step]:
    return [Step(line, needs) for line in lines]


_CHESS = _steps("cm6 generate --out games --games 20", f"cm6 prepare chess {_GAMES} --layout v2 --out data")

CHAINS = {
    "chess": [
        *_CHESS,
        *_steps(
            f"train.py --config chess --data data --run-dir run {_SHORT}",
            "cm6 eval run",
            "cm6 eval run run/checkpoints/step-00000002.pt --games games/games.pgn --held-out",
            "cm6 eval run --every-checkpoint",
            "cm6 uci run",
            "cm6 export run",
            "cm6 verify run --full --export run/export",
        ),
    ],
    "experiments": [
        *_CHESS,
        *_steps(
            f"train.py --config tiny --data data --run-dir run {_SHORT} --check",
            f"train.py --config tiny --data data --run-dir run {_SHORT}",
            "cm6 replay run",
            "cm6 branch run --without ../ids.txt --out branch",
            "cm6 train --config branch/config.yaml",
            "cm6 effect run branch",
            "cm6 effect run --without ../ids.txt --placebos 3",
            "cm6 branch run --at 3 --set train.micro_batch=2 --out halved",
            "cm6 train --config halved/config.yaml",
            "cm6 diagnose run --step 3",
            "cm6 compare run run",
            "cm6 inspect run branch",
            "cm6 trace run --step 1",
        ),
        Step("cm6 blame run", statuses=(0, 1)),  # After four steps, its reruns need not bear it out.
    ],
    "curricula": [
        *_steps(
            "cm6 generate --out games --games 20",
            *(f"cm6 prepare chess {_GAMES} --shard {shard}/2 --out shard{shard}" for shard in (1, 2)),
            "cm6 join shard1 shard2 --out joined",
            "cm6 prepare rows ../rows.npz --out rows",
            "cm6 prepare arrays ../arrays.npz --out arrays",
            "cm6 mix ../mix.yaml --out data",
            "cm6 audit data",
            "cm6 sbatch",
            f"train.py --config looped --data data --run-dir run {_SHORT}",
            "cm6 eval run --loops 1",
            "examples/maia.py data maia",
            "cm6 eval maia --games games/games.pgn --keep-trained --trust-code",
            "cm6 uci maia --trust-code",
        ),
        Step("cm6 export maia --onnx --trust-code", needs="onnxscript"),
    ],
    "tokens": _steps(
        "cm6 prepare tokens ../text.txt --block-size 16 --out data",
        f"train.py --config text --data data --run-dir run {_SHORT}",
        "cm6 eval run",
        f"cm6 sample run {_ANSWER}",
        "cm6 blame run --text 'What is 3' --check 0",
    ),
    "documents": _steps(
        f"cm6 prepare text ../records.jsonl {_TEXT} --out data",
        f"train.py --config hf --data data --run-dir run {_SHORT} {_MODEL} --set train.shard=true",
        "cm6 eval run --documents ../records.jsonl",
        "cm6 export run --format hf",
        "cm6 verify run --export run/hf",
        needs="transformers",
    ),
    "chat": _steps(
        f"cm6 prepare chat ../chats.jsonl {_TEXT} --out data",
        f"train.py --config chat --data data --run-dir run {_SHORT} {_MODEL}",
        "cm6 eval run --documents ../chats.jsonl",
        f"cm6 sample run --chat {_ANSWER}",
        "cm6 export run --format hf --adapter",
        "cm6 blame run --documents ../chats.jsonl --check 0",
        needs="peft",
    ),
    "examples": [
        Step("examples/digits.py", needs="sklearn"),
        Step("examples/fashion.py runs/fashion ../fashion"),
        Step("examples/wrong_labels.py ../fashion"),
        Step("examples/gan.py runs/gan ../fashion"),
        Step("examples/dpo.py ../pairs.jsonl ../model", needs="peft"),
    ],
    "blame": [Step("examples/blame.py", needs="sklearn")],
}


def write_inputs(folder: Path) -> None:
    sums = [(f"What is {a} + {b}?", f"It is {a + b}.") for a in range(8) for b in range(5)]
    turns = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in sums]
    files: dict[str, Sequence[object]] = {
        "records": [{"text": " ".join(pair) * 4} for pair in sums],
        "chats": [{"messages": messages} for messages in turns],
        "pairs": [{"prompt": asked, "chosen": said, "rejected": "No."} for asked, said in sums[:8]],
    }
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    (folder / "text.txt").write_text("\n".join(map(" ".join, sums)))
    (folder / "ids.txt").write_text("\n".join(map(str, range(0, 300, 3))))
    (folder / "mix.yaml").write_text("stages: [{parts: {joined: {passes: 1}}}]")
    np.savez(folder / "arrays.npz", x=np.arange(20.0))
    _write_rows(folder / "rows.npz")
    _write_fashion(folder / "fashion")
    if importlib.util.find_spec("transformers"):
        _write_model(folder / "model")


def _write_rows(path: Path) -> None:
    """Twenty states of two sources, each with one right answer."""
    ids, ties = np.arange(20), np.tile([1, 2, 64], (20, 1))
    x = np.column_stack([np.tile(ids[:, None], 120), ties[:, :2]])
    np.savez(path, x=x, y=ties, ties=ties, offsets=np.arange(21), source=ids % 2, phase=0 * ids, kind=0 * ids)


def _write_fashion(folder: Path) -> None:
    """Noise, in the files of Fashion-MNIST. The example skips their headers."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        labels = rng.integers(10, size=96, dtype=np.uint8).tobytes()
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + rng.bytes(96 * 28 * 28)))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))


def _write_model(folder: Path) -> None:
    """With rotary embeddings, grouped queries and a sliding window, and a token for each byte."""
    import tokenizers
    import transformers

    alphabet = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token="</s>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": len(alphabet)}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 32}
    config = transformers.AutoConfig.for_model("mistral", **sizes, **attention, bos_token_id=0, eos_token_id=0)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def run_step(step: Step, folder: Path) -> tuple[str, str]:
    """Its verdict, and its output."""
    if not importlib.util.find_spec(step.needs):
        return "SKIPPED", f"{step.needs} is not installed"
    paths = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    streams = {"input": _INPUT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(step.command(), cwd=folder, env=environment, text=True, errors="replace", **streams)  # type: ignore[call-overload]
    if "Traceback (most recent call last)" in done.stdout:
        return "TRACEBACK", done.stdout
    return "PASS" if done.returncode in step.statuses else f"EXIT {done.returncode}", done.stdout


def run_chains(chains: Mapping[str, Sequence[Step]], folder: Path, say: Callable[[str], object]) -> list[str]:
    """Each in a folder of its name. Return every step's verdict."""

    def run_chain(name: str) -> list[str]:
        (folder / name).mkdir()
        verdicts = []
        for step in chains[name]:
            started = time.monotonic()
            verdict, output = run_step(step, folder / name)
            details = "" if verdict == "PASS" else f"\n{output.rstrip()}\n"
            say(f"{verdict}  {time.monotonic() - started:.0f} s  {name}: {step.line}{details}")
            verdicts.append(verdict)
        return verdicts

    with ThreadPoolExecutor(core_count()) as threads:
        return [verdict for verdicts in threads.map(run_chain, chains) for verdict in verdicts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHAINS, default=list(CHAINS), metavar="CHAIN", help="%(choices)s")
    chains = {name: CHAINS[name] for name in parser.parse_args().only}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        verdicts = run_chains(chains, Path(folder), lambda text: print(f"{text}\n", end="", flush=True))
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))))
    sys.exit(not set(verdicts) <= {"PASS", "SKIPPED"})


if __name__ == "__main__":
    main()
