"""What `__init__` keeps of a task's weights still names them once they have moved."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cm6
from cm6.model.references import references_following
from tests.api.tasks import Plain, some_arrays

Pair = namedtuple("Pair", "weight mean")


def keeper(weight):
    return lambda: weight


def test_views_in_any_container_follow_and_nothing_else_is_touched():
    task, both, table = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.arange(8.0), torch.ones(4)
    linear, norm = task
    norm.weight.data, norm.bias.data = both.split(4)
    norm.register_buffer("table", table)
    task.pairs = [Pair(linear.weight.detach(), norm.running_mean)]
    task.helper = SimpleNamespace(parts={"column": linear.weight.data[1:, 2], "bias": norm.bias.data})
    task.itself, task.closure, task.copy = (linear.bias,), keeper(norm.weight.data), linear.bias.detach().clone()
    task.helper.circle, copy = task.helper, task.copy

    with references_following(task):
        task.double()  # Like a move to a GPU, it gives every weight other memory.
    for tensor in task.state_dict().values():
        tensor += 1

    found = *task.pairs[0], task.helper.parts["column"], task.helper.parts["bias"], task.closure()
    torch.testing.assert_close(found, (linear.weight, norm.running_mean, linear.weight[1:, 2], norm.bias, norm.weight))
    assert (type(task.pairs[0]), task.itself[0] is linear.bias, task.copy is copy) == (Pair, True, True)
    assert table.tolist() == [1] * 4


class KeepsARow(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.row = next(self.parameters()).detach()[0]


def test_a_part_of_a_weight_is_refused_under_sharding(tmp_path):
    with pytest.raises(cm6.UserError, match=r"keeps a part of .*weight.*train\.shard"):
        cm6.fit(KeepsARow, some_arrays(8), tmp_path, {"train.shard": True, "run.device": "cpu"})
