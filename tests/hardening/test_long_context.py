"""A million tokens in one request."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.verification.compare import TOLERANCES, difference
from tests.far_memory import wait_for_memory
from tests.hardening.calls import each, specs_for, verified
from tests.support import case, pinned

pytestmark = pytest.mark.gpu

MILLION = 2**20 + 3
CONTEXTS = {
    "decode_attention_fwd": [{"lengths": [MILLION, 7]}],
    "decode_attention_fwd_grouped_rope": [{"lengths": [MILLION, 7]}],
    "verify_splitkv_fwd": [{"lengths": [MILLION, 7]}],
    "unified_attention_3d_mtp_func": [{"requests": [(MILLION, 4), (7, 4)]}],
    "extend_attention_fwd": [{"requests": [(MILLION, new), (7, 2)]} for new in (4, 130)],
    "paged_attention": [{"requests": [(MILLION, new), (7, 1)]} for new in (1, 130)],
    "attention": [{"requests": [(MILLION, new), (7, 1)]} for new in (1, 130)],
}


@each(specs_for(*CONTEXTS))
def test_a_few_queries_see_a_million_keys(spec):
    wait_for_memory()
    for parameters in CONTEXTS[spec.op.removeprefix("attention.")]:
        if isinstance(outcome := verified(spec, parameters), str):
            pytest.skip(outcome)
        assert outcome == []


def prompt(op, kernel):
    """The queries, keys, values and output of a causal prefill."""
    if op == "context_attention_fwd":
        kernel(**(call := case(op, lengths=[MILLION])))
        return call["q"], call["k"], call["v"], call["o"]
    if op == "extend_attention_fwd":
        kernel(**(call := case(op, requests=[(0, MILLION)], spare_rows=0)))
        return call["q_extend"], call["k_extend"], call["v_extend"], call["o_extend"]
    out = kernel(**(call := case(op, requests=[(MILLION, MILLION)], spare_rows=0)))
    if op == "attention":
        return call["q"], call["k"], call["v"], out
    pages = call["block_tables"][0, :-1].long()
    return call["q"], call["k_cache"][pages].flatten(0, 1), call["v_cache"][pages].flatten(0, 1), out


@each(specs_for("context_attention_fwd", "extend_attention_fwd", "paged_attention", "attention"))
def test_a_prompt_of_a_million_tokens(spec):
    wait_for_memory()
    q, k, v, out = prompt(spec.op.removeprefix("attention."), pinned(spec))
    reference = get_kernel("attention.attention", "reference")
    for end in (2, 65537, MILLION // 2, MILLION):
        want = reference(q[end - 2 : end], k[:end], v[:end])
        assert difference(out[end - 2 : end], want, TOLERANCES[torch.bfloat16]) is None
