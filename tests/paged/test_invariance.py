"""In the batch-invariant mode a token has the same bits however its request is cut into steps, as engines need."""

import numpy
import pytest
import torch

from kernelcat.kernels.triton.attention.plan.cost import Workload
from tests.attention.test_units import combined  # noqa: F401
from tests.paged.calls import paged_call
from tests.support import DEVICE, case, ints, pinned, spec_of, tensor

TOKENS = 2700 if DEVICE == "cuda" else 150
each_kernel = pytest.mark.parametrize("name", ["unsplit", "hopper_unsplit"])


@pytest.fixture(autouse=True)
def products_that_ignore_a_rows_place(monkeypatch):
    """For the interpreter. Unlike a GPU, BLAS sums a row of a product in an order that depends on its place."""
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype=None: (a[:, None] * b.T.copy()).sum(-1, dtype=dtype))


def steps_of(name, tokens, scored, dim=64, dtype=torch.bfloat16):
    kernel, generator = pinned(spec_of("paged_attention", name)), torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(tokens, heads, dim, generator=generator).to(DEVICE, dtype) for heads in (2, 1, 1))
    per_head = tensor([0.02, 0.01])
    scores = {"logit_cap": 3.0, "sinks": per_head, "return_lse": True} if scored else {}
    if scored and name == "unsplit":
        scores["alibi_slopes"] = per_head

    def step(start, end, shift=0, **masks):
        """The queries lie `shift` elements past an aligned address."""
        queries = torch.cat([q.new_zeros(shift), q[start:end].flatten()])[shift:].view(-1, 2, dim)
        call = paged_call(queries, k[:end], v[:end], [(end, end - start)])
        result = kernel(**call, **masks, **scores, out_dtype=torch.float32)
        return torch.cat([result[0], result[1][..., None]], -1) if scored else result

    return step


@each_kernel
@pytest.mark.parametrize(("window", "scored"), [(-1, False), (70, False), (-1, True)])
@pytest.mark.parametrize("as_bounds", [False, True])
def test_chunks_and_decodes_have_the_bits_of_one_prefill(name, window, scored, as_bounds):
    step = steps_of(name, TOKENS, scored)
    whole = step(0, TOKENS, window_left=window)
    for start, end in ((0, 37), (37, 131), (131, 132), (132, TOKENS - 1), (TOKENS - 1, TOKENS)):
        bounds = ints([(p - window if window >= 0 else 0, p + 1) for p in range(start, end)])
        masks = {"causal": False, "key_bounds": bounds} if as_bounds else {"window_left": window}
        assert torch.equal(step(start, end, **masks), whole[start:end]), (start, end)


@each_kernel
@pytest.mark.parametrize(("window", "scored"), [(-1, False), (1900, False), (-1, True)])
def test_split_keys_give_the_bits_of_one_program(name, window, scored, combined, monkeypatch):  # noqa: F811
    step = steps_of(name, 2700, scored)
    split = step(2699, 2700, window_left=window)
    assert len(combined) == 1 and combined[0] > 0
    monkeypatch.setattr(Workload, "may_split", lambda *_: False)
    assert torch.equal(step(2690, 2700, window_left=window)[-1:], split) and len(combined) == 1


def test_a_decode_on_a_slot_list_has_the_same_bits_split_or_not(combined, monkeypatch):  # noqa: F811
    kernel, results = pinned(spec_of("decode_attention_fwd", "unsplit")), []
    for may_split in (True, False):
        monkeypatch.setattr(Workload, "may_split", lambda *_, answer=may_split: answer)
        kernel(**(call := case("decode_attention_fwd", lengths=[70, 2900, 0], heads=2, kv_heads=1)))
        results.append(torch.cat([call["o"].float(), call["attn_lse"][..., :1]], -1))
    assert len(combined) == 1 and combined[0] > 0
    assert torch.equal(*results)


def test_a_windows_first_tile_has_the_same_bits_whichever_rows_lie_beside_it_on_hopper():
    """Those rows decide whether the tile is weighed at once, or weighed again after a wrong guess of its maximum."""
    step = steps_of("hopper_unsplit", 700, scored=False, dim=128, dtype=torch.float16)
    singly = [step(token, token + 1, window_left=300) for token in range(380, 700)]
    assert torch.equal(torch.cat(singly), step(0, 700, window_left=300)[380:])


def test_queries_at_an_odd_address_keep_their_bits_on_hopper():
    step = steps_of("hopper_unsplit", 300, scored=False)
    assert torch.equal(step(200, 300, shift=1), step(200, 300))
