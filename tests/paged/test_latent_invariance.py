"""MLA in the batch-invariant mode on Hopper, where a token may meet other tiles, programs and merges in each step."""

import itertools

import pytest
import torch

from kernelcat.ops.common.catalog import CATALOG
from tests.attention.calls import offsets
from tests.support import case, faults_of, ints, pinned, spec_of

SPEC = spec_of("paged_attention", "hopper_mla_unsplit")
KEYS, TOKENS = 2700, 700
CUTS = (0, 1, 5, 48, 49, 300, TOKENS - 1, TOKENS)
pytestmark = pytest.mark.gpu
each_model = pytest.mark.parametrize(
    ("name", "heads"), [("mla", 4), ("mla_options", 4), ("mla_fp8_queries", 8), ("mla", 128)]
)


def prefill_of(name, heads):
    return case("paged_attention", name, heads=heads, requests=[(KEYS, TOKENS)])


def results(kernel, call, cuts):
    """The bits of the output and of any LSE, if the tokens between each two `cuts` are a request of one batch."""
    counts = [end - start for start, end in itertools.pairwise(cuts)]
    step = {
        "q": call["q"][cuts[0] : cuts[-1]],
        "block_tables": call["block_tables"].repeat(len(counts), 1),
        "cu_seqlens_q": offsets(counts),
        "seq_lens": ints(KEYS - TOKENS + end for end in cuts[1:]),
        "max_seqlen_q": max(counts),
    }
    result = kernel(**call | step)
    return torch.cat(
        [part.flatten(1).view(torch.uint8) for part in (result if call.get("return_lse") else [result])], 1
    )


@each_model
def test_chunks_drafts_and_decodes_have_the_bits_of_one_prefill(name, heads):
    kernel, call = pinned(SPEC), prefill_of(name, heads)
    whole = results(kernel, call, (0, TOKENS))
    for cuts in (*itertools.pairwise(CUTS), CUTS, range(400, TOKENS + 1)):
        assert torch.equal(results(kernel, call, cuts), whole[cuts[0] : cuts[-1]]), cuts


def test_a_short_prompt_keeps_its_bits_inside_a_longer_one():
    """Alone, its rows have one piece and are written at once. Among later rows they are merged with empty pieces."""
    kernel, call = pinned(SPEC), case("paged_attention", "mla_options", requests=[(600, 600)])
    whole = kernel(**call)
    for tokens in (3, 150):
        step = {"q": call["q"][:tokens], "cu_seqlens_q": offsets([tokens]), "seq_lens": ints([tokens])}
        for part, of_whole in zip(kernel(**call | step | {"max_seqlen_q": tokens}), whole, strict=True):
            assert torch.equal(part.view(torch.uint8), of_whole[:tokens].view(torch.uint8))


@each_model
def test_the_bits_do_not_depend_on_how_many_pieces_the_scratch_holds(name, heads, monkeypatch):
    """With no room one program folds all of a row's pieces, and with some room the first of them."""
    call = case("paged_attention", name, heads=heads, requests=[(KEYS, 3), (0, 1), (70, 1), (1300, 20), (KEYS, 1)])
    roomy = pinned(SPEC)(**call)
    assert not faults_of("paged_attention", call, roomy, call)
    for results_per_row in (0, 1, 3, 5):
        room = results_per_row * len(call["q"]) * heads * 1024
        monkeypatch.setattr("kernelcat.kernels.triton.attention.sm90.mla_launches._SHARED_BYTES", room)
        torch.testing.assert_close(CATALOG.launcher(SPEC)(**call), roomy, rtol=0, atol=0)


def test_the_scratch_is_bounded_whatever_the_lengths():
    call = prefill_of("mla", 128)
    call["block_tables"] = call["block_tables"].repeat(1, 400)  # room for a million keys
    torch.cuda.reset_peak_memory_stats()
    out = pinned(SPEC)(**call)
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"] <= 160 << 20
    assert out.isfinite().all()
