"""A layer's linear maps: loading them, their LoRA adapters, and quantised input for the last of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat import get_kernel
from kernelcat.compat.pytorch import has_forward_pre_hooks
from kernelcat.guards.indices import report
from kernelcat.layers.attention.buffers import PreciseBuffers
from kernelcat.layers.attention.lora import AdapterSlots
from kernelcat.layers.attention.parts import NVFP4, storage
from kernelcat.layers.attention.steps import per_token
from kernelcat.layers.attention.weights import Checkpoint, Part
from kernelcat.layers.paged_step import PagedStep

_QUANTIZED = (torch.float8_e4m3fn, torch.float8_e5m2, NVFP4)

_write = get_kernel("attention.write_paged_kv")


class Projections(PreciseBuffers):
    """Each projection is an `nn.Linear` that a user may replace with any module."""

    o_proj: nn.Module
    _like: Tensor

    def __init__(self, factory: Mapping[str, Any]) -> None:
        super().__init__()
        # It follows `to`, and so keeps the activations' dtype and device whatever replaces the projections.
        self.register_buffer("_like", torch.empty(0, **factory), persistent=False)
        self._parts: dict[str, Sequence[Part]] = {}
        self._biased: dict[str, bool] = {}
        self._adapters, self._adapter_slots = nn.ModuleDict(), 0
        self._out_dtype: torch.dtype | None = None
        self._out_scale = 1.0
        self._weight_block: Sequence[int] | None = None

    def load_weights(self, weights: Mapping[str, Tensor], prefix: str = "") -> None:
        """Copy this rank's share of a Hugging Face attention layer, whose tensors' names start with `prefix`.

        A missing, misshapen or unknown tensor under the prefix is an error, and then nothing is copied. fp8 matrices
        are dequantised. The quantised tensors of a projection that you have replaced are left to you.
        """
        checkpoint = Checkpoint(weights, prefix, self._weight_block)
        self._plan(checkpoint)
        checkpoint.commit()

    def reserve_adapters(self, slots: int, rank: int) -> None:
        """Make room for `slots` LoRA adapters of at most `rank`, all of them empty."""
        if slots < 1 or rank < 1:
            raise ValueError(f"slots and rank: expected positive integers, got {slots} and {rank}")
        self._adapter_slots = slots
        for name, parts in self._parts.items():
            shape = len(parts[0].columns), sum(len(part.rows) for part in parts)
            self._adapters[name] = AdapterSlots(*shape, slots, rank * len({part.name for part in parts}), self._like)

    def load_adapter(self, slot: int, weights: Mapping[str, Tensor], prefix: str = "", *, scaling: float) -> None:
        """Overwrite a slot with a PEFT adapter's `<projection>.lora_A.weight` and `lora_B.weight` under `prefix`.

        `scaling` multiplies the adapter's output, and is usually `lora_alpha / r`. Captured graphs stay valid.
        """
        if not 0 <= slot < self._adapter_slots:
            raise ValueError(f"slot: expected one of the {self._adapter_slots} from reserve_adapters, got {slot}")
        checkpoint = Checkpoint(weights, prefix)
        if weights and not checkpoint.names:
            raise ValueError(f"weights: no name starts with {prefix!r}; pass no weights to empty a slot")
        for name, slots in self._adapters.items():
            checkpoint.plan_adapter(slots, slot, self._parts_in(checkpoint, name), scaling)  # type: ignore[arg-type]
        checkpoint.commit()
        for slots in self._adapters.values():
            slots.contain(slice(slot, slot + 1))  # type: ignore[operator]

    def quantize_output(self, dtype: torch.dtype | None, scale: float | Tensor = 1.0) -> None:
        """Give `o_proj`, which you replace, its input divided by `scale` and stored in fp8 or as NVFP4 (`torch.uint8`).

        For NVFP4 it is called with the codes `[T, inputs / 2]` and their e4m3 block scales `[T, inputs / 16]`. Any gate
        is applied first. A `dtype` of None turns this off.
        """
        if dtype is not None and dtype not in _QUANTIZED:
            raise ValueError(f"dtype: expected an fp8 dtype, torch.uint8 for NVFP4, or None, got {dtype}")
        if torch.as_tensor(scale).numel() != 1 or not 0 < float(scale) < math.inf:
            raise ValueError(f"scale: expected one positive number, got {scale}")
        self._out_dtype, self._out_scale = dtype, float(scale)

    def _add_projection(self, name: str, parts: Sequence[Part], bias: bool) -> None:
        shape = len(parts[0].columns), sum(len(part.rows) for part in parts)
        linear = nn.Linear(*shape, bias, self._like.device, self._like.dtype)
        self.add_module(name, linear.requires_grad_(False))
        self._parts[name], self._biased[name] = parts, bias

    def _add_norm_weight(self, name: str, size: int) -> None:
        """At least fp32, so that adding 1 to a checkpoint's weights loses nothing."""
        self.register_buffer(
            name, self._like.new_ones(size, dtype=torch.promote_types(self._like.dtype, torch.float32))
        )

    def _parts_in(self, checkpoint: Checkpoint, name: str) -> Sequence[Part]:
        return self._parts[name]

    def _plan(self, checkpoint: Checkpoint) -> None:
        for name in self._parts:
            module = getattr(self, name)
            if self._biased[name] and type(module) is nn.Linear and module.bias is None:
                raise ValueError(f"{name}: expected an nn.Linear with a bias, since the layer was built with one")
            checkpoint.plan_projection(module, self._parts_in(checkpoint, name))

    def _token_slots(self, given: Tensor | Sequence[int], step: PagedStep) -> Tensor:
        """Each token's LoRA slot. One that does not exist raises if it is on the host, and otherwise gives NaN."""
        slots, adapters = self._adapter_slots, torch.as_tensor(given)
        if not slots:
            raise ValueError("adapters: expected None, since reserve_adapters has not been called")
        if adapters.is_cpu and not torch.compiler.is_compiling() and ((adapters < -1) | (adapters >= slots)).any():
            raise ValueError(f"adapters: expected slots from -1 to {slots - 1}, got {adapters.tolist()}")
        chosen = per_token("adapters", adapters, step, -1)
        bad = report(type(self).__name__, "adapters", chosen, (chosen < -1) | (chosen >= slots))
        return chosen.masked_fill(bad, slots)

    def _adapted(self, name: str, x: Tensor, projected: Tensor, adapters: Tensor | None) -> Tensor:
        return projected if adapters is None else projected + self._adapters[name](x, adapters)

    def _project(self, name: str, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self._adapted(name, x, getattr(self, name)(x), adapters)

    def _check_o_proj(self) -> None:
        """It may be replaced after `quantize_output`, so only a call can tell that it has not been."""
        proj = self.o_proj
        if self._out_dtype is None or type(proj) is not nn.Linear:
            return
        if has_forward_pre_hooks(proj) or "forward" in vars(proj):
            return
        if type(proj.weight) is nn.Parameter and proj.weight.element_size() > 1:
            expected = f"a module that takes {self._out_dtype}, as quantize_output asks"
            raise TypeError(f"o_proj: expected {expected}, got an nn.Linear in {proj.weight.dtype}; replace it")

    def _quantizing_options(self, shape: Sequence[int]) -> dict[str, Any]:
        """The keywords that make the attention op store its output of `shape` as `o_proj` wants it."""
        if self._out_dtype is None:
            return {}
        block_scales = storage(shape, NVFP4, self._like.device)[1] if self._out_dtype == NVFP4 else None
        return {"out_dtype": self._out_dtype, "out_scale": self._out_scale, "out_block_scales": block_scales}

    def _project_output(self, out: Tensor, block_scales: Tensor | None, adapters: Tensor | None) -> Tensor:
        """`out [T, heads, dim]` is quantised here unless the attention op has done it."""
        stored = out
        if self._out_dtype not in (None, out.dtype):
            # A cache with a page for each token is the wanted format, so its writer does the rounding.
            stored, block_scales = storage((out.shape[0], 1, *out.shape[1:]), self._out_dtype, out.device)
            slots = torch.arange(out.shape[0], device=out.device)
            _write(None, stored, None, slots, k=out, k_scale=self._out_scale, k_block_scales=block_scales)
        inputs = [x.flatten(1) for x in (stored, block_scales) if x is not None]
        return self._adapted("o_proj", out.flatten(1), self.o_proj(*inputs), adapters)
