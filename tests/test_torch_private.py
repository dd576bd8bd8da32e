"""torch may drop a private name at any release. They are all in one file, and each is used here."""

import ast
import copy
from datetime import timedelta

import pytest
import torch

from benchmarks.job import CHECKOUT
from cm6 import torch_private
from cm6.distributed.world import join_world

OF_TRANSFORMERS = {"_attn_implementation", "_keys_to_ignore_on_save"}  # not torch's


def private_names(code):
    """Attributes with an underscore on anything but `self` or `super()`, and such parts of an import from torch."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            names = [name for path in paths if path[0] == "torch" for name in path]
        else:
            names = []
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_one_file_has_all_the_private_names():
    sources = {path: path.read_text() for path in (CHECKOUT / "cm6").rglob("*.py")}
    users = {
        path.name
        for path, code in sources.items()
        if "import torch" in code or "from torch" in code
        if set(private_names(code)) - OF_TRANSFORMERS
    }
    assert users == {"torch_private.py"}
    assert list(private_names("import torch._C\nfrom torch import _dynamo\nself._ddp._x")) == ["_C", "_dynamo", "_x"]


def test_the_operations_on_many_tensors():
    tensors = [torch.ones(2), torch.tensor([-0.0])]
    copies = torch_private.copy_each(tensors)
    torch_private.add_each(tensors, copies)
    torch_private.scale_each(tensors, torch.tensor(3.0))
    torch_private.copy_into(copies, torch_private.sum_each(copies, copies))
    assert str([tensor.tolist() for tensor in (*tensors, *copies)]) == "[[6.0, 6.0], [-0.0], [2.0, 2.0], [-0.0]]"


def test_the_compiler_knows_every_option(monkeypatch):
    torch_private.compile_untimed(torch.sin, cuda_graphs=True)
    assert (torch._dynamo.config.optimize_ddp, torch._dynamo.config.recompile_limit > 8) == (False, True)
    assert torch_private.mark_static(torch.ones(1))._dynamo_static_input_type
    monkeypatch.setitem(torch_private.UNTIMED, "gone", True)
    with pytest.raises(RuntimeError, match="gone"):
        torch_private.compile_untimed(torch.sin)


def test_ddp_can_be_told_not_to_time_itself():
    with join_world(timedelta(minutes=1)):
        torch_private.stop_timing(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))


def test_a_loaders_workers_can_be_told_apart_and_die_quietly():
    with torch_private.running_workers(torch.utils.data.DataLoader(range(9), num_workers=1)) as batches:
        assert torch_private.dead_workers(batches) == []
        batches._workers[0].kill()
        batches._workers[0].join()
        assert torch_private.dead_workers(batches) == [0]


def test_views_and_fused_kernels_are_known():
    assert [torch_private.is_view(one) for one in (torch.ones(2), torch.ones(2)[:1])] == [False, True]
    assert all(f"{forward}_backward" == str(backward) for forward, backward in torch_private.fused_attention())


def test_a_deep_copy_of_a_layer_without_values_shares_its_mode():
    with torch_private.without_values() as mode:
        layer = copy.deepcopy(torch.nn.Linear(3, 3))
    assert layer.weight.fake_mode is mode


def test_tensors_without_values_are_counted_while_they_live():
    with torch_private.without_values():
        huge = torch.empty(10**12)
    with torch_private.PeakMemory() as peak:
        for _ in range(3):
            (huge + 1).add_(1).view(2, -1).double()
    assert peak.bytes == (4 + 8) * 10**12
