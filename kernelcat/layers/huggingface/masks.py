"""The mask function that transformers calls once a step for each kind of layer, and the object that it returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_cuda_stream_capturing

from kernelcat.compat.pytorch import tree_map_only
from kernelcat.layers.huggingface import ranges
from kernelcat.layers.huggingface.bounds import bounded_calls
from kernelcat.layers.huggingface.key_sets import key_sets
from kernelcat.layers.huggingface.patterns import Pattern, recognise
from kernelcat.layers.huggingface.ranges import Keywords


def _on_table(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.as_tensor(), name)(*args)


class StepMask:
    """A mask `[batch, 1, queries, keys]`, held as the calls that apply it.

    A model that computes with it finds the additive tensor of eager attention, which is built on that first use. From
    then on the tensor is the mask, since the model may have changed it.

    In a model with compressed keys, `window_keys [batch, queries, window]` lists what each query sees. -1 is a filler.
    """

    ndim = 4

    def __init__(
        self,
        calls: list[Keywords],
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        visible: Callable[[], Tensor],
        window_keys: Tensor | None,
    ) -> None:
        self.calls, self.shape, self.dtype, self.device, self.visible = calls, shape, dtype, device, visible
        self.window_keys = window_keys
        self.table: Tensor | None = None

    def as_tensor(self) -> Tensor:
        if self.table is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self.table = torch.where(self.visible().to(self.device), zero, torch.finfo(self.dtype).min)
        return self.table

    def contiguous(self) -> StepMask:
        return self

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> StepMask | Tensor:
        """A model that is spread over several devices moves its mask before each layer."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.table is not None or like.dtype != self.dtype:
            return self.as_tensor().to(*args, **kwargs)
        calls, keys = tree_map_only(Tensor, lambda tensor: tensor.to(like.device), (self.calls, self.window_keys))
        return StepMask(calls, self.shape, self.dtype, like.device, self.visible, keys)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


# Python looks operators up on the class, past `__getattr__`.
_OPERATORS = "getitem setitem len bool neg invert eq ne lt le gt ge add radd sub rsub mul rmul truediv and rand or ror"
for _name in _OPERATORS.split():
    setattr(StepMask, f"__{_name}__", _on_table(f"__{_name}__"))


def _in_reach(pattern: Pattern, queries: int, keys: int, q_offset: Tensor | int, kv_offset: int) -> bool:
    """Whether the keys hold each query's own, and the start of its chunk. Only a static cache has a tensor offset."""
    if isinstance(q_offset, Tensor):
        return kv_offset == 0
    first = q_offset - kv_offset
    return 0 <= first <= keys - queries and (not pattern.chunk or kv_offset == 0 or first >= pattern.chunk - 1)


def _window_keys(
    mask_function: Callable[..., Tensor],
    window: int,
    live: Tensor | None,
    shape: tuple[int, ...],
    q_offset: Tensor | int,
    kv_offset: int,
    device: torch.device,
) -> Tensor:
    """Ask a causal mask about the `window` keys that end with each query's own, since it hides all others."""
    batch, _, queries, keys = shape
    rows = torch.arange(batch, device=device)[:, None, None]
    q = torch.arange(queries, device=device)[None, :, None] + q_offset
    places = q - kv_offset + torch.arange(1 - window, 1, device=device)
    # Inductor would fold a `clamp` into the index of `live`, and fail on that where these lists are joined to others.
    inside = places.where((places >= 0) & (places < keys), 0)
    seen = (places == inside) & mask_function(rows, rows.new_zeros(()), q, inside + kv_offset)
    if live is not None:
        seen = seen & live[rows, inside]
    return torch.where(seen, inside.int(), -1).expand(batch, -1, -1).contiguous()


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | StepMask | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **hints: Any,
) -> StepMask | Tensor | None:
    """The mask of one step. It is None only where every key is visible. `hints` say when other masks may be None."""
    if isinstance(attention_mask, StepMask):  # `generate` built it ahead, for a static cache.
        return attention_mask
    shape, device = torch.Size((batch_size, 1, q_length, kv_length)), torch.device(device)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # The cache is about to advance it.

    def visible() -> Any:
        sizes: tuple[Any, ...] = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
        options: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        return sdpa_mask(*sizes, **options)

    # `use_vmap` marks a function from outside transformers' masking module, which may only look like one of its own.
    pattern = None if use_vmap else recognise(mask_function)
    live = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if live is not None:
        live = live[:, kv_offset : kv_offset + kv_length].bool()

    calls, fits = None, live is None or live.shape == (batch_size, kv_length)
    if pattern is None or not fits:
        pass
    elif pattern.packed:
        fresh = q_length == kv_length and not isinstance(q_offset, Tensor) and q_offset == kv_offset == 0
        # The number of sequences decides a shape, which a CUDA graph cannot follow.
        if fresh and live is None and (torch.compiler.is_compiling() or not is_cuda_stream_capturing()):
            calls = ranges.packed_calls(pattern, mask_function, batch_size, q_length, device)
    elif not pattern.causal:
        calls = ranges.bidirectional_calls(live, q_length)
        if allow_is_bidirectional_skip and len(calls[0]) == 1:  # Nothing but `causal`: no key is padding.
            return None
    elif _in_reach(pattern, q_length, kv_length, q_offset, kv_offset):
        calls = ranges.causal_calls(pattern, live, shape, q_offset, kv_offset, device)
    if calls is None and fits:
        rows, q, k = (torch.arange(count, device=device) for count in (batch_size, q_length, kv_length))
        q, k = q[None] + q_offset, k[None] + kv_offset
        if sets := key_sets(mask_function, rows[:, None], q, k, foreign=use_vmap):
            aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
            calls = bounded_calls(sets, live, q.expand(batch_size, -1), kv_offset, kv_length, aligned)

    window_keys, compressed = None, any("compressed" in kind for kind in getattr(config, "layer_types", None) or ())
    if compressed and fits and pattern is not None and pattern.window:
        window_keys = _window_keys(mask_function, pattern.window, live, shape, q_offset, kv_offset, device)
    return StepMask(calls or [{"causal": False, "custom_mask": visible()}], shape, dtype, device, visible, window_keys)
