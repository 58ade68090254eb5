"""The metadata of DSA steps, against answers worked out from the formulas."""

from tests.metadata.tensors import _, blank, pool
from tests.support import each_spec, ints


def run(kernel, lengths, queries, **rest):
    """Requests in pool rows 2 and 1, tables for 4 slots or 2 pages, at most 3 keys. Every output has a spare entry."""
    outputs = {
        "cache_seqlens": blank(len(lengths) + 1),
        "cu_seqlens_k": blank(len(lengths) + 2),
        "dsa_cache_seqlens": blank(queries + 1),
        "dsa_cu_seqlens_k": blank(queries + 2),
        "page_table_1": blank(queries, 5),
        "real_page_table": blank(queries, 3),
    }
    if "max_len" not in rest:
        outputs["seqlens_expanded"] = blank(queries + 1)
        rest["max_seqlen_k"] = 4
    inputs = {"seq_lens": ints(lengths), "req_pool_indices": ints([2, 1]), "req_to_token": pool(), "bs": len(lengths)}
    kernel(**inputs, **outputs, **rest, dsa_index_topk=3, real_page_size=2)
    return {name: tensor.tolist() for name, tensor in outputs.items()}


@each_spec("fused_dsa_decode_metadata")
def test_decode_writes_nothing_past_the_live_length(kernel):
    assert run(kernel, [7, 1], 2, max_len=4) == {
        "cache_seqlens": [7, 1, _],
        "cu_seqlens_k": [0, 7, 8, _],
        "dsa_cache_seqlens": [3, 1, _],
        "dsa_cu_seqlens_k": [0, 3, 4, _],
        "page_table_1": [[200, 201, 202, 203, _], [100, _, _, _, _]],
        "real_page_table": [[100, 101, _], [50, _, _]],
    }


@each_spec("fused_dsa_decode_metadata")
def test_an_empty_batch_writes_only_the_first_offsets(kernel):
    out = run(kernel, [], 0, max_len=4)
    assert out["cu_seqlens_k"] == out["dsa_cu_seqlens_k"] == [0, _]
    assert out["cache_seqlens"] == out["dsa_cache_seqlens"] == [_]


@each_spec("fused_dsa_target_verify_metadata")
def test_verify_adds_the_drafts_and_gives_each_its_whole_request(kernel):
    context_lens = blank(2, 2).T
    assert run(kernel, [2, 0], 4, next_n=2, paged_mqa_ctx_lens_2d=context_lens) == {
        "cache_seqlens": [4, 2, _],
        "cu_seqlens_k": [0, 4, 6, _],
        "seqlens_expanded": [3, 4, 1, 2, _],
        "dsa_cache_seqlens": [3, 3, 1, 2, _],
        "dsa_cu_seqlens_k": [0, 3, 6, 7, 9, _],
        "page_table_1": [[200, 201, 202, 203, _]] * 2 + [[100, 101, _, _, _]] * 2,
        "real_page_table": [[100, 101, _]] * 2 + [[50, _, _]] * 2,
    }
    assert context_lens.tolist() == [[4, 4], [2, 2]]


@each_spec("fused_dsa_draft_extend_metadata")
def test_draft_extend_clamps_padding_requests_whatever_the_hints_say(kernel):
    hints = {"max_extend_len": 1, "max_total_len": 1, "static_extend_len": True}
    assert run(kernel, [5, 1], 4, extend_seq_lens=ints([1, 3]), total_len=4, **hints) == {
        "cache_seqlens": [5, 1, _],
        "cu_seqlens_k": [0, 5, 6, _],
        "seqlens_expanded": [5, 0, 0, 1, _],
        "dsa_cache_seqlens": [3, 0, 0, 1, _],
        "dsa_cu_seqlens_k": [0, 3, 3, 3, 4, _],
        "page_table_1": [[200, 201, 202, 203, _]] + [[100, _, _, _, _]] * 3,
        "real_page_table": [[100, 101, _]] + [[50, _, _]] * 3,
    }


@each_spec("fused_dsa_draft_extend_metadata")
def test_draft_extend_without_queries_still_writes_the_lengths(kernel):
    out = run(kernel, [5, 1], 0, extend_seq_lens=ints([0, 0]), total_len=0, max_extend_len=0, max_total_len=0)
    assert (out["cache_seqlens"], out["cu_seqlens_k"], out["dsa_cu_seqlens_k"]) == ([5, 1, _], [0, 5, 6, _], [0, _])
