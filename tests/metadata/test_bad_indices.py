"""What a bad request gets from the kernels, and that its neighbours stay right."""

from types import SimpleNamespace

import pytest

from kernelcat import BadIndexError, check_indices, get_kernel
from tests.metadata.tensors import _, blank, pool
from tests.support import case, ints, tensor

pytest.importorskip("triton")

FAR = 2**31 - 1


def run(op, blamed, *args, **options):
    """Past the handle, which on a CPU would refuse the values at once. With `blamed` None, nothing may be reported."""
    returned = get_kernel(f"attention.{op}", "triton").bind(*args, **options)(*args, **options)
    if blamed is None:
        check_indices(wait=True)
    else:
        with pytest.raises(BadIndexError, match=rf"^attention\.{op}: {blamed}"):
            check_indices(wait=True)
    return returned


def paged_step(blamed, rows, prefixes, table=None, tokens=None, **options):
    """Pool row r has the slots from 100 * r on, in three pages."""
    batch = len(rows) * options.get("branches", 1)
    tokens = tokens or batch * options.get("count", 1)
    out = {"block_tables": blank(batch, 3), "cu_seqlens_q": blank(batch + 1), "seq_lens": blank(batch)}
    names = ["positions", "slots", "requests"]
    if "parents" in options:
        names.append("position_offsets")
        out["tree_mask"] = blank(tokens, 1)
    out |= {name: blank(tokens) for name in names}
    given = {"req_to_token": pool(3, 12) if table is None else table, "page_size": 4}
    run("fill_paged_metadata", blamed, **out, **given, pool_rows=tensor(rows), prefix_lens=tensor(prefixes), **options)
    return SimpleNamespace(**{name: values.tolist() for name, values in out.items()})


@pytest.mark.parametrize(
    ("blamed", "row", "prefix"),
    [
        ("pool_rows", 3, 2),
        ("pool_rows", 2**32 + 1, 2),
        ("prefix_lens", 1, -1),
        ("prefix_lens", 1, 12),
        ("prefix_lens", 1, 2**32 + 2),
        ("prefix_lens", 1, 2**63 - 1),
    ],
)
def test_a_bad_request_of_a_paged_step_has_no_pages_and_no_slots(blamed, row, prefix):
    step = paged_step(blamed, [2, row, 0], [5, prefix, 0])
    assert (step.seq_lens, step.slots, step.positions) == ([6, -1, 1], [205, -1, 0], [5, -1, 0])
    assert step.block_tables == [[50, 51, _], [-1, -1, -1], [0, _, _]]


@pytest.mark.parametrize(
    ("offsets", "edges", "lengths", "slots"),
    [
        ([0, 1, 9, 4], [0, 1, 4, 4], [1, -1, -1], [0, -1, -1, -1]),
        ([0, 1, 4, 3], [0, 1, 4, 4], [1, -1, -1], [0, -1, -1, -1]),
        ([0, 1, 3, -1], [0, 1, 3, 4], [1, 2, -1], [0, 100, 101, -1]),
        ([1, 1, 3, 4], [0, 4, 4, 4], [-1, -1, -1], [-1, -1, -1, -1]),
    ],
)
def test_the_requests_before_a_bad_offset_stay_right(offsets, edges, lengths, slots):
    step = paged_step("offsets", [0, 1, 2], [0, 0, 0], tokens=4, offsets=ints(offsets))
    assert (step.cu_seqlens_q, step.seq_lens, step.slots) == (edges, lengths, slots)


@pytest.mark.parametrize(
    ("prefixes", "options", "slots"),
    [
        ([5, 0, 5], {}, [-1, 0, -1]),
        ([5, 0, 4], {"count": 2}, [-1, -1, 0, 1, -1, -1]),
        ([1, 0, 6], {"cache_capacity": 8}, [-1, 0, -1]),
        ([1, 0, 5], {"branches": 2}, [-1, -1, 0, 4, -1, -1]),
    ],
)
def test_two_requests_on_one_pool_row_store_nothing(prefixes, options, slots):
    step = paged_step("pool_rows", [1, 0, 1], prefixes, **options)
    assert step.slots == slots and step.seq_lens[0] == step.seq_lens[-1] == step.block_tables[0][0] == -1


