import pytest

from cm6.config.settings import ModelSettings
from cm6.data.manifest import RowFormat
from cm6.train.flops import flops_per_row


@pytest.mark.parametrize("attention", ["matmul", "sdpa"])
def test_the_count_is_the_textbook_one_whatever_the_kernel(attention):
    width, layers, tokens, vocabulary = 32, 3, 16, 50
    settings = ModelSettings(kind="causal", width=width, layers=layers, heads=2, mlp_ratio=4, attention=attention)
    weights = 12 * layers * width**2 + width * vocabulary
    rows = RowFormat(layout="tokens", vocabulary=vocabulary, block_size=tokens)
    assert flops_per_row(settings, rows) == tokens * (6 * weights + 12 * layers * width * tokens)
