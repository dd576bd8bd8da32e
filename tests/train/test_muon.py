"""The batched Muon follows torch's rule, in the run's precision."""

import math

import pytest
import torch
from torch import nn

from cm6.config.settings import TrainSettings
from cm6.step.optim import muon
from cm6.step.optim.muon import BatchedMuon, orthogonalize

SHAPES = [(24, 8), (8, 8), (8, 32), (24, 8), (32, 8), (5, 7)]


def by_singular_values(x):
    """The five rounds as they are defined, in fp64."""
    u, s, v = torch.linalg.svd(x.double() / x.double().norm(dim=(1, 2), keepdim=True), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s[:, None] @ v


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("seed", range(5))
def test_stacks_of_any_shape_get_the_singular_values_of_the_definition(seed, dtype, error):
    torch.manual_seed(seed)
    stacks = [10.0 ** (seed - 3) * torch.randn(1 + seed % 3, *torch.randint(1, 5, (2,)) * 8) for _ in range(5)]
    for found, x in zip(orthogonalize([x.to(dtype) for x in stacks]), stacks, strict=True):
        assert found.dtype == dtype
        assert (found - by_singular_values(x)).norm() < error * found.norm()


@pytest.mark.parametrize("rank", [1, 3, 128])
def test_the_rounds_from_one_gram_matrix_stay_accurate_for_a_gradient_of_low_rank(rank):
    torch.manual_seed(rank)
    x = (torch.randn(4, 128, rank) * torch.logspace(0, -6, rank)) @ torch.randn(4, rank, 512)
    assert torch.linalg.matrix_norm(orthogonalize([x])[0] - by_singular_values(x), 2).max() < 0.01


def test_a_gradient_of_zeros_moves_nothing():
    assert not orthogonalize([torch.zeros(2, 4, 8)])[0].any()


def steps_of(batched, clip_norm, momentum=0.9):
    torch.manual_seed(0)
    matrices, other = [nn.Parameter(torch.randn(shape)) for shape in SHAPES], nn.Parameter(torch.zeros(9))
    start, norms = [matrix.detach().clone() for matrix in matrices], []
    settings = TrainSettings(muon_lr=0.1, muon_momentum=momentum, weight_decay=0.2, clip_norm=clip_norm)
    ours, theirs = BatchedMuon(matrices, settings, False), torch.optim.Muon(matrices, 0.1, 0.2, momentum)
    for size in (1, 5, 0.01, 1):
        for weight in (*matrices, other):
            weight.grad = size * torch.randn_like(weight)
        if batched:
            norms.append(ours.step([other.grad]))
        else:
            norms.append(nn.utils.clip_grad_norm_([*matrices, other], clip_norm or math.inf))
            theirs.step()
    return [matrix.detach() - first for matrix, first in zip(matrices, start, strict=True)], norms, other.grad


@pytest.mark.parametrize("clip_norm", [1.0, None])
def test_steps_are_torchs_clipping_and_muon_but_for_its_rounding_to_bf16(clip_norm):
    (changes, *ours), (expected, *theirs) = steps_of(True, clip_norm), steps_of(False, clip_norm)
    torch.testing.assert_close(ours, theirs)

    def agree(changes):
        return all((one - other).norm() < 0.04 * other.norm() for one, other in zip(changes, expected, strict=True))

    assert agree(changes)
    assert not agree(steps_of(True, clip_norm, momentum=0.7)[0])


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_it_works_in_the_runs_precision(run, monkeypatch, precision, dtype):
    seen = set()
    monkeypatch.setattr(muon, "orthogonalize", lambda stacks: seen.add(stacks[0].dtype) or orthogonalize(stacks))
    run.train(f"train.precision={precision}", "train.max_steps=1")
    assert seen == {dtype}
