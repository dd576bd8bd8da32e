"""A step of a sliding-window model on a lane of sequences, beside transformers on the same rows.

python -m benchmarks.window [--window 512] [--rows 4]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import alternating
from cm6.tables import table
from cm6.text.hf import HuggingFace

_MISTRAL = {"model_type": "mistral", "vocab_size": 256, "num_hidden_layers": 2}
_MISTRAL |= {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}


def _seconds(loss: Callable[[], Tensor]) -> float:
    started = time.process_time()
    loss().backward()
    return time.process_time() - started


def _compared(task: HuggingFace, rows: int, length: int) -> tuple[str, ...]:
    x = torch.randint(256, (rows, length))
    packed = {"input_ids": x.view(1, -1), "labels": x.view(1, -1), "position_ids": torch.arange(length).repeat(1, rows)}
    ways = (
        lambda: task.token_losses({"x": x, "y": x}).mean(),
        lambda: task.model(x, labels=x, use_cache=False).loss,
        lambda: task.model(**packed, use_cache=False).loss,
    )
    ours, *theirs = alternating(3, *(partial(_seconds, way) for way in ways))
    return f"{length:,}", f"{ours:.2f} s", *(f"{seconds / ours:.2f}" for seconds in theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--rows", type=int, default=4)
    arguments = parser.parse_args()
    task = HuggingFace(None, config=_MISTRAL | {"sliding_window": arguments.window})
    lengths = (arguments.window * halves // 2 for halves in (1, 2, 8))
    lines = [_compared(task, arguments.rows, length) for length in lengths]
    print(table(lines, ("tokens in a row", "cm6's CPU time", "a plain batch ÷ cm6", "a packed batch ÷ cm6")))


if __name__ == "__main__":
    main()
