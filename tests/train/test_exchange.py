"""The sum over processes is the fixed tree, and its traffic doesn't grow with their number."""

import json
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.warm import WARM
from cm6.distributed.tree_sum import joined, subtrees_by_rank, tree_sum

LENGTHS = (1, 7, 64, 100_003)


def part(rank, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)) * 10.0 ** (rank % 3)


def by_the_rule(parts, add=operator.add):
    """Split at the largest power of two below their number."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    return add(by_the_rule(parts[:half], add), by_the_rule(parts[half:], add))


def bytes_sent():
    """By this process, to files and sockets."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def take_part(rank, size, lanes, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    before, by_rank = bytes_sent(), subtrees_by_rank(lanes, size)
    own = ([by_the_rule([part(lane, length) for lane in subtree]) for subtree in by_rank[rank]] for length in LENGTHS)
    sums = [tree_sum(flats, by_rank, dist.group.WORLD) for flats in own]  # all under way at once
    sums = [future.wait().tolist() for future in sums]
    sent = bytes_sent() - before
    dist.barrier()
    (folder / str(rank)).write_text(json.dumps([sums, sent]))


@pytest.mark.parametrize(("size", "lanes"), [(2, 2), (2, 6), (3, 9), (8, 8)])
def test_every_process_gets_the_trees_sum_for_its_subtrees_bytes_and_one_more(size, lanes, tmp_path):
    arguments = [(rank, size, lanes, tmp_path) for rank in range(size)]
    processes = [WARM.Process(target=take_part, args=own, daemon=True) for own in arguments]
    for process in processes:
        process.start()
    parts = [[part(lane, length) for lane in range(lanes)] for length in LENGTHS]
    expected = [by_the_rule(tensors).tolist() for tensors in parts]
    assert (sum(parts[-1]).tolist() == expected[-1]) == (lanes == 2)  # From left to right it would be another.
    for rank, process in enumerate(processes):
        process.join(120)
        sums, sent = json.loads((tmp_path / str(rank)).read_text())
        assert sums == expected
        assert 0.9 < sent / (4 * sum(LENGTHS)) < 1 + len(subtrees_by_rank(lanes, size)[rank])


def test_every_way_to_share_up_to_48_lanes_ends_in_the_same_tree():
    pair = "({} {})".format
    for lanes in range(1, 49):
        for processes in (count for count in range(1, lanes + 1) if lanes % count == 0):
            subtrees = [subtree for own in subtrees_by_rank(lanes, processes) for subtree in own]
            parts = [(subtree, by_the_rule(subtree, pair)) for subtree in subtrees]
            assert joined(parts, lanes, pair) == [(range(lanes), by_the_rule(range(lanes), pair))]