def test_two_rows_that_share_their_last_page_store_nothing():
    table = pool(3, 12)
    table[2] = table[1]
    assert paged_step("pool_rows", [1, 0, 2], [5, 5, 5], table).slots == [-1, 5, -1]


@pytest.mark.slow
def test_a_shared_row_is_found_among_many_requests():
    rows, pages, slots = ints([1, *[-1] * 255, 0, 1]), blank(258, 1), blank(258)
    buffers = pages, blank(259), blank(258), blank(258), slots, blank(258)
    run("fill_paged_metadata", "pool_rows", *buffers, pool(2, 4), rows, rows * 0 + 2, 4)
    assert slots.tolist() == [-1] * 256 + [2, -1]


def test_padding_chunks_and_empty_requests_may_repeat_a_row():
    step = paged_step(None, [1, -1, 1, -1, 1], [0, -7, 1, FAR, 2], tokens=6, offsets=ints([0, 2, 3, 3, 4, 5]))
    assert (step.seq_lens, step.slots) == ([2, 0, 1, 0, 3], [100, 101, -1, -1, 102, -1])


@pytest.mark.parametrize(("column", "slot"), [(4, 105), (4, 8), (4, -1), (6, 7)])
def test_slots_that_form_no_page_are_not_stored_into(column, slot):
    table = pool(3, 12)
    table[1, column] = slot
    step = paged_step("req_to_token", [1, 0], [6, 0], table)
    assert (step.slots, step.block_tables) == ([-1, 0], [[25, -1, _], [0, _, _]])


def test_a_tree_with_a_cycle_spoils_only_its_request():
    step = paged_step("parents", [1, 0], [0, 0], count=3, parents=ints([[-1, 2, 1], [-1, 0, 0]]))
    assert (step.slots, step.position_offsets) == ([-1, -1, -1, 0, 1, 2], [-1, -1, -1, 0, 1, 1])


@pytest.mark.parametrize(("blamed", "row", "length"), [("pool_rows", -1, 2), ("lengths", 1, 13), ("lengths", 1, -1)])
def test_a_bad_request_does_not_get_the_padding_page(blamed, row, length):
    pages, lengths = blank(3, 3), blank(3)
    run("fill_block_tables", blamed, pages, lengths, pool(3, 12), ints([2, row, 9]), ints([5, length, 0]), 4)
    assert (lengths.tolist(), pages.tolist()) == ([5, -1, 0], [[50, 51, _], [-1, -1, -1], [_, _, _]])


def test_a_bad_prefix_hides_the_later_trees():
    bits, depths = blank(6, 1), blank(6)
    run("pack_tree_mask", "prefix_lens", bits, depths, tensor([1, 1, 0, 1, 1, 1] * 3).bool(), 2, ints([1, -1, 1]))
    assert (bits[:, 0].tolist(), depths.tolist()) == ([1, 3, 1, 2, 1, 2], [0, 1, -1, -1, -1, -1])


def test_a_bad_length_counts_as_nothing_in_a_decode_step():
    lengths, offsets, pages = blank(3), blank(4), blank(3, 4)
    run(
        "normal_decode_set_metadata",
        "seq_lens",
        lengths,
        offsets,
        pages,
        pool(),
        ints([2, 1, 0]),
        4,
        ints([4, 12, 0]),
        1,
        4,
    )
    assert (lengths.tolist(), offsets.tolist()) == ([5, -1, 1], [0, 5, 5, 6])
    assert pages.tolist() == [[50, 51, _, _], [-1, -1, -1, _], [0, _, _, _]]


def test_a_slot_that_the_mapping_lacks_has_no_window_page():
    pages, window, kv_pool = blank(2, 1), blank(2, 1), SimpleNamespace(full_to_swa_index_mapping=ints([8] * 100))
    step = blank(2), blank(3), pages, pool(), ints([1, 0]), 1, ints([1, 1]), 0, 4, window, kv_pool
    run("normal_decode_set_metadata", "req_to_token", *step)
    assert (pages.tolist(), window.tolist()) == ([[25], [0]], [[-1], [2]])


def test_a_slot_past_32_bits_does_not_pass_for_a_small_one():
    table = tensor([[2**32 + 5, 5 - 2**32]])
    assert run("transform_index_page_table_decode", None, table, ints([[0, 1]])).tolist() == [[FAR, -FAR - 1]]
    pages = blank(1, 2)
    run("normal_decode_set_metadata", None, blank(1), blank(2), pages, table, ints([0]), 2, ints([2]), 0, 1)
    assert pages.tolist() == [[FAR, -FAR - 1]]


