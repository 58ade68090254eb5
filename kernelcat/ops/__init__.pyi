# Written by `python -m tests.release.stub`. Each handle has the signature of its op's reference.
# ruff: noqa: E501, I001
# fmt: off

import collections.abc
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from kernelcat.registry.handle import Kernel
from kernelcat.ops.rope.mrope import apply_interleaved_rope_triton as _apply_interleaved_rope_triton
from kernelcat.ops.rope.apply_rope import apply_rope as _apply_rope
from kernelcat.ops.metadata.token_tables import build_causal_swa_page_indices as _build_causal_swa_page_indices
from kernelcat.ops.metadata.windows import build_pa_page_table as _build_pa_page_table
from kernelcat.ops.metadata.token_tables import build_page_table_positions as _build_page_table_positions
from kernelcat.ops.rope.tables import build_rope_table as _build_rope_table
from kernelcat.ops.metadata.unified_indices import build_unified_kv_indices as _build_unified_kv_indices
from kernelcat.ops.recurrent.causal_conv1d import causal_conv1d as _causal_conv1d
from kernelcat.ops.linear.chunk_gated_delta_rule import chunk_gated_delta_rule as _chunk_gated_delta_rule
from kernelcat.ops.recurrent.compress_kv import compress_kv as _compress_kv
from kernelcat.ops.metadata.tokens import compute_position_triton as _compute_position_triton
from kernelcat.ops.slots.context import context_attention_fwd as _context_attention_fwd
from kernelcat.ops.recurrent.copy_states import copy_states as _copy_states
from kernelcat.ops.parallel.combine import correct_attn_out as _correct_attn_out
from kernelcat.ops.parallel.indices import create_dcp_kv_indices as _create_dcp_kv_indices
from kernelcat.ops.parallel.combine import dcp_lse_combine_triton as _dcp_lse_combine_triton
from kernelcat.ops.parallel.pack import dcp_pack_a2a_send as _dcp_pack_a2a_send
from kernelcat.ops.slots.decode import decode_attention_fwd as _decode_attention_fwd
from kernelcat.ops.slots.grouped_rope import decode_attention_fwd_grouped_rope as _decode_attention_fwd_grouped_rope
from kernelcat.ops.parallel.indices import dsa_cp_interleave_q_seqs_kernel as _dsa_cp_interleave_q_seqs_kernel
from kernelcat.ops.metadata.tokens import expand_prefill_causally as _expand_prefill_causally
from kernelcat.ops.slots.extend import extend_attention_fwd as _extend_attention_fwd
from kernelcat.ops.metadata.block_tables import fill_block_tables as _fill_block_tables
from kernelcat.ops.metadata.paged_step import fill_paged_metadata as _fill_paged_metadata
from kernelcat.ops.sparse.select_decode import flash_decode_with_topk_idx as _flash_decode_with_topk_idx
from kernelcat.ops.sparse.flash_mla import flash_mla_with_kvcache_sm120 as _flash_mla_with_kvcache_sm120
from kernelcat.ops.sparse.select_prefill import flash_prefill_with_topk_index as _flash_prefill_with_topk_index
from kernelcat.ops.metadata.dsa_step import fused_dsa_decode_metadata as _fused_dsa_decode_metadata
from kernelcat.ops.metadata.dsa_step import fused_dsa_draft_extend_metadata as _fused_dsa_draft_extend_metadata
from kernelcat.ops.metadata.dsa_step import fused_dsa_target_verify_metadata as _fused_dsa_target_verify_metadata
from kernelcat.ops.rope.gated_norm_rope import fused_qk_gemma_rmsnorm_rope_gate as _fused_qk_gemma_rmsnorm_rope_gate
from kernelcat.ops.cache.swa_store import fused_qk_norm_rope_swa_store as _fused_qk_norm_rope_swa_store
from kernelcat.ops.linear.fused_recurrent import fused_recurrent_gated_delta_rule as _fused_recurrent_gated_delta_rule
from kernelcat.ops.linear.fused_recurrent import fused_recurrent_kda_fwd as _fused_recurrent_kda_fwd
from kernelcat.ops.recurrent.gated_delta_rule import gated_delta_rule as _gated_delta_rule
from kernelcat.ops.recurrent.gated_rms_norm import gated_rms_norm as _gated_rms_norm
from kernelcat.ops.metadata.kv_splits import get_num_kv_splits_triton as _get_num_kv_splits_triton
from kernelcat.ops.indexer.scores import index_scores as _index_scores
from kernelcat.ops.slots.qsa import kda_qwen38_qsa_sm121 as _kda_qwen38_qsa_sm121
from kernelcat.ops.cache.paged_write import launch_reshape_and_cache_flash as _launch_reshape_and_cache_flash
from kernelcat.ops.cache.paged_write import launch_reshape_and_cache_shuffle_5d as _launch_reshape_and_cache_shuffle_5d
from kernelcat.ops.linear.lightning_attention import lightning_attention as _lightning_attention
from kernelcat.ops.linear.lightning_attention import linear_decode_forward_triton as _linear_decode_forward_triton
from kernelcat.ops.recurrent.mamba2 import mamba2 as _mamba2
from kernelcat.ops.merge.merge_state import merge_state_triton as _merge_state_triton
from kernelcat.ops.merge.merge_states import merge_states as _merge_states
from kernelcat.ops.slots.suffix import merge_suffix_attention_in_place as _merge_suffix_attention_in_place
from kernelcat.ops.rope.mla_fp8 import mla_quantize_and_rope_for_fp8 as _mla_quantize_and_rope_for_fp8
from kernelcat.ops.paged.move import move_paged_kv as _move_paged_kv
from kernelcat.ops.metadata.decode_step import normal_decode_set_metadata as _normal_decode_set_metadata
from kernelcat.ops.metadata.tree_mask import pack_tree_mask as _pack_tree_mask
from kernelcat.ops.padding.rows import pad_draft_extend_query as _pad_draft_extend_query
from kernelcat.ops.padding.rows import pad_sequence_with_mask as _pad_sequence_with_mask
from kernelcat.ops.indexer.pool import pool_index_keys as _pool_index_keys
from kernelcat.ops.rope.tables import precompute_freqs_cis as _precompute_freqs_cis
from kernelcat.ops.metadata.windows import prepare_swa_spec_page_table_triton as _prepare_swa_spec_page_table_triton
from kernelcat.ops.metadata.topk_slots import prepare_trtllm_nope_sparse_metadata as _prepare_trtllm_nope_sparse_metadata
from kernelcat.ops.sparse.fp4 import quantize_fp4_indexer_tensor as _quantize_fp4_indexer_tensor
from kernelcat.ops.rope.rms_normalize import rms_normalize_triton as _rms_normalize_triton
from kernelcat.ops.linear.seg_la import seg_la_fwd as _seg_la_fwd
from kernelcat.ops.indexer.blocks import select_blocks as _select_blocks
from kernelcat.ops.indexer.selection import select_keys as _select_keys
from kernelcat.ops.metadata.tokens import seqlens_expand_triton as _seqlens_expand_triton
from kernelcat.ops.sparse.sparse_attention import sparse_attention as _sparse_attention
from kernelcat.ops.sparse.fp4 import store_fp4_index_k_cache as _store_fp4_index_k_cache
from kernelcat.ops.indexer.top_k import top_k_positions as _top_k_positions
from kernelcat.ops.metadata.topk_slots import transform_index_page_table_decode as _transform_index_page_table_decode
from kernelcat.ops.metadata.topk_slots import transform_index_page_table_prefill as _transform_index_page_table_prefill
from kernelcat.ops.rope.mrope import triton_ernie45_rope_fused_inplace as _triton_ernie45_rope_fused_inplace
from kernelcat.ops.rope.mrope import triton_mrope_fused as _triton_mrope_fused
from kernelcat.ops.sparse.scoped_decode import triton_sparse_attn_decode as _triton_sparse_attn_decode
from kernelcat.ops.sparse.mla import triton_sparse_mla_fwd as _triton_sparse_mla_fwd
from kernelcat.ops.slots.mtp import unified_attention_3d_mtp_func as _unified_attention_3d_mtp_func
from kernelcat.ops.padding.rows import unpad_draft_extend_output as _unpad_draft_extend_output
from kernelcat.ops.slots.verify import verify_splitkv_fwd as _verify_splitkv_fwd
from kernelcat.ops.sparse.fp8_rows import write_fp8_rows as _write_fp8_rows
from kernelcat.ops.indexer.write import write_index_keys as _write_index_keys
from kernelcat.ops.paged.write import write_paged_kv as _write_paged_kv
from kernelcat.ops.slots import can_use_kda_qwen38_qsa_sm121 as can_use_kda_qwen38_qsa_sm121
from kernelcat.ops.slots import qwen38_qsa_sm121_varlen as qwen38_qsa_sm121_varlen
def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, cu_seqlens_q: torch.Tensor | None = None, cu_seqlens_k: torch.Tensor | None = None, max_seqlen_q: int | None = None, q_ranges: torch.Tensor | None = None, kv_ranges: torch.Tensor | None = None, layout: str = 'NHD', causal: bool = True, sm_scale: float | None = None, window_left: int = -1, chunk_size: int = 0, sink_tokens: int = 0, sinks: torch.Tensor | None = None, logit_cap: float = 0.0, alibi_slopes: torch.Tensor | None = None, k_scale: float | torch.Tensor | None = None, v_scale: float | torch.Tensor | None = None, out: torch.Tensor | None = None, return_lse: bool = False, position_offsets: torch.Tensor | None = None, logn_length: int = 0, relative_bias: torch.Tensor | None = None, relative_max_distance: int = 0, custom_mask: torch.Tensor | None = None, tree_mask: torch.Tensor | None = None, block_sparse: collections.abc.Sequence[int] | None = None, shift_cos_sin: torch.Tensor | None = None, shift_is_neox: bool = True, k_block_scales: torch.Tensor | None = None, v_block_scales: torch.Tensor | None = None, q_scale: float | torch.Tensor | None = None, out_dtype: torch.dtype | None = None, out_scale: float | torch.Tensor | None = None, out_block_scales: torch.Tensor | None = None, window_right: int = -1, key_bounds: torch.Tensor | None = None, qv: torch.Tensor | None = None, out_scales_swizzled: bool = False) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]: ...
def _paged_attention(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, block_tables: torch.Tensor, cu_seqlens_q: torch.Tensor, seq_lens: torch.Tensor, max_seqlen_q: int, *, kv_layout: str = 'NHD', causal: bool = True, sm_scale: float | None = None, window_left: int = -1, chunk_size: int = 0, sink_tokens: int = 0, sinks: torch.Tensor | None = None, logit_cap: float = 0.0, alibi_slopes: torch.Tensor | None = None, k_scale: float | torch.Tensor | None = None, v_scale: float | torch.Tensor | None = None, out: torch.Tensor | None = None, return_lse: bool = False, position_offsets: torch.Tensor | None = None, logn_length: int = 0, relative_bias: torch.Tensor | None = None, relative_max_distance: int = 0, custom_mask: torch.Tensor | None = None, tree_mask: torch.Tensor | None = None, block_sparse: collections.abc.Sequence[int] | None = None, cache_capacity: int = 0, shift_cos_sin: torch.Tensor | None = None, shift_is_neox: bool = True, k_block_scales: torch.Tensor | None = None, v_block_scales: torch.Tensor | None = None, q_scale: float | torch.Tensor | None = None, cache_indirection: torch.Tensor | None = None, out_dtype: torch.dtype | None = None, out_scale: float | torch.Tensor | None = None, out_block_scales: torch.Tensor | None = None, window_right: int = -1, key_bounds: torch.Tensor | None = None, qv: torch.Tensor | None = None, out_scales_swizzled: bool = False) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]: ...

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

