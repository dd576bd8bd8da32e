"""`prepare text` beside its tokenizer alone, its memory at two sizes, and `trace --text` in a billion tokens.

The documents are paragraphs of your text, drawn at random.
"""

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Cost, median_costs, python
from cm6.data.manifest import TOKENIZER, read_manifest
from cm6.data.writer import write_arrays
from cm6.tables import table
from cm6.text.cutting import Cutting
from cm6.types import Rows

_BLOCK, _PARAGRAPHS = 1024, 16
_SENTENCE = "The harbour master of Quillon keeps the key under the ninth stair."

# Only the encoding is timed: the texts are in memory, and the tokens are not even read.
_ALONE = """
import json, sys, time
from tokenizers import Tokenizer
tokenizer, texts = Tokenizer.from_file(sys.argv[1]), [json.loads(line)["text"] for line in open(sys.argv[2])]
started = time.perf_counter()
for start in range(0, len(texts), 1000):
    tokenizer.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
print(time.perf_counter() - started)
"""


def write_documents(path: Path, text: Path, size: int) -> Path:
    rng, paragraphs = random.Random(0), text.read_text(encoding="utf-8-sig").split("\n\n")
    with path.open("w") as file:
        written = file.write(json.dumps({"text": _SENTENCE}) + "\n")
        while written < size:
            written += file.write(json.dumps({"text": "\n\n".join(rng.choices(paragraphs, k=_PARAGRAPHS))}) + "\n")
    return path


def _prepare(documents: Path, tokenizer: str, out: Path) -> Cost:
    shutil.rmtree(out, ignore_errors=True)
    flags = "--tokenizer", tokenizer, "--block-size", _BLOCK, "--validation-share=0", "--out", out
    return python("-m", "cm6", "prepare", "text", documents, *flags)


def _alone(documents: Path, tokenizer: Path) -> Cost:
    cost = python("-c", _ALONE, tokenizer, documents)
    return Cost(float(cost.output), cost.private_bytes, "")


def _repeated(small: Path, out: Path, tokens: int) -> int:
    """Copies of a curriculum, end to end, with at least so many tokens."""
    manifest, stored = read_manifest(small), {path.stem: np.load(path) for path in small.glob("*.npy")}
    copies = -(-tokens // len(stored["tokens"]))

    def chunks() -> Iterator[Rows]:
        for _ in range(copies):
            yield stored
            stored["documents"]["end"] += len(stored["tokens"])
            stored["documents"]["name_end"] += len(stored["names"])

    out.mkdir()
    write_arrays(out, chunks())
    shutil.copy(small / TOKENIZER, out)
    cutting, total = Cutting.checked(_BLOCK, None, "permuted", 0, 1), copies * len(stored["tokens"])
    lengths = {"tokens": total, "validation_tokens": 0}
    cutting.finish(out, manifest.rows, cutting.ordered(total), manifest.origin_files, lengths, {})
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, default=100, help="and once ten times as many")
    parser.add_argument("--tokens", type=int, default=10**9, help="to search")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, size = Path(name), arguments.megabytes * 10**6
        documents, data = write_documents(scratch / "a.jsonl", arguments.text, size), scratch / "data"
        prepare = partial(_prepare, documents, arguments.tokenizer, data)
        ours, alone = median_costs(arguments.rounds, prepare, partial(_alone, documents, data / TOKENIZER))
        costs = {f"the tokenizer alone, {size:,} bytes": alone, "prepare text, the same": ours}
        write_documents(documents, arguments.text, 10 * size)
        costs["prepare text, ten times as many"] = prepare()

        total, run = _repeated(data, scratch / "large", arguments.tokens), scratch / "run"
        tiny = "model.kind=causal", "model.width=8", "model.layers=1", "train.micro_batch=1", "train.max_steps=1"
        python("-m", "cm6.train", "--data", scratch / "large", "--run-dir", run, *(f"--set={one}" for one in tiny))
        for what, string in {"a sentence": _SENTENCE, "a frequent word": "king"}.items():
            costs[f"trace --text, {what} in {total:,} tokens"] = python(
                "-m", "cm6", "trace", run, "--text", string, "--csv"
            )
    rows = [(what, f"{cost.seconds:.1f}", cost.private_bytes // 10**6) for what, cost in costs.items()]
    print(table(rows, ("", "seconds", "MB")))
    print(f"prepare text has {alone.seconds / ours.seconds:.2f} of the tokenizer's speed.")


if __name__ == "__main__":
    main()
