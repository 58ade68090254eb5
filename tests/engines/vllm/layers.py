"""Single attention layers of vLLM, without an engine round them, beside attention that is written out in full."""

import functools
import itertools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout

from benchmarks.serving.models import LLAMA
from benchmarks.serving.weights import write_model
from kernelcat import get_kernel, trace
from kernelcat.engines.vllm import attention, kernels

HEADS, KV_HEADS, SIZE = 4, 2, 64
SCALE = 2 * SIZE**-0.5
# Each request's tokens, and how many of them are new: a decode, a chunk after a prefix, and a whole prompt.
LENGTHS, NEW = (41, 50, 23), (1, 19, 23)
PADDING = 3  # rows that no request owns, as in a piecewise graph
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

DEFAULTS = {
    "layout": "LBNHC",
    "block_size": 16,
    "cache": "auto",
    "dtype": torch.float32,
    "value_size": SIZE,
    "window": None,
    "chunk": None,  # Llama 4's local attention, which excludes the other options
    "cap": None,
    "alibi": False,
    "sinks": False,
    "causal": True,  # or a list, for the requests
    "spans": None,  # by request, the first and last position of each image
    "layer_has_spans": True,
    "clamped": False,
    "shared": False,  # whether another layer writes the cache
    "output": None,  # "fp8" or "nvfp4"
    "merged": False,  # whether the output goes through context parallelism's merge, here with a rank without keys
}


def _config():
    folder = write_model(LLAMA, Path("model").resolve(), tiny=True)
    settings = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    settings["compilation_config"] = {"mode": 0, "custom_ops": ["none"]}
    return EngineArgs(
        str(folder), skip_tokenizer_init=True, attention_backend="KERNELCAT", **settings
    ).create_engine_config()