def _handle(reference: Callable[_Parameters, _Result]) -> Kernel[_Parameters, _Result]: ...

apply_interleaved_rope_triton = _handle(_apply_interleaved_rope_triton)
apply_rope = _handle(_apply_rope)
attention = _handle(_attention)
build_causal_swa_page_indices = _handle(_build_causal_swa_page_indices)
build_pa_page_table = _handle(_build_pa_page_table)
build_page_table_positions = _handle(_build_page_table_positions)
build_rope_table = _handle(_build_rope_table)
build_unified_kv_indices = _handle(_build_unified_kv_indices)
causal_conv1d = _handle(_causal_conv1d)
chunk_gated_delta_rule = _handle(_chunk_gated_delta_rule)
compress_kv = _handle(_compress_kv)
compute_position_triton = _handle(_compute_position_triton)
context_attention_fwd = _handle(_context_attention_fwd)
copy_states = _handle(_copy_states)
correct_attn_out = _handle(_correct_attn_out)
create_dcp_kv_indices = _handle(_create_dcp_kv_indices)
dcp_lse_combine_triton = _handle(_dcp_lse_combine_triton)
dcp_pack_a2a_send = _handle(_dcp_pack_a2a_send)
decode_attention_fwd = _handle(_decode_attention_fwd)
decode_attention_fwd_grouped_rope = _handle(_decode_attention_fwd_grouped_rope)
dsa_cp_interleave_q_seqs_kernel = _handle(_dsa_cp_interleave_q_seqs_kernel)
expand_prefill_causally = _handle(_expand_prefill_causally)
extend_attention_fwd = _handle(_extend_attention_fwd)
fill_block_tables = _handle(_fill_block_tables)
fill_paged_metadata = _handle(_fill_paged_metadata)
flash_decode_with_topk_idx = _handle(_flash_decode_with_topk_idx)
flash_mla_with_kvcache_sm120 = _handle(_flash_mla_with_kvcache_sm120)
flash_prefill_with_topk_index = _handle(_flash_prefill_with_topk_index)
fused_dsa_decode_metadata = _handle(_fused_dsa_decode_metadata)
fused_dsa_draft_extend_metadata = _handle(_fused_dsa_draft_extend_metadata)
fused_dsa_target_verify_metadata = _handle(_fused_dsa_target_verify_metadata)
fused_qk_gemma_rmsnorm_rope_gate = _handle(_fused_qk_gemma_rmsnorm_rope_gate)
fused_qk_norm_rope_swa_store = _handle(_fused_qk_norm_rope_swa_store)
fused_recurrent_gated_delta_rule = _handle(_fused_recurrent_gated_delta_rule)
fused_recurrent_kda_fwd = _handle(_fused_recurrent_kda_fwd)
gated_delta_rule = _handle(_gated_delta_rule)
gated_rms_norm = _handle(_gated_rms_norm)
get_num_kv_splits_triton = _handle(_get_num_kv_splits_triton)
index_scores = _handle(_index_scores)
kda_qwen38_qsa_sm121 = _handle(_kda_qwen38_qsa_sm121)
launch_reshape_and_cache_flash = _handle(_launch_reshape_and_cache_flash)
launch_reshape_and_cache_shuffle_5d = _handle(_launch_reshape_and_cache_shuffle_5d)
lightning_attention = _handle(_lightning_attention)
linear_decode_forward_triton = _handle(_linear_decode_forward_triton)
mamba2 = _handle(_mamba2)
merge_state_triton = _handle(_merge_state_triton)
merge_states = _handle(_merge_states)
merge_suffix_attention_in_place = _handle(_merge_suffix_attention_in_place)
mla_quantize_and_rope_for_fp8 = _handle(_mla_quantize_and_rope_for_fp8)
move_paged_kv = _handle(_move_paged_kv)
normal_decode_set_metadata = _handle(_normal_decode_set_metadata)
pack_tree_mask = _handle(_pack_tree_mask)
pad_draft_extend_query = _handle(_pad_draft_extend_query)
pad_sequence_with_mask = _handle(_pad_sequence_with_mask)
paged_attention = _handle(_paged_attention)
pool_index_keys = _handle(_pool_index_keys)
precompute_freqs_cis = _handle(_precompute_freqs_cis)
prepare_swa_spec_page_table_triton = _handle(_prepare_swa_spec_page_table_triton)
prepare_trtllm_nope_sparse_metadata = _handle(_prepare_trtllm_nope_sparse_metadata)
quantize_fp4_indexer_tensor = _handle(_quantize_fp4_indexer_tensor)
rms_normalize_triton = _handle(_rms_normalize_triton)
seg_la_fwd = _handle(_seg_la_fwd)
select_blocks = _handle(_select_blocks)
select_keys = _handle(_select_keys)
seqlens_expand_triton = _handle(_seqlens_expand_triton)
sparse_attention = _handle(_sparse_attention)
store_fp4_index_k_cache = _handle(_store_fp4_index_k_cache)
top_k_positions = _handle(_top_k_positions)
transform_index_page_table_decode = _handle(_transform_index_page_table_decode)
transform_index_page_table_prefill = _handle(_transform_index_page_table_prefill)
triton_ernie45_rope_fused_inplace = _handle(_triton_ernie45_rope_fused_inplace)
triton_mrope_fused = _handle(_triton_mrope_fused)
triton_sparse_attn_decode = _handle(_triton_sparse_attn_decode)
triton_sparse_mla_fwd = _handle(_triton_sparse_mla_fwd)
unified_attention_3d_mtp_func = _handle(_unified_attention_3d_mtp_func)
unpad_draft_extend_output = _handle(_unpad_draft_extend_output)
verify_splitkv_fwd = _handle(_verify_splitkv_fwd)
write_fp8_rows = _handle(_write_fp8_rows)
write_index_keys = _handle(_write_index_keys)
write_paged_kv = _handle(_write_paged_kv)
can_use_apply_interleaved_rope_triton: Callable[..., bool]
can_use_apply_rope: Callable[..., bool]
can_use_attention: Callable[..., bool]
can_use_build_causal_swa_page_indices: Callable[..., bool]
can_use_build_pa_page_table: Callable[..., bool]
can_use_build_page_table_positions: Callable[..., bool]
can_use_build_rope_table: Callable[..., bool]
can_use_build_unified_kv_indices: Callable[..., bool]
can_use_causal_conv1d: Callable[..., bool]
can_use_chunk_gated_delta_rule: Callable[..., bool]
can_use_compress_kv: Callable[..., bool]
can_use_compute_position_triton: Callable[..., bool]
can_use_context_attention_fwd: Callable[..., bool]
can_use_copy_states: Callable[..., bool]
can_use_correct_attn_out: Callable[..., bool]
can_use_create_dcp_kv_indices: Callable[..., bool]
can_use_dcp_lse_combine_triton: Callable[..., bool]
can_use_dcp_pack_a2a_send: Callable[..., bool]
can_use_decode_attention_fwd: Callable[..., bool]
can_use_decode_attention_fwd_grouped_rope: Callable[..., bool]
can_use_dsa_cp_interleave_q_seqs_kernel: Callable[..., bool]
can_use_expand_prefill_causally: Callable[..., bool]
can_use_extend_attention_fwd: Callable[..., bool]
can_use_fill_block_tables: Callable[..., bool]
can_use_fill_paged_metadata: Callable[..., bool]
can_use_flash_decode_with_topk_idx: Callable[..., bool]
can_use_flash_mla_with_kvcache_sm120: Callable[..., bool]
can_use_flash_prefill_with_topk_index: Callable[..., bool]
can_use_fused_dsa_decode_metadata: Callable[..., bool]
can_use_fused_dsa_draft_extend_metadata: Callable[..., bool]
can_use_fused_dsa_target_verify_metadata: Callable[..., bool]
can_use_fused_qk_gemma_rmsnorm_rope_gate: Callable[..., bool]
can_use_fused_qk_norm_rope_swa_store: Callable[..., bool]
can_use_fused_recurrent_gated_delta_rule: Callable[..., bool]
can_use_fused_recurrent_kda_fwd: Callable[..., bool]
can_use_gated_delta_rule: Callable[..., bool]
can_use_gated_rms_norm: Callable[..., bool]
can_use_get_num_kv_splits_triton: Callable[..., bool]
can_use_index_scores: Callable[..., bool]
can_use_launch_reshape_and_cache_flash: Callable[..., bool]
can_use_launch_reshape_and_cache_shuffle_5d: Callable[..., bool]
can_use_lightning_attention: Callable[..., bool]
can_use_linear_decode_forward_triton: Callable[..., bool]
can_use_mamba2: Callable[..., bool]
can_use_merge_state_triton: Callable[..., bool]
can_use_merge_states: Callable[..., bool]
can_use_merge_suffix_attention_in_place: Callable[..., bool]
can_use_mla_quantize_and_rope_for_fp8: Callable[..., bool]
can_use_move_paged_kv: Callable[..., bool]
can_use_normal_decode_set_metadata: Callable[..., bool]
can_use_pack_tree_mask: Callable[..., bool]
can_use_pad_draft_extend_query: Callable[..., bool]
can_use_pad_sequence_with_mask: Callable[..., bool]
can_use_paged_attention: Callable[..., bool]
can_use_pool_index_keys: Callable[..., bool]
can_use_precompute_freqs_cis: Callable[..., bool]
can_use_prepare_swa_spec_page_table_triton: Callable[..., bool]
can_use_prepare_trtllm_nope_sparse_metadata: Callable[..., bool]
can_use_quantize_fp4_indexer_tensor: Callable[..., bool]
can_use_rms_normalize_triton: Callable[..., bool]
can_use_seg_la_fwd: Callable[..., bool]
can_use_select_blocks: Callable[..., bool]
can_use_select_keys: Callable[..., bool]
can_use_seqlens_expand_triton: Callable[..., bool]
can_use_sparse_attention: Callable[..., bool]
can_use_store_fp4_index_k_cache: Callable[..., bool]
can_use_top_k_positions: Callable[..., bool]
can_use_transform_index_page_table_decode: Callable[..., bool]
can_use_transform_index_page_table_prefill: Callable[..., bool]
can_use_triton_ernie45_rope_fused_inplace: Callable[..., bool]
can_use_triton_mrope_fused: Callable[..., bool]
can_use_triton_sparse_attn_decode: Callable[..., bool]
can_use_triton_sparse_mla_fwd: Callable[..., bool]
can_use_unified_attention_3d_mtp_func: Callable[..., bool]
can_use_unpad_draft_extend_output: Callable[..., bool]
can_use_verify_splitkv_fwd: Callable[..., bool]
can_use_write_fp8_rows: Callable[..., bool]
can_use_write_index_keys: Callable[..., bool]
can_use_write_paged_kv: Callable[..., bool]
relative_bias: Any
