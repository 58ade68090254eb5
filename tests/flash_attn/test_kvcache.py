"""`flash_attn_with_kvcache`: its results, and every byte of the caches afterwards."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelcat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.flash_attn.oracle import (
    DIM,
    FP8,
    HEADS,
    KV_HEADS,
    OPTIONS,
    assert_matches,
    attend,
    offsets,
    options_for,
    randn,
    rotate,
)
from tests.indices.reports import raising, reporting
from tests.support import DEVICE, capture, ints

CACHED, PADDING, ROWS, CAPACITY = [17, 0, 6], [9, 0, 2], [4, 0, 2], 24


class Step:
    """A call on three requests, and what it must give. The caches hold NaN wherever no request has a key.

    Args:
        queries, new: each request's counts. Uneven ones are packed.
        page: a page's size, or None for a row for each request.
        rotary: how many features are rotated.
    """

    def __init__(self, queries, new=None, *, page=None, indexed=False, leftpad=False, rotary=0, dtype=torch.float16):
        self.rows, self.first = ROWS if indexed else range(3), PADDING if leftpad else [0] * 3
        self.page = page or CAPACITY
        self.table = (torch.randperm if page else torch.arange)(5 * CAPACITY // self.page).view(5, -1).to(DEVICE)
        caches = torch.full((2, self.table.numel(), self.page, KV_HEADS, DIM), math.nan, device=DEVICE)
        for i, cached in enumerate(CACHED):
            pages, places = self.slots(i, self.first[i], cached)
            caches[:, pages, places] = randn(2, len(pages), KV_HEADS, DIM, dtype=dtype).float()
        self.before, self.caches = caches, caches.to(dtype)

        self.q = [randn(count, HEADS, DIM, dtype=dtype) for count in queries]
        self.call = {"k_cache": self.caches[0], "v_cache": self.caches[1], "cache_seqlens": ints(CACHED)}
        self.call |= {"q": self.joined(self.q, "cu_seqlens_q"), "return_softmax_lse": True}
        if "cu_seqlens_q" in self.call:
            self.call["max_seqlen_q"] = max(queries)
        self.k, self.v = ([randn(count, KV_HEADS, DIM, dtype=dtype) for count in new or [0] * 3] for _ in "kv")
        if new:
            k, v = self.joined(self.k, "cu_seqlens_k_new"), self.joined(self.v, "cu_seqlens_k_new")
            self.call |= {"k": k, "v": v}
        if page:
            self.call["page_table"] = self.table[: 5 if indexed else 3].int()
        if indexed:
            self.call["cache_batch_idx"] = ints(ROWS)
        if leftpad:
            self.call["cache_leftpad"] = ints(PADDING)
        if rotary:
            angles = 3 * randn(CAPACITY, rotary // 2).float()
            self.call |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}

    def joined(self, requests, offsets_name):
        if len(set(map(len, requests))) == 1:
            return torch.stack(requests)
        self.call[offsets_name] = offsets(map(len, requests))
        return torch.cat(requests)

    def slots(self, request, start, end):
        position = torch.arange(start, end, device=DEVICE)
        return self.table[self.rows[request], position // self.page], position % self.page

    def run(self, **options):
        return flash_attn_with_kvcache(**self.call | options)

    def check(self, result=None, rotary_interleaved=True, rotary_seqlens=None, **options):
        rope = {"rotary_interleaved": rotary_interleaved, "rotary_seqlens": rotary_seqlens}
        outs, lses = result or self.run(**rope, **options)
        if "cu_seqlens_q" in self.call:
            outs, lses = outs.split(list(map(len, self.q))), lses.split(list(map(len, self.q)), 1)
        assert self.call["cache_seqlens"].tolist() == CACHED

        expected, stored = self.before.clone(), self.caches.float()
        for i, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            end = CACHED[i] + len(k)
            if "rotary_cos" in self.call:
                tables = self.call["rotary_cos"], self.call["rotary_sin"]
                start = CACHED[i] if rotary_seqlens is None else int(rotary_seqlens[i])
                # Without a mask, all of a request's queries stand at its first new position.
                in_order = bool(options.keys() & {"causal", "window_size", "attention_chunk"})
                q = rotate(q, *tables, [start + j * in_order for j in range(len(q))], rotary_interleaved)
                k = rotate(k, *tables, range(start, start + len(k)), rotary_interleaved)
            pages, places = self.slots(i, CACHED[i], end)
            expected[:, pages, places] = torch.stack([k.float(), v.float()])
            pages, places = self.slots(i, self.first[i], end)
            assert_matches(outs[i], lses[i], attend(i, q, *expected[:, pages, places], **options), fp8=q.dtype == FP8)
        rounding = torch.finfo(self.caches.dtype).eps if "rotary_cos" in self.call else 0
        torch.testing.assert_close(stored[0], expected[0], atol=rounding / 64, rtol=rounding, equal_nan=True)
        torch.testing.assert_close(stored[1], expected[1], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("indexed", [False, True])
def test_masks_count_from_the_first_key_after_the_padding(backend, name, indexed):
    Step([3] * 3, [3] * 3, indexed=indexed, leftpad=True, rotary=16).check(**options_for(name, 3))


@pytest.mark.parametrize("page", [None, 1, 8])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("new", [None, [1] * 3])
def test_a_decode_step_on_each_form_of_cache(backend, page, indexed, new):
    Step([1] * 3, new, page=page, indexed=indexed).check()


@pytest.mark.parametrize("page", [None, 4])
@pytest.mark.parametrize(("queries", "new"), [([2, 5, 0], [2, 5, 0]), ([1, 4, 2], [3, 0, 1]), ([4, 4, 4], [2, 2, 2])])
def test_queries_and_new_keys_have_counts_of_their_own(backend, page, queries, new):
    Step(queries, new, page=page, leftpad=True, rotary=DIM).check(causal=True, rotary_interleaved=False)


@pytest.mark.parametrize("rotary", [0, 16])
def test_rotary_seqlens_replaces_the_positions_of_a_rotation_if_there_is_one(backend, rotary):
    Step([2] * 3, [2] * 3, rotary=rotary).check(causal=True, rotary_seqlens=ints([3, 11, 0]))


@pytest.mark.parametrize("rotary", [0, 16])
def test_fp8_rows_are_stored_as_they_are_and_scaled_as_they_are_read(backend, rotary):
    scales = {f"{name}_descale": 0.5 + torch.rand(3, KV_HEADS).to(DEVICE) for name in "qkv"}
    Step([2] * 3, [2] * 3, page=8, rotary=rotary, dtype=FP8).check(causal=True, **scales)


@pytest.mark.parametrize("length", [None, 5])
def test_the_length_may_be_one_number_or_the_whole_cache(backend, length):
    q, (k, v) = randn(2, 2, HEADS, DIM), randn(2, 2, 9, KV_HEADS, DIM)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True, return_softmax_lse=True)
    for i in range(2):
        assert_matches(out[i], lse[i], attend(i, q[i], k[i, :length], v[i, :length], causal=True))


def test_qv_reads_a_latent_cache(backend):
    pool, q, qv = randn(4, 8, 1, 576), randn(2, 1, HEADS, 64), randn(2, 1, HEADS, 512)
    table, lengths = ints([3, 0, 1, 2]).view(2, 2), [13, 4]
    keywords = {"qv": qv, "page_table": table, "cache_seqlens": ints(lengths), "return_softmax_lse": True}
    out, lse = flash_attn_with_kvcache(q, pool[..., 512:], pool[..., :512], **keywords)
    for i, length in enumerate(lengths):
        rows = pool[table[i]].flatten(0, 1)[:length]
        assert_matches(out[i], lse[i], attend(i, q[i], rows[..., 512:], rows[..., :512], qv=qv[i]))


class LargestNewTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(returned.alias_info for returned in op._schema.returns):
            self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, the kernels' scratch would count")
@pytest.mark.parametrize("indexed", [False, True])
def test_nothing_as_long_as_a_row_of_the_cache_is_made(indexed):
    """Neither a copy of the cache or the rotary tables, nor a table with an entry for each token."""
    capacity = 1 << 15
    caches, cos = torch.zeros(2, 3, capacity, KV_HEADS, DIM, dtype=torch.float16), randn(capacity, 8)
    q, new = randn(3, 1, HEADS, DIM), randn(2, 3, 1, KV_HEADS, DIM)
    rows = ints([2, 0, 1]) if indexed else None
    with LargestNewTensor() as largest:
        flash_attn_with_kvcache(q, *caches, *new, cos, cos, ints(CACHED), rows, ints(PADDING))
    assert q.numel() <= largest.elements < capacity


@pytest.mark.parametrize(
    ("form", "name", "value"),
    [
        *(({}, "cache_seqlens", value) for value in (CAPACITY - 1, -1, 2**31 - 1, 2**63 - 1)),
        ({"page": 8}, "cache_seqlens", CAPACITY - 1),
        *(({"page": 8, "indexed": True}, "cache_batch_idx", value) for value in (5, -1)),
        *(({"leftpad": True}, "cache_leftpad", value) for value in (CAPACITY + 1, -1)),
        *(({"rotary": 16}, "rotary_seqlens", value) for value in (CAPACITY - 1, -1)),
    ],
)
def test_a_bad_index_spoils_only_its_own_request_which_stores_nothing(form, name, value):
    step = Step([2] * 3, [2] * 3, **form)
    values = step.call.get(name, ints(CACHED)).long()
    out, lse = step.run(causal=True, **{name: values})
    stored = step.caches.clone()
    own = (slice(None), *step.slots(0, CACHED[0], CACHED[0] + 2))
    out[0] = lse[0] = stored[own] = math.nan
    step.caches.copy_(step.before)
    values[0] = value
    with reporting(f"flash_attn_with_kvcache: {name}"):
        got = step.run(causal=True, **{name: values})
    torch.testing.assert_close((*got, step.caches), (out, lse, stored), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("offsets", [[1, 3, 3, 4], [0, 3, 2, 4], [0, 3, 3, 5], [0, -1, 3, 4]])
def test_bad_offsets_of_the_new_keys_store_nothing(offsets):
    step = Step([1, 4, 2], [3, 0, 1], rotary=16)
    with reporting("flash_attn_with_kvcache: cu_seqlens_k_new"):
        out, _ = step.run(cu_seqlens_k_new=ints(offsets))
    assert out.isnan().all()
    torch.testing.assert_close(step.caches.float(), step.before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [15, -1, 2**61])
@pytest.mark.parametrize("name", ["page_table", "cache_batch_idx"])
def test_nothing_is_stored_for_a_page_outside_the_cache(name, value):
    step = Step([1] * 3, [1] * 3, **{"page": 8} if name == "page_table" else {"indexed": True})
    values, stored = step.call[name].long(), step.caches.clone()
    values[0] = value
    with raising(rf"{name}: |block_tables: "):
        step.run(**{name: values})
    for request in (1, 2):  # On a GPU the others have been stored.
        own = (slice(None), *step.slots(request, CACHED[request], CACHED[request] + 1))
        stored[own] = step.caches[own]
    torch.testing.assert_close(step.caches, stored, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("page", [None, 8])
def test_a_length_past_the_capacity_is_an_error_without_appending_too(page):
    with raising(r"seq_lens: |kv_ranges: "):
        Step([1] * 3, page=page).run(cache_seqlens=ints([CAPACITY + 1, 0, 6]))


@pytest.mark.parametrize("value", [4, -1])
@pytest.mark.parametrize("name", ["seqused_q", "seqused_k"])
def test_a_request_cannot_use_its_neighbours_rows(name, value):
    (q, k, v), edges = randn(3, 7, KV_HEADS, DIM), offsets([3, 4])
    want = flash_attn_varlen_func(q, k, v, edges, edges, 4, 4, **{name: ints([3, 2])})
    want[:3] = math.nan
    with reporting(f"flash_attn_varlen_func: {name}"):
        got = flash_attn_varlen_func(q, k, v, edges, edges, 4, 4, **{name: ints([value, 2])})
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    step = Step([1] * 3, [1] * 3, indexed=True, leftpad=True, rotary=16)
    step.call["cache_seqlens"].copy_(ints(PADDING))
    graph, result = capture(step.run, causal=True)
    step.caches.copy_(step.before)
    step.call["cache_seqlens"].copy_(ints(CACHED))
    graph.replay()
    step.check(result, causal=True)


@pytest.mark.parametrize("page", [None, 8])
def test_torch_compile_traces_a_step_whole(page):
    step = Step([2] * 3, [2] * 3, page=page, leftpad=True, rotary=16)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    step.check(compiled(**step.call, causal=True), causal=True)


def test_a_length_that_is_a_number_does_not_recompile():
    def step(q, k_cache, v_cache, length, dropout_p):
        out = flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=length)
        return out, flash_attn_func(q, k_cache, v_cache, dropout_p)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    call = randn(3, 1, HEADS, DIM), *randn(2, 3, CAPACITY, KV_HEADS, DIM)
    compiled(*call, 7, 0.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(*call, 11, 0.0), step(*call, 11, 0.0))
