import pytest

from cm6.checks.flops import flops_per_row
from cm6.checks.preflight import Preflight
from cm6.config.settings import BatchSettings, Shape
from cm6.data.opening import open_curriculum
from cm6.data.plan import Plan
from cm6.feed.loader import Loader
from cm6.hardware.randomness import CPU
from cm6.model.building import build_task
from cm6.step.forward import TaskRunner


@pytest.mark.parametrize("attention", ["matmul", "sdpa"])
def test_the_count_is_the_textbook_one_whatever_the_kernel(text_data, attention):
    curriculum, width, layers = open_curriculum(text_data), 32, 3
    rows = curriculum.manifest.rows
    settings = Shape(kind="causal", width=width, layers=layers, heads=2, mlp_ratio=4, attention=attention)
    weights, tokens = 12 * layers * width**2 + width * rows.vocabulary, rows.block_size
    runner = TaskRunner(build_task(settings, rows, seed=0), CPU, bf16=False)
    assert flops_per_row(Preflight(runner, curriculum, Plan(1, BatchSettings()), 0, Loader(rows, CPU))) == tokens * (
        6 * weights + 12 * layers * width * tokens
    )
