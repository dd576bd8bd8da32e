"""The sum over processes is the fixed tree, and its traffic doesn't grow with their number."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.warm import WARM
from cm6.train.lane_sum import pairwise_sum, tree_sum

LENGTHS = (1, 7, 64, 100_003)


def part(rank, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)) * 10.0 ** (rank % 3)


def bytes_sent():
    """By this process, to files and sockets."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def take_part(rank, size, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    before = bytes_sent()
    sums = [tree_sum(part(rank, length), dist.group.WORLD) for length in LENGTHS]  # all under way at once
    sums = [future.wait().tolist() for future in sums]
    sent = bytes_sent() - before
    dist.barrier()
    (folder / str(rank)).write_text(json.dumps([sums, sent]))


@pytest.mark.parametrize("size", [2, 4, 8])
def test_every_process_gets_the_pairwise_sum_for_under_twice_its_bytes(size, tmp_path):
    processes = [WARM.Process(target=take_part, args=(rank, size, tmp_path), daemon=True) for rank in range(size)]
    for process in processes:
        process.start()
    parts = [[part(rank, length) for rank in range(size)] for length in LENGTHS]
    expected = [pairwise_sum(tensors).tolist() for tensors in parts]
    assert (sum(parts[-1]).tolist() == expected[-1]) == (size == 2)  # From left to right it would be another.
    for rank, process in enumerate(processes):
        process.join(120)
        sums, sent = json.loads((tmp_path / str(rank)).read_text())
        assert sums == expected
        assert 0.9 < sent / (4 * sum(LENGTHS)) < 2
