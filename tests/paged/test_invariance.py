"""In the batch-invariant mode a token has the same bits however its request is cut into steps, as engines need."""

import numpy
import pytest
import torch

from tests.paged.calls import paged_call
from tests.support import DEVICE, ints, pinned, spec_of, tensor

TOKENS = 700 if DEVICE == "cuda" else 150


@pytest.mark.parametrize(("window", "scored"), [(-1, False), (70, False), (-1, True)])
@pytest.mark.parametrize("as_bounds", [False, True])
def test_chunks_and_decodes_have_the_bits_of_one_prefill(window, scored, as_bounds, monkeypatch):
    # For the interpreter. Unlike a GPU, BLAS sums a row of a product in an order that depends on its place.
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype=None: (a[:, None] * b.T.copy()).sum(-1, dtype=dtype))
    kernel, generator = pinned(spec_of("paged_attention", "unsplit")), torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(TOKENS, heads, 64, generator=generator).to(DEVICE, torch.bfloat16) for heads in (2, 1, 1))

    per_head = tensor([0.02, 0.01])
    scores = {"logit_cap": 3.0, "alibi_slopes": per_head, "sinks": per_head} if scored else {}

    def step(start, end, **masks):
        call = paged_call(q[start:end], k[:end], v[:end], [(end, end - start)])
        return kernel(**call, **masks, **scores, out_dtype=torch.float32)

    whole = step(0, TOKENS, window_left=window)
    for start, end in ((0, 37), (37, 131), (131, 132), (132, TOKENS - 1), (TOKENS - 1, TOKENS)):
        bounds = ints([(p - window if window >= 0 else 0, p + 1) for p in range(start, end)])
        masks = {"causal": False, "key_bounds": bounds} if as_bounds else {"window_left": window}
        assert torch.equal(step(start, end, **masks), whole[start:end]), (start, end)