class Bench:
    """A layer, its cache of NaN, and the queries, keys and values of all the requests' tokens."""

    def __init__(self, config, **changes):
        assert changes.keys() <= DEFAULTS.keys()
        self.case = case = SimpleNamespace(**DEFAULTS | changes)
        self.config, generator = config, torch.Generator().manual_seed(0)
        config.cache_config.cache_dtype, config.cache_config.block_size = case.cache, case.block_size
        config.model_config.dtype = case.dtype
        config.compilation_config.static_forward_context.clear()
        shapes = (HEADS, SIZE), (KV_HEADS, SIZE), (KV_HEADS, case.value_size)
        self.qkv = [[torch.randn(n, *shape, generator=generator).to(case.dtype) for shape in shapes] for n in LENGTHS]
        self.slopes = [2.0**-head for head in range(1, HEADS + 1)] if case.alibi else None
        self.sinks = 4 + torch.randn(HEADS, generator=generator) if case.sinks else None

        self.writer = self._layer("layers.0")
        self.layer = self._layer("layers.1", kv_sharing_target_layer_name="layers.0") if case.shared else self.writer
        if case.cache in FP8:
            self.writer._k_scale, self.writer._v_scale = torch.tensor([0.02, 0.3]), torch.tensor([0.5, 0.04])
        if case.cache == "fp8":  # as vLLM sets it up for a checkpoint with scales by head
            self.layer._q_scale = torch.tensor([0.03, 0.2])
            self.layer.query_quant = QuantFP8(static=True, group_shape=GroupShape(-1, SIZE * HEADS // KV_HEADS))
        attention.get_dcp_world_size_and_rank = lambda sharded: (2 if case.merged else 1, 0)
        if case.merged:
            self.layer.impl.dcp_world_size, self.layer.impl.num_kv_heads = 2, 1
        spec, names = self.writer.get_kv_cache_config(config).spec, list({"layers.0", self.layer.layer_name})
        self.builder = self.layer.attn_backend.get_builder_cls()(spec, names, config, torch.device("cpu"))

        columns = -(-max(LENGTHS) // case.block_size)
        self.table = 1 + torch.randperm(len(LENGTHS) * columns, generator=generator).view(len(LENGTHS), -1).int()
        shape = 2, 1 + self.table.numel(), KV_HEADS, case.block_size, SIZE + case.value_size
        order = KVCacheLayout[case.layout].stride_order
        pool = torch.full([shape[axis] for axis in order], torch.nan).to(FP8.get(case.cache, case.dtype))
        for layer in (self.writer, self.layer):
            layer.bind_kv_cache(pool.permute([order.index(axis) for axis in range(5)])[1].view(spec.dtype))

    def _layer(self, name, **more):
        case = self.case
        if case.chunk:
            return ChunkedLocalAttention(
                HEADS, SIZE, SCALE, case.chunk, KV_HEADS, cache_config=self.config.cache_config, prefix=name
            )
        more |= {"per_layer_sliding_window": case.window, "logits_soft_cap": case.cap, "alibi_slopes": self.slopes}
        more |= {"use_mm_prefix": case.layer_has_spans, "mm_prefix_clamp_sliding_window": case.clamped}
        more |= {"head_size_v": case.value_size, "cache_config": self.config.cache_config, "sinks": self.sinks}
        with set_default_torch_dtype(case.dtype):
            return Attention(HEADS, SIZE, SCALE, KV_HEADS, prefix=name, **more)

    def step(self, runs):
        """Store and attend. `runs` maps requests to the first and the end of their new tokens."""
        case, size = self.case, self.case.block_size
        parts = zip(*([x[first:end] for x in self.qkv[request]] for request, (first, end) in runs.items()), strict=True)
        q, k, v = (
            torch.cat([*rows, torch.full_like(rows[0][:1], torch.nan).expand(PADDING, -1, -1)]) for rows in parts
        )
        places = [(request, place) for request, run in runs.items() for place in range(*run)]
        slots = torch.tensor(
            [int(self.table[request, place // size]) * size + place % size for request, place in places]
        )
        counts = [end - first for first, end in runs.values()]
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        lengths = torch.tensor([end for _, end in runs.values()], dtype=torch.int32)
        common = CommonAttentionMetadata(
            *(starts, starts, lengths, len(runs), len(slots), max(counts), int(lengths.max())),
            block_table_tensor=self.table[list(runs)],
            slot_mapping=slots,
            causal=case.causal if isinstance(case.causal, bool) else torch.tensor(case.causal)[list(runs)].int(),
            seq_lens_cpu_upper_bound=lengths,
            mm_req_doc_ranges=case.spans and {row: case.spans.get(request, []) for row, request in enumerate(runs)},
        )
        metadata = self.builder.build(0, common)
        if case.merged:
            attention.get_dcp_group = lambda: SimpleNamespace(all_gather=lambda queries, dim: queries)
            metadata.sharded, self.layer.impl._combine = True, lambda out, lse, group, return_lse: (out, lse)
        with set_forward_context(metadata, self.config, slot_mapping={"layers.0": slots}):
            out = self.writer(q.flatten(1), k, v)
            out = self.layer(q.flatten(1), None, None) if case.shared else out
        out = self._quantised_output(q, metadata) if case.output else out
        return out[: len(slots)].view(len(slots), HEADS, -1)

    def _quantised_output(self, q, metadata):
        """Call the layer as vLLM's fusion pass does, and decode the result as the next matrix product would."""
        attend = functools.partial(self.layer.impl.forward, self.layer, q, None, None, self.layer.kv_cache, metadata)
        if self.case.output == "fp8":
            return attend(torch.empty_like(q, dtype=torch.float8_e4m3fn), torch.tensor(0.01)).float() * 0.01
        packed, blocks = torch.empty(len(q), HEADS, SIZE // 2, dtype=torch.uint8), HEADS * SIZE // 16
        scales = torch.empty(128, blocks, dtype=torch.float8_e4m3fn)
        attend(packed, torch.tensor([500.0]), scales)
        codes = torch.stack([packed & 15, packed >> 4], -1).view(len(q), blocks, 16).long()
        by_row = scales.float().view(blocks // 4, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, blocks)
        return torch.cat([_E2M1, -_E2M1])[codes] * by_row[: len(q), :, None] / 500

    def _by_query_head(self, scale):
        return scale.repeat_interleave(HEADS // KV_HEADS)[:, None]

    def _visible(self, request):
        case, p = self.case, torch.arange(LENGTHS[request])[:, None]
        j, causal = p.T, case.causal if isinstance(case.causal, bool) else case.causal[request]
        behind, ahead = (p - j < (case.window or 1000)), (j - p < (case.window or 1000))
        visible = behind & (j <= p if causal else ahead) & (j // (case.chunk or 1000) == p // (case.chunk or 1000))
        for first, last in (case.spans or {}).get(request, []) if case.layer_has_spans else []:
            visible |= (first <= p) & (p <= last) & (first <= j) & (j <= last) & (behind | (not case.clamped))
        return visible

    def expected(self, request):
        case, (q, k, v) = self.case, (x.float() for x in self.qkv[request])
        rounded = lambda x, scale, dtype: (x / scale).to(dtype).float() * scale  # noqa: E731
        if case.cache in FP8:
            k = rounded(k, self.writer._k_scale[:, None], FP8[case.cache])
            v = rounded(v, self.writer._v_scale[:, None], FP8[case.cache])
        if case.cache == "fp8":
            q = rounded(q, self._by_query_head(self.layer._q_scale), torch.float8_e4m3fn)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        scores, positions = torch.einsum("phd,jhd->hpj", q, k) * SCALE, torch.arange(len(q))
        if case.cap:
            scores = case.cap * torch.tanh(scores / case.cap)
        if case.alibi:
            scores -= torch.tensor(self.slopes)[:, None, None] * (positions[:, None] - positions).abs()
        weights = scores.masked_fill(~self._visible(request), -torch.inf).exp()
        total = weights.sum(-1, keepdim=True) + (self.sinks.exp()[:, None, None] if case.sinks else 0)
        return torch.einsum("hpj,jhd->phd", weights / total, v)

    def error(self):
        """Of a step after one that filled the cache, relative to the largest output."""
        cached = {request: (0, LENGTHS[request] - NEW[request]) for request in (0, 1)}
        self.step(cached)
        found = self.step({request: (length - NEW[request], length) for request, length in enumerate(LENGTHS)})
        expected = torch.cat([self.expected(request)[-new:] for request, new in enumerate(NEW)])
        return float((found - expected).abs().max() / expected.abs().max())


def errors(cases):
    with set_current_vllm_config(config := _config()):
        return {name: Bench(config, **case).error() for name, case in cases.items()}


def _on_triton():
    """The batch-invariant mode has no reference, and only a pinned handle takes CPU tensors to Triton's interpreter."""
    kernels.warm_up = lambda *args, **kwargs: None
    for name in ("paged_attention", "write_paged_kv"):
        setattr(kernels, name, get_kernel(f"attention.{name}", "triton"))
    # Unlike a GPU, BLAS sums a row of a product in an order that depends on the row's place.
    numpy.matmul = lambda a, b, dtype=None: (a[:, None] * b.T.copy()).sum(-1, dtype=dtype)


def in_two_schedules():
    """A request's outputs alone in one step, and among others in a chunk, a decode and a chunk. Also the specs used."""
    _on_triton()
    with set_current_vllm_config(config := _config()), trace() as calls:
        alone = Bench(config, window=20).step({1: (0, 50)})
        bench = Bench(config, window=20)
        steps = {1: (0, 31), 0: (0, 3)}, {1: (31, 32), 0: (3, 4)}, {1: (32, 50), 2: (0, 2)}
        cut = torch.cat([bench.step(runs)[: runs[1][1] - runs[1][0]] for runs in steps])
    return alone, cut, bench.expected(1), {spec.label for spec, _, _ in calls.served if "paged_attention" in spec.op}


def merged_with_a_spoiled_row():
    """vLLM's merge of two ranks' results for two tokens, where the first rank's kernel has spoiled the first token."""
    from vllm.v1.attention.ops.dcp import _lse_weighted_combine

    from kernelcat.engines.vllm import kernels
    from kernelcat.engines.vllm.bounds import LayerMask

    def spoiling(*_, **__):
        return torch.tensor([torch.nan, 1.0]).view(2, 1, 1), torch.tensor([[torch.nan], [0.0]])

    q, indices = torch.zeros(2, 1, 1), torch.zeros(2, dtype=torch.int32)
    layer = kernels.LayerKernels({"return_lse": True}, LayerMask(), False)
    with mock.patch.object(kernels, "paged_attention", spoiling):
        out, lse = layer.attend(q, q, q, kernels.KernelcatMetadata(indices[None], indices, indices, 1))
    outputs, lses = torch.stack([out, torch.full_like(out, 3.0)]), torch.stack([lse, torch.zeros_like(lse)])
    return _lse_weighted_combine(outputs, lses).flatten()
