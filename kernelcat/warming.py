"""`warm_up` and `warming_up`: compiling and checking all that a model will need, before it serves."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch

from kernelcat.registry.spec import KernelSpec
from kernelcat.serving.call_rehearsal import rehearse_once
from kernelcat.serving.interception import preparing
from kernelcat.serving.layer_rehearsal import LayerRehearsal, check_caches, ops_named
from kernelcat.serving.model_calls import LayerShape
from kernelcat.serving.warm_up import rehearse


def _check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"warm_up: {name}: expected a positive integer, got {size!r}")


def _check_dtypes(**dtypes: Any) -> None:
    for name, dtype in dtypes.items():
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"warm_up: {name}: expected a torch.dtype, got {dtype!r}")


def warm_up(
    heads: Any = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    *,
    config: Any = None,
    v_dim: int | None = None,
    shared_kv: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    page_size: int = 16,
    index_dtype: torch.dtype = torch.int32,
    slot_dtype: torch.dtype = torch.int64,
    ops: Collection[str] | None = None,
    device: torch.device | str | None = None,
    workers: int | None = None,
    progress: bool = True,
    caches: Sequence[torch.Tensor | None] | None = None,
    packed: bool = False,
    **options: Any,
) -> dict[str, KernelSpec]:
    """Compile a model's kernels, so that no batch size or length compiles afterwards, and check them on this device.

    `warm_up(config)` covers all the layers that `attention_layers(config)` builds. `warm_up(heads, kv_heads, head_dim)`
    covers one kind of attention layer. Call it under the settings that will hold while serving.

    Each kernel is compared with the reference on small batches. A spec that differs, or fails to compile or load, is
    struck from selection in this process with a `StruckWarning`, and the next one is warmed up. Returns the spec that
    serves each op.

    Args:
        config: as for `attention_layers`. It may also come first, in place of the dims.
        v_dim: the width of the values, if not `head_dim`. With `shared_kv` they are the start of the keys, as in MLA.
        kv_dtype: of the cache, if not `dtype`. uint8 means NVFP4.
        index_dtype: of offsets, lengths and block tables. With a config, of `req_to_token`.
        slot_dtype: of `kv_indices`, `slots` and `positions`. The int32 ones of a `PagedStep` are always covered.
        ops: by default `paged_attention`, `write_paged_kv`, `attention`, `decode_attention_fwd`,
            `extend_attention_fwd`, `context_attention_fwd`, `fill_paged_metadata` (which `PagedBatch` calls) and
            `move_paged_kv`; for an int8 or NVFP4 cache, without the decode and extend ops, which take neither.
        device: by default the current GPU. Nothing is compiled for the CPU.
        workers: compilations at a time, by default one for each core.
        progress: whether to show it on stderr.
        caches: `(k_cache, v_cache)` and any block scales, as `move_paged_kv` will get them, if that is not one dense
            layer at a time. Its kernels are compiled for their strides. They are left as they are.
        packed: `attention` will only get packed batches, so its padded forms need no compiling.
        options: the ops' arguments as the layer will pass them, such as `window_left=127` or `sinks=tensor`. Each goes
            to the ops that have it. A tensor's values are not read, and one that follows the batch, such as
            `tree_mask`, may come from any batch. With a config, they are the arguments of `attention_layers` and of
            `new_cache`, whose `index_dtype` is `index_key_dtype` here. `trees=True` and `saves_states=True` add such
            steps.
    """
    if config is None and kv_heads is None and head_dim is None and not isinstance(heads, int):
        config, heads = heads, None
    options = {name: value for name, value in options.items() if value is not None}
    _check_sizes(page_size=page_size, workers=1 if workers is None else workers)
    _check_dtypes(dtype=dtype, kv_dtype=kv_dtype or dtype, index_dtype=index_dtype, slot_dtype=slot_dtype)
    device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    device = torch.empty(0, device=device).device  # with its index, since other threads have another current GPU

    if config is not None:
        from kernelcat.inventory.model_rehearsal import ModelRehearsal

        others = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "v_dim": v_dim, "ops": ops}
        others |= {"caches": caches, "shared_kv": shared_kv or None, "packed": packed or None}
        if given := [name for name, value in others.items() if value is not None]:
            raise TypeError(f"warm_up: {given[0]}: expected none, since the config describes the layers")
        model = ModelRehearsal(config, dtype, kv_dtype, page_size, index_dtype, options)
        return rehearse(model, device, workers, progress)

    if kv_heads is None or head_dim is None:
        raise TypeError("warm_up: expected a model's config, or heads, kv_heads and head_dim")
    v_dim = head_dim if v_dim is None else v_dim
    _check_sizes(heads=heads, kv_heads=kv_heads, head_dim=head_dim, v_dim=v_dim, branches=options.get("branches", 1))
    chosen, dtypes = ops_named(ops, kv_dtype), (dtype, kv_dtype or dtype, index_dtype, slot_dtype)
    if caches is not None:
        check_caches(caches, chosen, device)
    layer = LayerShape(heads, kv_heads, head_dim, v_dim, shared_kv, *dtypes, page_size, options, caches or (), packed)
    return rehearse(LayerRehearsal(layer, chosen), device, workers, progress)


def warming_up(workers: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Within the block, each new kind of call in this thread is warmed up as by `warm_up`, before it runs.

    It is for an engine's own layouts: the kernels are compiled and checked for the strides, dtypes and options of the
    call, on tensors of the warm-up's own. That covers `paged_attention`, `write_paged_kv`, `apply_rope`,
    `fill_block_tables`, `pack_tree_mask`, the recurrent ops `causal_conv1d`, `gated_delta_rule` and `mamba2`, and the
    sparse ops `select_keys`, `select_blocks`, `write_index_keys`, `write_fp8_rows` and `sparse_attention`. Other ops,
    pinned handles and calls in a CUDA graph's capture just run.
    """
    _check_sizes(workers=1 if workers is None else workers)
    return preparing(lambda op, call: rehearse_once(op, call, workers))
