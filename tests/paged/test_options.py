"""Each of the shared options is documented, checked, and declined by the kernels that do not declare it."""

import inspect

import pytest

from kernelcat import get_kernel
from kernelcat.attention_options import AttentionOptions
from kernelcat.kernels.cuda import paged_attention as flashinfer_adapters
from kernelcat.layers.options import for_heads, positional
from kernelcat.ops.paged.cases.options import ONE_OPTION
from kernelcat.ops.paged.options import PORTABLE_FEATURES
from tests.support import case, faults_of, pinned, spec_of

each_op = pytest.mark.parametrize("name", ["paged_attention", "attention"])

# Every kernel honours the first two. The others only qualify `shift_cos_sin`, or a cache that is declared as a dtype.
WITHOUT_A_FEATURE = {"sm_scale", "out", "shift_is_neox", "k_block_scales", "v_block_scales"}


@each_op
def test_every_option_has_a_feature(name):
    """A spec can only decline a feature, so a kernel that does not know such an option would ignore it in silence."""
    op, defaults = get_kernel(name).op, AttentionOptions._field_defaults
    switched = set()
    for feature in op.features:
        if feature.name in ONE_OPTION:
            call = case(name, feature.name, "cpu")
            switched |= {key for key in feature.off if key in call and feature.off[key] == defaults[key]}
    assert defaults.keys() - switched == WITHOUT_A_FEATURE


@each_op
def test_every_option_is_checked(name):
    kernel, call = get_kernel(name), case(name, "lse", "cpu")
    for option in AttentionOptions._fields:
        with pytest.raises(ValueError, match=rf"\b{option}: expected"):
            kernel.select(**call | {option: "nonsense"})


@pytest.mark.parametrize("option", sorted(PORTABLE_FEATURES))
def test_an_option_holds_in_a_tile_of_keys_below_the_diagonal(option):
    """Such a tile goes unmasked unless the kernel knows better, and an option's own case is too short to have one."""
    call, fresh = (case("paged_attention", option, requests=((130, 30),)) for _ in range(2))
    returned = pinned(spec_of("paged_attention", "unsplit"))(**call)
    assert faults_of("paged_attention", call, returned, fresh) == []


def test_every_option_is_documented():
    text = inspect.getdoc(get_kernel("paged_attention"))
    assert [option for option in AttentionOptions._fields if f"`{option}" not in text] == []


@each_op
def test_an_unknown_keyword_is_named_by_the_handle_and_by_what_it_binds(name):
    kernel, call = get_kernel(name), case(name, "lse", "cpu")
    adapters = [flashinfer_adapters.prefill] if name == "paged_attention" else []
    for function in (kernel, kernel.bind(**call), *adapters):
        with pytest.raises(TypeError, match="casual"):
            function(**call, casual=False)


def test_a_layer_refuses_an_option_that_it_has_not_classified():
    """So a new mask cannot reach a call in which the keys have lost their positions, as under Helix."""

    def is_offered(option):
        try:
            for_heads({option: None}, range(1), 1)
        except TypeError:
            return False
        return True

    offered = filter(is_offered, AttentionOptions._fields)
    assert {option for option in offered if not positional({option: 7})} == {"causal", "logit_cap", "sinks"}