@pytest.mark.parametrize("size", [-1, 9])
def test_the_tokens_from_a_bad_size_on_belong_to_nobody(size):
    new, lengths = ints([2, size, 1]), ints([5, 9, 7])
    assert run("seqlens_expand_triton", "extend_seq_lens", new, lengths, 4, 2).tolist() == [4, 5, -1, -1]
    positions, starts = run("compute_position_triton", "extend_seq_lens", lengths, new, 4)
    assert (positions.tolist(), starts.tolist()) == ([5, 6, -1, -1], [0, -1, -1])
    call = case("expand_prefill_causally", new=(2, 1, 1), cached=(3,)) | {"extend_seq_lens": new}
    tokens = run("expand_prefill_causally", "extend_seq_lens", **call)
    assert tokens.seq_lens_casual.tolist() == [4, 5, -1, -1]
    assert tokens.req_pool_indices_repeated.tolist() == [int(call["req_pool_indices"][0])] * 2 + [-1, -1]


@pytest.mark.parametrize(("size", "visible", "offsets"), [(-1, [2, -1, -1], [0, 2, 2, 2]), (1, [-1] * 3, [0] * 4)])
def test_queries_whose_request_is_uncertain_select_nothing(size, visible, offsets):
    call = case("fused_dsa_draft_extend_metadata", lengths=(2, 3), new=(1, 2), width=4)
    call["extend_seq_lens"][1] = size
    run("fused_dsa_draft_extend_metadata", "extend_seq_lens", **call)
    assert call["seqlens_expanded"][:3].tolist() == call["dsa_cache_seqlens"][:3].tolist() == visible
    assert call["dsa_cu_seqlens_k"][:4].tolist() == offsets
    assert call["page_table_1"][1:3, :4].unique().tolist() == call["real_page_table"][1:3, 0].unique().tolist() == [-1]


@pytest.mark.parametrize(
    ("blamed", "start", "size", "slots"),
    [("extend_start_loc", 3, 2, [-1, -1, -1]), ("extend_seq_lens", 1, -2, [-1]), ("extend_seq_lens", 1, FAR, [-1])],
)
def test_a_bad_segment_lists_no_slots(blamed, start, size, slots):
    lists = ints([0, 1, 2, 3]), ints([10, 11, 12]), ints([0, start, 3]), ints([1, size, 1]), ints([20, 21, 22, 23])
    offsets, joined, cached = run("build_unified_kv_indices", blamed, *lists, 3)
    assert offsets.diff().tolist() == [2, len(slots), 2] and cached.tolist() == [1, -1, 1]
    assert joined[: offsets[-1]].tolist() == [10, 20, *slots, 12, 23]


@pytest.mark.parametrize("offsets", [[0, 2, 3, 4], [0, 0, 4, 4], [0, 1, 3, 3], [0, 2, 2, 4], [0, 2**30 - 1, 3, 4]])
def test_offsets_that_are_not_the_scan_of_the_hosts_lengths_choose_nothing(offsets):
    call = pool(), ints([[0]] * 4), [1, 2, 1]
    slots = run("transform_index_page_table_prefill", "cu_seqlens_q", *call, cu_seqlens_q=ints(offsets))
    assert slots.tolist() == [[-1]] * 4


def test_a_bad_request_keeps_no_window():
    table, kept = run(
        "build_pa_page_table", "req_pool_indices", pool(), ints([3, 1]), ints([4, 4]), ints([1] * 3), 1, 2, 3, None
    )
    assert (table.tolist(), kept.tolist()) == ([[-1, -1, -1], [100, 103, 0]], [-1, 2])


def test_attention_on_a_bad_step_is_nan_for_that_request_alone():
    step = paged_step("pool_rows", [0, 3], [1, 1])
    q, cache = blank(2, 1, 16).half(), blank(1, 4, 1, 16).half()
    tables = (ints(values) for values in (step.block_tables, step.cu_seqlens_q, step.seq_lens))
    out = run("paged_attention", "seq_lens", q, cache, cache, *tables, 1)
    assert (out[0] == _).all() and out[1].isnan().all()
