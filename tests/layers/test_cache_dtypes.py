"""Every kind of layer runs on an unquantised cache whose dtype is not its own."""

import pytest
import torch

from tests.layers import test_attention_models, test_indexed, test_selective_models
from tests.layers.oracle import check_mixers
from tests.layers.serving import DTYPE

# The indexers' budgets cover all keys, since rounding would change which of two close ones is chosen.
CONFIGS = {
    "gemma4": lambda: test_attention_models.tiny("gemma4"),
    "deepseek_v3": lambda: test_attention_models.tiny("deepseek_v3"),
    "deepseek_v32": lambda: test_indexed.config_of("deepseek_v32", index_topk=32),
    "deepseek_v4": lambda: test_selective_models.deepseek_v4(index_topk=8),
}


def within_bf16(got, want):
    assert got.dtype == DTYPE
    assert (got - want).norm() < 0.03 * want.norm()


@pytest.mark.long
@pytest.mark.parametrize("name", CONFIGS)
def test_a_bf16_cache(name):
    check_mixers(CONFIGS[name](), page_size=8, cache={"dtype": torch.bfloat16}, compare=within_bf16)
