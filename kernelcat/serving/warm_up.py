"""Compiling all that a model will need before it serves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import NVFP4
from kernelcat.registry import settings
from kernelcat.registry.op import Op
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.serving.model_calls import ALIASES, BUILDERS, MADE_HERE, CallBuilder, Keywords, LayerShape
from kernelcat.verification.verify import refusal

# Each request's new tokens: a decode step, drafts and a prompt. A launcher compiles for other lengths by itself.
_NEW_TOKENS = (1, 4, 160)
_ON_SLOT_LISTS = ("attention.decode_attention_fwd", "attention.extend_attention_fwd")
_ONLY_PAGED = (torch.int8, NVFP4)


def _ops_named(names: Collection[str] | None, kv_dtype: torch.dtype | None) -> list[Op]:
    if names is None:
        names = [name for name in BUILDERS if name not in _ON_SLOT_LISTS or kv_dtype not in _ONLY_PAGED]
    if isinstance(names, str):
        raise TypeError(f"warm_up: ops: expected a collection of names, got the string {names!r}")
    full = [name if name in BUILDERS else f"attention.{name}" for name in names]
    if not full or not BUILDERS.keys() >= set(full):
        known = ", ".join(name.partition(".")[2] for name in BUILDERS)
        raise ValueError(f"warm_up: ops: expected some of {known}, got {list(names)}")
    return [CATALOG.op(name) for name in dict.fromkeys(full)]


def _check(model: LayerShape, ops: Sequence[Op], workers: int | None) -> None:
    sizes = {name: getattr(model, name) for name in ("heads", "kv_heads", "head_dim", "v_dim", "page_size")}
    sizes["branches"] = model.options.get("branches", 1)
    for name, size in (sizes | ({} if workers is None else {"workers": workers})).items():
        if type(size) is not int or size < 1:
            raise ValueError(f"warm_up: {name}: expected a positive integer, got {size!r}")
    for name in ("dtype", "kv_dtype", "index_dtype", "slot_dtype"):
        if not isinstance(getattr(model, name), torch.dtype):
            raise TypeError(f"warm_up: {name}: expected a torch.dtype, got {getattr(model, name)!r}")
    if model.shared_kv and model.v_dim > model.head_dim:
        raise ValueError(f"warm_up: v_dim: expected at most head_dim with shared_kv, got {model.v_dim}")
    taken = {name for op in ops for name in op.signature.parameters}
    for name in model.options:
        if name in MADE_HERE:
            raise TypeError(f"warm_up: {name} follows from the dims and the batch, and cannot be given")
        if name not in taken and ALIASES.get(name) not in taken:
            raise TypeError(f"warm_up: {name} is an argument of none of {', '.join(op.name for op in ops)}")


def _check_caches(caches: Any, ops: Sequence[Op], device: torch.device) -> None:
    tensors = isinstance(caches, (list, tuple)) and all(x is None or isinstance(x, torch.Tensor) for x in caches)
    if not tensors or not 1 <= len(caches) <= len(POOLS):
        raise TypeError(f"warm_up: caches: expected a tuple of {', '.join(POOLS)}, or of the first of them")
    if strays := [cache.device for cache in caches if cache is not None and cache.device != device]:
        raise ValueError(f"warm_up: caches: expected tensors on {device}, got one on {strays[0]}")
    if not any(op.name == "attention.move_paged_kv" for op in ops):
        raise TypeError("warm_up: caches: expected None, since move_paged_kv is not among the ops")


def calls_for(model: LayerShape, ops: Sequence[Op], device: torch.device) -> list[tuple[Op, Keywords]]:
    # A cyclic cache has room for only so many new tokens at a time.
    options, most = model.options, max(_NEW_TOKENS)
    reaches = [reach for reach in (options.get("window_left", -1), options.get("chunk_size", 0) - 1) if reach >= 0]
    if options.get("cache_capacity") and reaches:
        most = max(options["cache_capacity"] - options.get("sink_tokens", 0) - min(reaches), 1)
    batches = [CallBuilder(model, min(new, most), device) for new in _NEW_TOKENS]
    names = {op: op.signature.parameters.keys() for op in ops}
    return [(op, call) for op in ops for batch in batches for call in BUILDERS[op.name](batch, names[op])]


def _compile_together(
    calls: Sequence[tuple[KernelSpec, Keywords]], device: torch.device, workers: int | None, show: bool
) -> None:
    """Ask the launchers, with tensors on the host, which kernels they need, and compile those in threads."""
    from kernelcat.kernels.triton.runtime import aot
    from kernelcat.serving.forks import usable_cores
    from kernelcat.serving.progress import progress

    if aot.INTERPRETED:
        return
    wanted: dict[str, tuple[str, aot.KernelRequest]] = {}
    for spec, call in calls:
        found: list[aot.KernelRequest] = []
        # A launcher of another package may refuse such tensors. It then compiles when it is really called.
        with torch.cuda.device(device), aot.requesting(found.append), contextlib.suppress(Exception):
            CATALOG.launcher(spec)(**call)
        wanted |= {request.key: (spec.op, request) for request in found}
    silent: Callable[[str, str], None] = lambda *_: None  # noqa: E731
    with progress(len(wanted)) if show and wanted else contextlib.nullcontext(silent) as step:
        requests = [request for _, request in wanted.values()]
        for request in aot.load_in_threads(requests, device, workers or usable_cores()):
            step(f"{wanted[request.key][0]} {request.kernel.__name__}", "compiled")


def _serving(op: Op, call: Keywords) -> list[KernelSpec]:
    """The spec that gets this call, then those that a tuning file may give it to at other batch sizes."""
    first, tuning = CATALOG.get_kernel(op.name).select(**call), settings.current().tuning
    words = [word for entry in (tuning.entries if tuning else ()) if entry.op == op.name for word in entry.prefer]
    if not words:
        return [first]
    with settings.use_tuning(None):
        untuned = CATALOG.get_kernel(op.name).select(**call)
    named = [spec for spec in CATALOG.specs(op.name) if any(map(spec.answers_to, words)) and not refusal(spec, call)]
    return list(dict.fromkeys([first, untuned, *named]))


def warm_up(
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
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
    """Compile and load the kernels of one kind of layer, so that no batch size or length compiles afterwards.

    Call it once for each kind of layer, under the settings that will hold while serving. Returns the spec that serves
    each op.

    Args:
        v_dim: the width of the values, if not `head_dim`. With `shared_kv` they are the start of the keys, as in MLA.
        kv_dtype: of the cache, if not `dtype`. uint8 means NVFP4.
        index_dtype: of offsets, lengths and block tables.
        slot_dtype: of `kv_indices`, `slots` and `positions`. The int32 ones of a `PagedStep` are always covered.
        ops: by default `paged_attention`, `write_paged_kv`, `attention`, `decode_attention_fwd`,
            `extend_attention_fwd`, `context_attention_fwd`, `fill_paged_metadata` (which `PagedBatch` calls) and
            `move_paged_kv`; for an int8 or NVFP4 cache, without the decode and extend ops, which take neither.
        device: by default the current GPU. On the CPU the calls are checked, and nothing is compiled.
        workers: compilations at a time, by default one for each core.
        progress: whether to show it on stderr.
        caches: `(k_cache, v_cache)` and any block scales, as `move_paged_kv` will get them, if that is not one dense
            layer at a time. Its kernels are compiled for their strides. They are left as they are.
        packed: `attention` will only get packed batches, so its padded forms need no compiling.
        options: the ops' arguments as the layer will pass them, such as `window_left=127` or `sinks=tensor`. Each goes
            to the ops that have it. A tensor that follows the batch, such as `tree_mask`, may come from any batch.
    """
    v_dim = head_dim if v_dim is None else v_dim
    options = {name: value for name, value in options.items() if value is not None}
    dtypes = dtype, kv_dtype or dtype, index_dtype, slot_dtype
    chosen = _ops_named(ops, kv_dtype)
    device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    device = torch.empty(0, device=device).device  # with its index, since other threads have another current GPU
    if caches is not None:
        _check_caches(caches, chosen, device)
    model = LayerShape(heads, kv_heads, head_dim, v_dim, shared_kv, *dtypes, page_size, options, caches or (), packed)
    _check(model, chosen, workers)

    calls = calls_for(model, chosen, device)
    serving = [_serving(op, call) for op, call in calls]
    if device.type == "cuda":
        twins = zip(serving, calls_for(model, chosen, torch.device("cpu")), strict=True)
        pairs = [(spec, call) for specs, (_, call) in twins for spec in specs]
        if compiled := [(spec, call) for spec, call in pairs if spec.backend is KernelBackend.TRITON]:
            _compile_together(compiled, device, workers, progress)
        # The real calls are the guarantee. They also finish what depends on the card, such as a tile that must shrink.
        for (op, call), (_, *others) in zip(calls, serving, strict=True):
            CATALOG.get_kernel(op.name)(**call)
            for spec in others:
                CATALOG.get_kernel(op.name, spec.backend, name=spec.name)(**call)
        torch.cuda.synchronize(device)
    return {specs[0].op: specs[0] for specs in serving}
