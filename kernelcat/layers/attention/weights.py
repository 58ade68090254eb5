"""Cutting a rank's share out of Hugging Face weights and PEFT adapters. Nothing is written unless all of it fits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kernelcat.layers.attention import fp8
from kernelcat.layers.attention.lora import AdapterSlots

# Old checkpoints carry RoPE's frequencies, which follow from the config.
_DERIVED = ("rotary_emb.inv_freq",)
# The scales for fp8 queries and softmax weights, which here keep their precision.
_UNNEEDED = ("q_scale", "q_proj.q_scale", "qkv_proj.q_scale", "prob_scale")


@dataclass(frozen=True)
class Part:
    """The `rows` and `columns` that a projection takes from the checkpoint's linear layer `name`, of `shape`."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range
    bias: bool = False

    @classmethod
    def of(cls, name: str, outputs: int, inputs: int, rows: range | None = None, bias: bool = False) -> Part:
        return cls(name, (outputs, inputs), rows or range(outputs), range(inputs), bias)


def features(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)


class Checkpoint:
    """The weights under `prefix`, and the copies that are planned from them.

    `block` is the rows and columns that share a scale in an fp8 matrix, where the model's config states them.
    """

    def __init__(self, weights: Mapping[str, Tensor], prefix: str, block: Sequence[int] | None = None) -> None:
        self._prefix = prefix if not prefix or prefix.endswith(".") else f"{prefix}."
        self._weights, self._block = weights, block
        self.names = {name.removeprefix(self._prefix) for name in weights if name.startswith(self._prefix)}
        self._unread = self.names - {*_DERIVED, *_UNNEEDED}
        # compressed-tensors may save a zero point beside each scale, although fp8 is symmetric.
        points = [name for name in self.names if name.endswith("_zero_point")]
        self._unread -= {name for name in points if not weights[self._prefix + name].float().any()}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._buffers: list[tuple[nn.Module, str, Tensor | None]] = []

    def read(self, name: str, shape: Sequence[int | None], *spans: range) -> Tensor:
        """The `spans` of a tensor's leading axes. A None in `shape` stands for any size. fp8 is dequantised."""
        if name not in self.names:
            raise ValueError(f"weights: {self._prefix + name!r} is missing")
        tensor = self._weights[self._prefix + name]
        if tensor.dim() != len(shape) or any(n not in (None, got) for n, got in zip(shape, tensor.shape, strict=True)):
            raise ValueError(f"weights: {self._prefix + name}: expected shape {list(shape)}, got {list(tensor.shape)}")
        cut = tuple(slice(span.start, span.stop) for span in spans)
        self._unread.discard(name)
        if not _is_quantised(tensor):
            return tensor[cut]
        module = name.removesuffix("weight")
        scales = self.take(*(module + ending for ending in fp8.WEIGHT_SCALES))
        if tensor.dtype not in fp8.FORMATS or tensor.dim() != 2 or len(scales) != 1:
            expected = "unquantised values, or an fp8 matrix and its scale"
            raise ValueError(f"weights: {self._prefix + name}: expected {expected}, got {tensor.dtype}")
        # A dequantised projection takes its input as it is.
        self.take(*(module + ending for ending in fp8.INPUT_SCALES))
        return fp8.dequantised(tensor, *next(iter(scales.items())), self._block, *cut)

    def take(self, *names: str) -> dict[str, Tensor]:
        """Those of the tensors that exist, unchecked and by their full names."""
        self._unread -= set(names)
        return {self._prefix + name: self._weights[self._prefix + name] for name in names if name in self.names}

    def pass_over(self, module: str) -> None:
        """Accept all tensors of a module without using them."""
        self._unread -= {name for name in self._unread if name.startswith(f"{module}.")}

    def plan(self, target: Tensor, values: Tensor) -> None:
        self._copies.append((target, values))

    def plan_buffer(self, module: nn.Module, name: str, values: Tensor | None) -> None:
        """For a buffer that only some checkpoints fill. Where it can, it stays in place for captured graphs."""
        if values is not None and (old := getattr(module, name)) is not None and old.shape == values.shape:
            self.plan(old, values)
        else:
            self._buffers.append((module, name, values))

    def plan_projection(self, module: nn.Module, parts: Sequence[Part]) -> None:
        """A projection that the user has replaced loads its own weights, which a quantised checkpoint may hold."""
        if type(module) is not nn.Linear:
            for part in parts:
                weight = self._weights.get(f"{self._prefix}{part.name}.weight")
                if weight is None or _is_quantised(weight):
                    self.pass_over(part.name)
            return
        for part, rows in _placed(parts):
            self.plan(module.weight[rows], self.read(f"{part.name}.weight", part.shape, part.rows, part.columns))
            if part.bias:
                bias = self.read(f"{part.name}.bias", part.shape[:1], part.rows)
                if module.bias is not None:
                    self.plan(module.bias[rows], bias)
            elif module.bias is not None:
                self.plan(module.bias[rows], torch.zeros((), device="cpu"))

    def plan_adapter(self, slots: AdapterSlots, slot: int, parts: Sequence[Part], scaling: float) -> None:
        """Each of the checkpoint's linear layers has an equal run of the slot's ranks, which its parts share."""
        names = list(dict.fromkeys(part.name for part in parts))
        down, up, room = slots.down[slot], slots.up[slot], slots.down.shape[1] // len(names)
        self.plan(down, torch.zeros((), device="cpu"))
        self.plan(up, torch.zeros((), device="cpu"))
        for part, rows in _placed(parts):
            first, second = f"{part.name}.lora_A.weight", f"{part.name}.lora_B.weight"
            if first in self.names or second in self.names:
                a = self.read(first, (None, part.shape[1]))[:, part.columns.start : part.columns.stop]
                if len(a) > room:
                    raise ValueError(
                        f"weights: {self._prefix + first}: expected a rank of at most {room}, got {len(a)}"
                    )
                ranks = slice(start := names.index(part.name) * room, start + len(a))
                self.plan(down[ranks], a)
                self.plan(up[ranks, rows], self.read(second, (part.shape[0], len(a)), part.rows).T.double() * scaling)

    @torch.no_grad()
    def commit(self) -> None:
        if self._unread:
            unread = ", ".join(self._prefix + name for name in sorted(self._unread)[:8])
            raise ValueError(f"weights: the layer has no place for {unread}")
        if any(target.is_meta and values.dim() and not values.is_meta for target, values in self._copies):
            raise ValueError("weights: the layer is on the meta device, which holds no values; call to_empty first")
        for target, values in self._copies:
            target.copy_(values)
        for module, name, new in self._buffers:
            setattr(module, name, new)


def _is_quantised(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() < 2


def _placed(parts: Iterable[Part]) -> Iterable[tuple[Part, slice]]:
    """Each part with its rows in the fused projection."""
    start = 0
    for part in parts:
        yield part, slice(start, start := start + len(part.rows))
