"""The signatures, the forms of the results, and what is refused."""

import inspect

import pytest
import torch

from kernelcat import flash_attn
from kernelcat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.flash_attn.oracle import DIM, HEADS, KV_HEADS, offsets, randn
from tests.support import ints

REQUIRED = inspect.Parameter.empty
MASKS = {"softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
OPTIONS = {"dropout_p": 0.0, **MASKS, "alibi_slopes": None, "deterministic": False, "return_attn_probs": False}
SHARED = "qv q_descale k_descale v_descale attention_chunk sinks num_splits pack_gqa sm_margin"


def named(names, default):
    return dict.fromkeys(names.split(), default)


# FlashAttention 2.8's parameters in their order, with their defaults, and FlashAttention 3's further ones.
SIGNATURES = {
    flash_attn_func: (named("q k v", REQUIRED) | OPTIONS, SHARED),
    flash_attn_varlen_func: (
        named("q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k", REQUIRED) | OPTIONS | {"block_table": None},
        f"{SHARED} seqused_q seqused_k page_table",
    ),
    flash_attn_with_kvcache: (
        named("q k_cache v_cache", REQUIRED)
        | named("k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table", None)
        | MASKS
        | {"rotary_interleaved": True, "alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False},
        f"{SHARED} page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens scheduler_metadata",
    ),
}


@pytest.fixture
def qkv():
    return randn(2, 3, HEADS, DIM), *randn(2, 2, 5, KV_HEADS, DIM)


def varlen(q, k, v, *args, **kwargs):
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn_varlen_func(*rows, offsets([3, 3]), offsets([5, 5]), 3, 5, *args, **kwargs)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    (positional, keywords), parameters = SIGNATURES[function], inspect.signature(function).parameters
    found = [(name, p.default) for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert found == list(positional.items())
    assert set(keywords.split()) <= parameters.keys()


def test_the_results_have_flash_attns_forms(qkv):
    assert flash_attn_func(*qkv).shape == flash_attn_with_kvcache(*qkv).shape == (2, 3, HEADS, DIM)
    assert varlen(*qkv).shape == (6, HEADS, DIM)
    for function, shape in ((flash_attn_func, (2, HEADS, 3)), (varlen, (HEADS, 6))):
        out, lse, probabilities = function(*qkv, return_attn_probs=True)
        assert (out.dtype, lse.shape, probabilities.shape) == (torch.float16, shape, (0,))
        assert out.is_contiguous()
        assert lse.is_contiguous()


@pytest.mark.parametrize("function", [flash_attn_func, varlen])
def test_dropout_raises(function, qkv):
    with pytest.raises(ValueError, match="dropout_p"):
        function(*qkv, 0.1)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (flash_attn_func, (None, True)),  # softmax_scale, causal
        (varlen, (None, None, 0.1)),  # seqused_q, seqused_k, softmax_scale
        (varlen, (ints([3, 2]), None, None, True)),
    ],
)
def test_flash_attention_3s_positional_arguments_are_not_taken_for_others(function, args, qkv):
    with pytest.raises(ValueError, match=r"dropout_p: .* FlashAttention 3's arguments as keywords"):
        function(*qkv, *args)


def test_a_stacked_tensor_of_another_shape_is_named(qkv):
    with pytest.raises(ValueError, match=r"qkv: expected shape \[\.\.\., 3, heads, dim\], got \[2, 5, 4, 3, 32\]"):
        flash_attn.flash_attn_qkvpacked_func(randn(2, 5, HEADS, 3, DIM))
    with pytest.raises(ValueError, match=r"kv: expected shape \[\.\.\., 2, heads, dim\]"):
        flash_attn.flash_attn_kvpacked_func(*qkv[:2])


def test_a_batch_of_no_requests_may_have_rows_of_padding(qkv):
    (q, k_cache, v_cache), (k, v), table = qkv, randn(2, 3, KV_HEADS, DIM), randn(5, 8)
    edges, none, before = offsets([]), offsets([])[:0], torch.stack([k_cache, v_cache])
    out = flash_attn_varlen_func(q[0], k, v, edges, edges, 0, 0, seqused_q=none, seqused_k=none)
    assert torch.equal(out, torch.zeros_like(q[0]))
    packing = {"cu_seqlens_q": edges, "cu_seqlens_k_new": edges, "max_seqlen_q": 0, "cache_leftpad": none}
    assert torch.equal(flash_attn_with_kvcache(q[0], k_cache, v_cache, k, v, table, table, none, **packing), out)
    assert torch.equal(torch.stack([k_cache, v_cache]), before)


@pytest.mark.parametrize("function", [flash_attn_func, varlen, flash_attn_with_kvcache])
def test_tensors_that_require_gradients_work_until_backward(function, qkv):
    want, q = function(*qkv), qkv[0].requires_grad_()
    out = function(*qkv)
    assert torch.equal(out, want)
    with pytest.raises(NotImplementedError, match="forward only"):
        (out.sum() + q.sum()).backward()


@pytest.mark.parametrize(
    ("changes", "named_in_error"),
    [
        (lambda call: {"v": None}, "k, v"),
        (lambda call: {"cache_seqlens": None}, "cache_seqlens"),
        (lambda call: {"cache_seqlens": ints([1])}, "cache_seqlens"),
        (lambda call: {"cache_seqlens": [1, 2]}, "cache_seqlens"),
        (lambda call: {"cache_seqlens": 1.5}, "cache_seqlens"),
        (lambda call: {"cache_leftpad": ints([1])}, "cache_leftpad"),
        (lambda call: {"cache_leftpad": [0, 1]}, "cache_leftpad"),
        (lambda call: {"cache_leftpad": ints([0, 1]), "block_table": ints([0, 1])}, "block_table"),
        (lambda call: {"window_size": 4}, "window_size"),
        (lambda call: dict.fromkeys(["rotary_cos", "rotary_sin"], randn(5, DIM)), "rotary_cos"),
        (lambda call: {"cache_batch_idx": ints([0, 1]).float()}, "cache_batch_idx"),
        (lambda call: {"rotary_cos": randn(5, 8)}, "rotary_sin"),
        (lambda call: {"k": call["k"].float()}, "k: expected"),
        (lambda call: {"q": call["q"][0]}, "q: expected"),
        (lambda call: {"q": call["q"][:, :, :3]}, "heads"),
        (lambda call: {"alibi_slopes": randn(3).float()}, "alibi_slopes"),
        (lambda call: {"k_descale": randn(3, KV_HEADS).float()}, "k_(de)?scale"),
        (lambda call: dict.fromkeys(["block_table", "page_table"], ints([0, 1])[:, None]), "page_table"),
    ],
)
def test_a_malformed_step_raises_before_the_cache_is_written(changes, named_in_error, qkv):
    (q, k_cache, v_cache), (k, v) = qkv, randn(2, 2, 3, KV_HEADS, DIM)
    call, before = {"q": q, "k": k, "v": v, "cache_seqlens": ints([1, 2])}, torch.stack([k_cache, v_cache])
    with pytest.raises(ValueError, match=named_in_error):
        flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **call | changes(call))
    assert torch.equal(torch.stack([k_cache, v_cache]), before)
