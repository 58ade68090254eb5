"""Launching a Triton kernel on its tensors' device, in little host time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime import driver

from kernelcat.compat.pytorch import current_device, current_stream
from kernelcat.kernels.triton import INTERPRETED
from kernelcat.kernels.triton.compat import IS_TESTED
from kernelcat.kernels.triton.compat.ptxas import sound_options
from kernelcat.kernels.triton.runtime import amd
from kernelcat.kernels.triton.runtime.hardware import Gpu

_MEMO_SIZE = 8192
_compiled: dict[tuple[Any, ...], tuple[Callable[..., None], int, Any, tuple[Any, ...]]] = {}
# This also keeps the kernels alive. Triton unloads one that is freed, and `_compiled` has only its address.
_launched: set[Any] = set()
_Tensor = torch.Tensor
_runtime = triton.knobs.runtime
_HookChain: Any = triton.knobs.HookChain if IS_TESTED else None
# Our kernels are tuned and verified with fused multiply-adds, which Triton 3.10 no longer makes by default.
# Its tests for overflow act only in debug mode, but are otherwise built too, for every sum, and then thrown away.
_DEFAULTS = {"enable_fp_fusion": True, "sanitize_overflow": bool(_runtime.debug)}


class Launch(NamedTuple):
    """A launch that went straight to the driver."""

    run: Callable[..., None]
    grid: tuple[int, int, int]
    device_index: int
    function: int
    metadata: Any
    args: tuple[Any, ...]


recordings: dict[int, list[Any]] = {}
"""What each recording thread has done so far (see `replay`). A launch that cannot be repeated ends the recording."""


def cdiv(a: int, b: int) -> int:
    """Like Triton's own, which takes microseconds on the host; so does its `next_power_of_2`."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 1 else 1


class Constants(str):
    """Compile-time values that travel together as one `tl.constexpr` argument. Make them with `constants`.

    It is a string, a digest of the values, because Triton hashes, compares and serialises its constants.
    """

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no constant named {name}")


@functools.cache
def constants(**values: Any) -> Constants:
    # A device function counts by its source, so that editing one does not leave a stale kernel in Triton's cache.
    text = repr({name: getattr(value, "cache_key", value) for name, value in values.items()})
    bundle = Constants(hashlib.sha256(text.encode()).hexdigest()[:24])
    # Wrapped, None would not be None in the interpreter.
    vars(bundle).update({name: None if value is None else tl.constexpr(value) for name, value in values.items()})
    return bundle


def prepare(*_: Any, **__: Any) -> None:
    """Raise now, while another backend can still take the call, if Triton cannot launch in this process."""
    if _runtime.interpret != INTERPRETED:
        raise RuntimeError("TRITON_INTERPRET has changed since Triton was imported")
    if not INTERPRETED:
        driver.active.get_current_device()  # loading the driver needs a C compiler and libcuda


def _lower(args: Iterable[Any], key: list[Any]) -> list[Any]:
    """Replace tensors by addresses, and add to `key` all that Triton could specialise on.

    For an integer that is its width, and whether it is 1 or a multiple of 16, so new lengths seldom miss.
    """
    lowered = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(1 if arg == 1 else (2 if -(2**31) <= arg < 2**31 else 4) + (arg & 15 == 0))
        elif arg is None:
            key.append(None)
        elif kind is float:
            key.append(float)
        elif kind is _Tensor or isinstance(arg, _Tensor):
            key.append(arg.dtype)
            arg = arg.data_ptr()
            key.append(arg & 15)
        elif isinstance(arg, tuple):
            key.append(kind)
            arg = tuple(_lower(arg, key))
        elif hasattr(arg, "block_shape"):  # a tensor descriptor
            key += (arg.base.dtype, *arg.block_shape, getattr(arg, "layout", None))
        else:
            key.append(arg)
        lowered.append(arg)
    return lowered


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def can_launch_directly(index: int) -> bool:
    """Triton's own path is needed to switch devices, to call a profiler's hooks, and on an untested Triton.

    So it is on AMD, where Triton also specialises on whether a tensor is below 2 GiB, and `_lower` does not.
    A hook is a chain of functions, unless someone has put a single function or None in its place.
    """
    if not IS_TESTED or amd.is_target() or index != current_device():
        return False
    before, after = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    if type(before) is _HookChain is type(after):
        return not (before.calls or after.calls)
    return all(hook is None or (type(hook) is _HookChain and not hook.calls) for hook in (before, after))


