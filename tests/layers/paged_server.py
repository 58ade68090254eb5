"""One attention layer of an engine on the paged ops, and the dense attention that it must equal."""

import torch

from kernelcat import get_kernel
from kernelcat.layers import PagedBatch
from kernelcat.ops.common.cases import Inputs
from kernelcat.ops.rope.cases.parts import make_table
from tests.support import DEVICE

HEADS, KV_HEADS, DIM = 4, 2, 64
WRITE, ATTEND, MOVE = (get_kernel(f"attention.{op}") for op in ("write_paged_kv", "paged_attention", "move_paged_kv"))


class Server:
    """Pages are handed out in a random order, and hold NaN whenever they are free."""

    def __init__(self, page, rows, width, max_tokens=64, window_left=-1, longest=None, dtype=None, **cyclic):
        self.make, self.page, self.window_left = Inputs(DEVICE), page, window_left
        self.dtype = dtype or (torch.float16 if DEVICE == "cuda" else torch.float32)
        pages = rows * -(-width // page)
        self.free, self.owned = self.make.permutation(pages).tolist(), [[] for _ in range(rows)]
        self.caches = self.make.poison(2, pages, page, KV_HEADS, DIM, dtype=self.dtype)
        self.table = self.make.poison(rows, -(-width // page) * page, dtype=torch.int32)
        self.cos_sin = make_table(self.make, longest or width, DIM, torch.float32)
        self.batch, self.sink_tokens = (
            PagedBatch(self.table, page, 16, max_tokens, **cyclic),
            cyclic.get("sink_tokens", 0),
        )

    def reserve(self, row, entries):
        while (start := len(self.owned[row]) * self.page) < entries:
            self.owned[row].append(self.free.pop())
            self.table[row, start : start + self.page] = self.owned[row][-1] * self.page + torch.arange(self.page)

    def release(self, row):
        self.caches[:, self.owned[row]], self.table[row] = torch.nan, -7777
        self.free += self.owned[row]
        self.owned[row] = []

    def tokens(self, *shape):
        return self.make.normal(*shape, (HEADS + 2 * KV_HEADS) * DIM, dtype=self.dtype)

    def __call__(self, qkv, step):
        q = WRITE(qkv, *self.caches, step.slots, positions=step.positions, cos_sin=self.cos_sin)
        tables = step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
        options = {
            name: getattr(step, name) for name in ("position_offsets", "tree_mask", "cache_capacity", "sink_tokens")
        }
        return ATTEND(q, *self.caches, *tables, window_left=self.window_left, **options)

    def check(self, out, history):
        """`out` must be the last rows of causal attention over one request's `history` of packed tokens."""
        q, k, v = history.double().unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        j = torch.arange(len(history), device=DEVICE)
        q, k = get_kernel("attention.apply_rope", "reference")(q, k, j, self.cos_sin)
        p = j[len(j) - len(out) :, None]
        seen = (j <= p) & ((self.window_left < 0) | (j >= p - self.window_left) | (j < self.sink_tokens))
        q, k, v = (x.transpose(0, 1) for x in (q[p[:, 0]], k, v))
        wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(0, 1)
        tolerance = 1e-5 if self.dtype == torch.float32 else 4e-3
        torch.testing.assert_close(out.double(), wanted, atol=tolerance, rtol=tolerance)
