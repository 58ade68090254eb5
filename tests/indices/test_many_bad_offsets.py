"""Offsets of which a whole run is wrong, as when an engine leaves the end of its buffer as it was.

Most requests' own offsets then look sound, and some of them claim the same rows. The ops that take starts and
lengths in any order compare all pairs of requests, and have tests of their own.
"""

import pytest

from kernelcat import KernelBackend, list_kernels
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import refusal
from tests.hardening.calls import mapped
from tests.indices.corruptions import Corruption
from tests.indices.judging import Case, faults_of, guarded, run
from tests.support import ints, spec_of

COUNT = 10


def each(value):
    return (value,) * COUNT


def keys_and_queries(queries):
    return [(9 + request, queries) for request in range(COUNT)]


_RECURRENT = {"new": each(2), "fresh": (), "padding": ()}
_SELECTING = {"batch": each((2, 20))}
# By op and argument, a case and the sizes that give it so many requests of equal length.
BATCHES = {
    ("attention", "cu_seqlens_q"): (None, {"requests": keys_and_queries(2)}),
    ("paged_attention", "cu_seqlens_q"): (None, {"requests": keys_and_queries(2)}),
    ("paged_attention", "cu_seqlens_q", "decode"): ("decode", {"requests": keys_and_queries(1)}),
    ("paged_attention", "cu_seqlens_q", "turns"): (None, {"requests": keys_and_queries(9)}),
    ("paged_attention", "cu_seqlens_q", "mla"): ("mla", {"requests": keys_and_queries(1)}),
    ("unified_attention_3d_mtp_func", "cu_seqlens_q"): (None, {"requests": keys_and_queries(2)}),
    ("extend_attention_fwd", "qo_indptr"): (None, {"requests": keys_and_queries(2)}),
    ("verify_splitkv_fwd", "qo_indptr"): (None, {"lengths": each(9)}),
    ("sparse_attention", "cu_seqlens_q"): (None, _SELECTING),
    ("sparse_attention", "cu_seqlens_q", "mla"): ("mla", _SELECTING),
    ("index_scores", "cu_seqlens_q"): (None, _SELECTING),
    ("select_keys", "cu_seqlens_q"): (None, _SELECTING),
    ("select_blocks", "cu_seqlens_q"): (None, _SELECTING),
    ("flash_prefill_with_topk_index", "cu_seqlens"): (None, {"requests": each((9, 2))}),
    ("flash_prefill_with_topk_index", "cu_seqblocks_q"): ("strided", {"requests": each((9, 2))}),
    **{
        (op, "cu_seqlens_q"): (None, _RECURRENT)
        for op in ("causal_conv1d", "gated_delta_rule", "mamba2", "compress_kv")
    },
    **{
        (op, "cu_seqlens"): ("l2norm", {"batch": 1, "lengths": each(2)})
        for op in ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda_fwd")
    },
    ("create_dcp_kv_indices", "kv_indptr"): (None, {"prefixes": each(3), "new": each(2)}),
    ("fill_paged_metadata", "offsets"): (None, {"prefixes": each(5), "counts": each(2)}),
    ("transform_index_page_table_prefill", "cu_seqlens_q"): ("empty_requests", {"lengths": each(2)}),
}


def runs(good):
    """A tail of zeros, the tail of a batch that began later, and a head that is too high."""
    return {
        "zeros": good[:3] + [0] * (len(good) - 3),
        "stale": good[:5] + good[1 : len(good) - 4],
        "high": good[:1] + good[4:8] + good[5:],
    }


@pytest.mark.parametrize(
    ("spec", "path", "case"),
    [
        pytest.param(spec, path, Case(name, sizes=sizes), id="-".join([op, spec.name, path, *rest]))
        for (op, path, *rest), (name, sizes) in BATCHES.items()
        for spec in list_kernels(f"attention.{op}", KernelBackend.TRITON)
    ],
)
def test_they_are_reported_and_no_row_holds_another_requests_result(spec, path, case):
    op = CATALOG.op(spec.op)
    if reason := refusal(spec, clean := guarded(op, case).call):
        pytest.skip(reason)
    returned, reported = run(spec, op, clean)
    assert reported is None and len(clean[path]) >= COUNT
    faults = []
    for kind, offsets in runs(clean[path].tolist()).items():
        bad = Corruption(path, (), offsets)
        assert bad.objection(op, mapped(op, clean, lambda _, tensor: tensor.cpu())), kind
        faults += [f"{kind}: {fault}" for fault in faults_of(spec, op, case, bad, clean, returned)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("tokens", [(2, 4), (0, 0, 0, 0, 0, 0, 0, 0, 2)])
def test_a_tail_of_zeros_does_not_turn_the_rows_of_sparse_attention_into_padding(tokens):
    """Each row looks for its own request, and here none of those searches ends beside the fall."""
    batch = [(count, 20) for count in tokens] + [(0, 0)] * (2 * COUNT)
    op, spec = CATALOG.op("attention.sparse_attention"), spec_of("sparse_attention")
    call = guarded(op, Case(None, sizes={"batch": batch, "spare_rows": 0})).call
    call["cu_seqlens_q"][len(tokens) + 1 :] = 0
    (out, lse), reported = run(spec, op, call)
    assert reported.startswith("attention.sparse_attention: cu_seqlens_q: ")
    assert out.isnan().all() and lse.isnan().all()


@pytest.mark.parametrize("path", ["cu_seqlens", "cu_seqblocks_q"])
def test_offsets_that_zigzag_give_the_first_rows_to_nobody_although_the_lengths_agree(path):
    op, spec = CATALOG.op("attention.flash_prefill_with_topk_index"), spec_of("flash_prefill_with_topk_index")
    call = guarded(op, Case("strided", sizes={"requests": each((9, 2))})).call
    size = int(call[path][1])
    call[path][2:-1:2], call[path][3:-1:2] = 0, size
    (out, selection), reported = run(spec, op, call)
    assert path in reported
    assert (selection[:, :size] == -1).all()
    assert path == "cu_seqblocks_q" or out[:size].isnan().all()


def test_dcp_indices_that_two_requests_claim_are_minus_one():
    op = CATALOG.op("attention.create_dcp_kv_indices")
    call = guarded(op, Case(None, sizes={"prefixes": (3,) * 4, "new": (2,) * 4})).call
    call["kv_indptr"].copy_(ints([0, 5, 0, 0, 5]))
    assert "kv_indptr" in run(spec_of("create_dcp_kv_indices"), op, call)[1]
    assert call["kv_indices_ptr"][:5].tolist() == [-1] * 5
