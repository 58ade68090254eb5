"""Launchers of the delta rule with checkpoints: chunked on tensor cores, or stepped for what those cannot take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.linear import delta_solve
from kernelcat.kernels.triton.linear.addressing import dot_size, indices
from kernelcat.kernels.triton.linear.delta_scan import scan_chunks
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK, clear_surplus, number_chunks
from kernelcat.kernels.triton.linear.delta_step import count_sequences, step_tokens
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, constants, launch

_CHUNK: int = CHUNK.value
_ALARM = Alarm("attention.chunk_gated_delta_rule", "cu_seqlens", slots="initial_state_indices")


class _Checkpoints:
    """Room for the checkpoints of any lengths, so that the kernels are queued before the host knows their number."""

    def __init__(self, q: Tensor, v: Tensor, bounds: Tensor | None) -> None:
        batch, tokens, _, key_dim = q.shape
        self.firsts: Tensor | None = None
        self._counts: Tensor | None = None
        self._copied: Any = None
        room = cdiv(tokens, _CHUNK)
        if bounds is not None:
            room = min(tokens, (tokens + (_CHUNK - 1) * max(bounds.shape[0] - 1, 1)) // _CHUNK)
            self.firsts = number_chunks(bounds, tokens, room)
            self._fetch(self.firsts[-2:])
        self.states = q.new_empty((batch, room, *v.shape[2:], key_dim))
        if self.firsts is not None:
            clear_surplus(self.states, self.firsts, returned=self._counts is None)

    def _fetch(self, counts: Tensor) -> None:
        if counts.is_cpu:
            self._counts = counts
        elif counts.is_cuda and not torch.cuda.is_current_stream_capturing():
            self._counts = counts.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(counts.device).record_event()

    def used(self) -> Tensor:
        """Waits for the count, not for the kernels. A CUDA graph, whose lengths may change, keeps all the room.

        So does a call with bad offsets: the caller may look for more checkpoints than were counted.
        """
        if self._counts is None:
            return self.states
        if self._copied is not None:
            self._copied.synchronize()
        total, known = self._counts.tolist()
        return self.states[:, :total] if known == self.states.shape[1] else self.states


def key_width(key_dim: int) -> int:
    """The solve multiplies tiles of keys and of tokens, which ptxas may miscompile if their swizzles differ."""
    return max(dot_size(key_dim), _CHUNK)


def solve_options(gpu: Gpu, width: int) -> dict[str, int]:
    """On Hopper three programs fit on an SM at the price of a few spills, and hide each other's latency."""
    return {"maxnreg": 168} if gpu.has_wgmma and width <= 128 else {}


def _scan_options(gpu: Gpu, width: int, rows: int, buffers_values: bool) -> dict[str, int]:
    # A buffer holds a chunk's q, k, Z and P, and perhaps its values. The rest is for changes of layout.
    buffers = (gpu.shared_bytes - 2 * rows * width) // (2 * _CHUNK * (3 * width + _CHUNK + rows * buffers_values))
    # Cards whose tensor cores read registers alone keep one stage there, and need more warps not to spill.
    from_registers = gpu.multiplies_from_registers
    warps = 8 if width > 128 or rows >= (64 if from_registers else 128) else 4
    return {"BV": rows, "STAGES": max(min(buffers + from_registers, 3), 1), "num_warps": warps}


def scan_tilings(gpu: Gpu, states: int, width: int, value_dim: int, buffers_values: bool) -> list[dict[str, int]]:
    """The options of a scan of so many `states`, and those for other numbers.

    Wide programs share more of their loads; narrow ones finish sooner while each has an SM to itself.
    """
    narrow = min(dot_size(value_dim), 64 if width <= 128 else 32)
    wide = min(dot_size(value_dim), 128) if gpu.has_wgmma and width <= 128 else narrow
    order = (narrow, wide) if states * cdiv(value_dim, narrow) <= gpu.sm_count else (wide, narrow)
    return [_scan_options(gpu, width, rows, buffers_values) for rows in order]


def _scan(device: torch.device, states: int, width: int, value_dim: int, *args: Any) -> None:
    options, other = scan_tilings(gpu_of(device), states, width, value_dim, buffers_values=False)
    if launch(scan_chunks, (states * cdiv(value_dim, options["BV"]),), device, *args, **options):
        compile_ahead(scan_chunks, device, *args, **other)


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
) -> tuple[Tensor, None, Tensor]:
    batch, tokens, heads, key_dim = q.shape
    _, _, value_heads, value_dim = v.shape
    sequences, width, device = count_sequences(q, cu_seqlens), key_width(key_dim), q.device
    alarm = _ALARM.on(device)
    checkpoints = _Checkpoints(q, v, cu_seqlens)
    entries = batch * checkpoints.states.shape[1] * value_heads
    o = q.new_empty(v.shape)
    solutions = q.new_empty((entries, _CHUNK, width + _CHUNK))
    factors = q.new_empty((entries, delta_solve.FACTORS.value), dtype=torch.float32)
    dims = constants(
        HV=value_heads,
        GROUP=value_heads // heads,
        K=key_dim,
        V=value_dim,
        BK=width,
        NORMALISE=bool(use_qk_l2norm_in_kernel),
    )
    launch(
        delta_solve.solve_chunks,
        (entries,),
        device,
        strided(q),
        strided(k),
        g,
        *g.stride(),
        beta,
        *beta.stride(),
        *indices(cu_seqlens),
        checkpoints.firsts,
        sequences,
        tokens,
        key_dim**-0.5 if scale is None else float(scale),
        solutions,
        factors,
        o,
        dims,
        **solve_options(gpu_of(device), width),
    )
    _scan(
        device,
        sequences * value_heads,
        width,
        value_dim,
        strided(q),
        strided(k),
        strided(v),
        strided(initial_state),
        *indices(None if initial_state is None else initial_state_indices),
        *indices(cu_seqlens),
        checkpoints.firsts,
        sequences,
        tokens,
        0 if initial_state is None else initial_state.shape[0],
        checkpoints.states.shape[1],
        alarm,
        solutions,
        factors,
        o,
        checkpoints.states,
        dims,
        initial_state is not None and bool(inplace_update),
    )
    return o, None, checkpoints.used()


def stepped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
) -> tuple[Tensor, None, Tensor]:
    alarm = _ALARM.on(q.device)
    checkpoints = _Checkpoints(q, v, cu_seqlens)
    o = q.new_zeros(v.shape)
    step_tokens(
        (q, k, v, g, beta),
        o,
        initial_state,
        initial_state if inplace_update else None,
        cu_seqlens,
        scale,
        use_qk_l2norm_in_kernel,
        alarm,
        slots=initial_state_indices,
        checkpoints=checkpoints.states,
        firsts=checkpoints.firsts,
    )
    return o, None, checkpoints.used()