def ensure_context() -> None:
    """Encoding a tensor descriptor needs a CUDA context, which a new thread gets from its first call to the runtime."""
    torch.cuda.is_current_stream_capturing()


def _completed(options: dict[str, Any]) -> dict[str, Any]:
    return amd.launch_options(_DEFAULTS | options) if amd.is_target() else _DEFAULTS | options


def _vetted(kernel: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    if device.type != "cuda" or INTERPRETED:
        return options
    return sound_options(functools.partial(kernel.run, *args, grid=(1,), warmup=True), options)


def _launch_through_triton(
    kernel: Any, grid: tuple[int, ...], device: torch.device, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    recordings.pop(get_ident(), None)
    with _on(device):
        return kernel.run(*args, grid=grid, warmup=False, **_vetted(kernel, device, args, _completed(options)))


def _is_new(compiled: Any) -> bool:
    new = compiled is not None and compiled not in _launched
    _launched.add(compiled)
    return new


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, /, *args: Any, **options: Any) -> bool:
    """Run `kernel[grid](*args, **options)` on `device`'s current stream. An empty grid does nothing.

    `options` are the launch options, and any of the kernel's trailing `tl.constexpr` parameters.

    A repeat of an earlier launch skips Triton's argument binding, which is most of its host time.
    Returns whether this compiled kernel ran for the first time.
    """
    if 0 in grid:
        return False
    index = device.index
    if index is None or INTERPRETED or not can_launch_directly(index):
        return _is_new(_launch_through_triton(kernel, grid, device, args, options))
    key = [kernel.fn, index, *options, *options.values(), *[args[i] for i in kernel.constexprs if i < len(args)]]
    lowered = _lower(args, key)
    known = _compiled.get(tuple(key))
    if known is None:
        compiled = _launch_through_triton(kernel, grid, device, args, options)
        trailing = tuple(options.get(p.name, p.default) for p in kernel.params[len(args) :])
        if len(_compiled) >= _MEMO_SIZE:
            _compiled.clear()
        _compiled[tuple(key)] = compiled.run, compiled.function, compiled.packed_metadata, trailing
        return _is_new(compiled)
    run, function, metadata, trailing = known
    x, y, z = (*grid, 1, 1)[:3]
    if recordings and (steps := recordings.get(get_ident())) is not None:
        steps.append(Launch(run, (x, y, z), index, function, metadata, (*args, *trailing)))
    run(x, y, z, current_stream(index), function, metadata, None, None, None, *lowered, *trailing)
    return False


def compile_ahead(kernel: Any, device: torch.device, /, *args: Any, **options: Any) -> Any:
    """Compile and load what `launch` would run, so that a later call with other lengths does not have to."""
    return compile_and_load(kernel, device, args, _completed(options))


def compile_and_load(kernel: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The same without our default options, for kernels that may be another package's."""
    with _on(device):
        compiled = kernel.run(*args, grid=(1,), warmup=True, **_vetted(kernel, device, args, options))
        if compiled is not None and device.type == "cuda":
            _ = compiled.run  # Triton loads a kernel when this is first read
    return compiled


def resident_programs(compiled: Any, gpu: Gpu) -> int:
    """How many programs of a kernel from `compile_ahead` one SM holds at a time."""
    if getattr(compiled, "module", None) is None:  # interpreted, or compiled for an absent card
        return 2
    warps = compiled.metadata.num_warps * (2 if gpu.gfx else 1)  # an AMD card has at least the room counted here
    # The driver keeps 1 KiB of shared memory for each program. Each quarter of an SM has 512 registers a thread for
    # its warps, and grants them in eights.
    by_memory = (gpu.shared_bytes + 1024) // (compiled.metadata.shared + 1024)
    by_registers = 4 * (512 // (8 * cdiv(compiled.n_regs, 8))) // warps
    return max(min(by_memory, by_registers, 48 // warps), 1)
