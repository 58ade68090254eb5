"""Nemotron's Mamba-2 layers, against transformers' own module."""

import pytest
import torch
from transformers import NemotronHConfig

from kernelcat.layers import attention_layers
from kernelcat.layers.parallel.ranks import Shard
from kernelcat.layers.parallel.scheme import Scheme
from tests.layers.oracle import SMALL, check_mixers, loaded, observe, random_model
from tests.layers.serving import assert_same, randn
from tests.support import needs_transformers_5_27

SIZES = {"hidden_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "chunk_size": 8}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2}


def tiny(**settings):
    layers = {"layers_block_type": ["linear_attention", "mlp", "full_attention"]}
    return NemotronHConfig(**SMALL | SIZES | MAMBA | layers | settings)


class RankOfTwo(Scheme):
    """Its layers return their own terms of the sum."""

    def __init__(self, rank):
        self._projected = self._attended = self._output = Shard(rank, 2)


@pytest.mark.long
def test_every_layer_matches_whole_in_steps_and_after_rejected_drafts():
    # Nemotron 3 Ultra writes this for no limit, and transformers cannot run it.
    check_mixers(tiny(time_step_limit=[0.0, 1e308]), model=random_model(tiny()))


def test_each_key_of_the_config_is_applied():
    needs_transformers_5_27("ignores time_step_limit")
    options = {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "n_groups": 1}
    check_mixers(tiny(**options, time_step_limit=[0.4, 0.9], layer_norm_epsilon=0.1))


def test_a_compiled_layer_gives_the_same():
    layer, hidden = loaded(random_model(tiny()), indices=[0])[0], randn(11, SIZES["hidden_size"])
    assert_same(torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(hidden), layer(hidden))


def test_the_shares_of_two_ranks_add_up():
    model = random_model(tiny(use_bias=True))
    inputs, outputs = (each[0][0] for each in observe(model, [11]))
    assert_same(sum(loaded(model, indices=[0], parallel=RankOfTwo(rank))[0](inputs) for rank in range(2)), outputs)


def test_a_group_is_not_divided_among_ranks_since_its_norm_would_be():
    with pytest.raises(ValueError, match="num_groups"):
        attention_layers(tiny(n_groups=1), [0], parallel=RankOfTwo(0))


def test_the_cache_has_the_configs_dtype_and_adjacent_channels():
    cache = attention_layers(tiny(mamba_ssm_cache_dtype="bfloat16"))[0].new_cache(3, 4)
    assert (cache.state.dtype, cache.conv.shape, cache.conv.stride(1)) == (torch.bfloat16, (3, 96, 3), 1)


@pytest.mark.parametrize("key,value", [("mamba_hidden_act", "gelu"), ("mamba_ssm_cache_dtype", "float8_e4m3fn")])
def test_a_key_that_the_layer_cannot_apply_is_refused(key, value):
    with pytest.raises(ValueError, match=key):
        attention_layers(tiny(**{key: value}))
