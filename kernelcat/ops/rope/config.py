"""Reading the RoPE settings of a model's config, as transformers and vLLM understand it.

Whatever might change the table and is not understood is an error: a table that is nearly right goes unnoticed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelcat.ops.common.checks import fail
from kernelcat.ops.rope.config_keys import (
    BY_LAYER,
    ORIGINAL_LENGTH,
    SWITCHES,
    USAGE,
    agreed,
    conflict,
    positive,
    spelt,
)
from kernelcat.ops.rope.config_layers import LayerRope, Layers
from kernelcat.ops.rope.config_model import Model, read_model

_YARN = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# For each type, the parameters that it needs and those that it may have.
_PARAMETERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "axial": ((), ()),
    "linear": (("factor",), ()),
    "ntk": (("factor",), ("mixed_b",)),
    "dynamic": (("factor",), ("max_trained_positions",)),
    "yarn": ((), _YARN),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "longrope": (("short_factor", "long_factor"), ("factor", "attention_factor", "short_mscale", "long_mscale")),
    "proportional": ((), ("factor",)),
}
_OF_ANY_TYPE = (
    *("rope_type", "rope_theta", "partial_rotary_factor", "rope_dim", ORIGINAL_LENGTH, "max_position_embeddings"),
    *(*USAGE, "is_deepseek", "is_deepseek_v4", "finetuned"),
)
# Keys that the type at hand has no use for are accepted with the value that changes nothing.
_NEUTRAL = {"factor": 1, "attn_factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True, "use_fope": False}

# The head of these model types does not follow from the usual keys.
_HEAD_DIMS: dict[str, Callable[[Callable[[str], int]], int]] = {
    "zamba2": lambda size: 2 * size("hidden_size") // size("num_attention_heads"),
    "qwen2_vl_vision": lambda size: size("embed_dim") // size("num_attention_heads"),
    "seamless_m4t": lambda size: size("hidden_size") // size("speech_encoder_attention_heads"),
    "clvp_encoder": lambda size: max(size("projection_dim") // (2 * size("num_attention_heads")), 32),
    **dict.fromkeys(
        ("sam2_video", "sam3_tracker_video", "edgetam_video"),
        lambda size: (
            size("memory_attention_hidden_size")
            // (size("memory_attention_downsample_rate") * size("memory_attention_num_attention_heads"))
        ),
    ),
}


@dataclass(frozen=True)
class RopeSettings:
    """One table's settings. `parameters` are those of its `kind`. A length may be None if `kind` has no use for it.

    Attributes:
        dim: the rotated features, by which the exponents are divided. If it is odd, one more feature is rotated.
        notices: what the config asks for and a table cannot hold.
    """

    kind: str
    base: float
    dim: int
    max_length: Any
    original_length: Any
    parameters: Mapping[str, Any]
    notices: tuple[str, ...] = field(default=(), compare=False)


class _Reader:
    """Reads one layer's settings."""

    def __init__(self, model: Model, layer: LayerRope) -> None:
        self.name, self.defaults = model.name, model.defaults
        self.label, self.block, self.values = layer.label, layer.block, layer.values

    def inside(self, name: str) -> dict[str, Any]:
        """The block's entry for `name`, under its full key."""
        return dict([self.block[name]]) if name in self.block else {}

    def default(self, name: str) -> Any:
        value = self.defaults.get(name)
        return value.get(self.label) if isinstance(value, Mapping) else value

    def size(self, name: str) -> int:
        stated = spelt(self.values, name) if name in ("hidden_size", "num_attention_heads") else {}
        size = agreed(stated, self.values.get(name, self.defaults.get(name)))
        return positive(next(iter(stated), f"head_dim or {name}"), size, whole=True)

    def head_dim(self) -> tuple[int, bool]:
        """The size of a head, and whether the config states it."""
        stated = spelt(self.values, "head_dim")
        for key, value in stated.items():
            if value is not None:
                return positive(key, value, whole=True), True
        if self.name in _HEAD_DIMS:
            return _HEAD_DIMS[self.name](self.size), False
        if not stated and "head_dim" in self.defaults:
            return self.defaults["head_dim"], False
        return self.size("hidden_size") // self.size("num_attention_heads"), False

    def share(self) -> tuple[str, Any]:
        """The key that says which part of a head is rotated, and that part, or None if no key does."""
        stated = self.inside("partial_rotary_factor") | spelt(self.values, "partial_rotary_factor")
        key, share = next(iter(stated), "partial_rotary_factor"), agreed(stated)
        # EfficientLoFTR rotates several heads as one.
        if share is not None and positive(key, share) > 1 and self.name != "efficientloftr":
            fail(f"config: {key}", "at most 1", share)
        return key, share

    def rotary_dim(self) -> int:
        (share_key, share), values = self.share(), self.values
        counts = {key: value for key, value in spelt(values, "rotary_dim").items() if value is not None}
        counts |= self.inside("rope_dim")
        if "qk_rope_head_dim" in values:
            counts["qk_rope_head_dim"] = values["qk_rope_head_dim"]
        if not counts and values.get("use_mla", True) and (share is None or self.name != "deepseek_v4"):
            counts = {key: self.defaults[key] for key in ("qk_rope_head_dim", "rotary_dim") if key in self.defaults}
        if not counts:
            (head_dim, is_stated), share = self.head_dim(), share or self.default("share") or 1
            dim = positive("head_dim * partial_rotary_factor", int(head_dim * share), whole=True)
            if dim % 2 and dim == head_dim and is_stated:
                fail("config: head_dim", "an even number of rotated features", dim)
            return dim

        key = next(iter(counts))
        dim = positive(key, agreed(counts), whole=True)
        if dim % 2:
            fail(f"config: {key}", "an even number of rotated features", dim)
        if share is not None and not self.name.startswith("bailing_"):  # Their count outranks their share.
            # In MLA, a share is of the rotary features alone, or of the whole head.
            heads = [dim, dim + (values.get("qk_nope_head_dim") or 0)] if "qk_rope_head_dim" in counts else []
            if all(int(head * share) != dim for head in heads) and int(self.head_dim()[0] * share) != dim:
                raise conflict(key, dim, share_key, share)
        return dim

    def kind(self) -> str:
        kind = agreed(self.inside("rope_type"), "default")
        if not isinstance(kind, str) or kind not in _PARAMETERS:
            raise ValueError(f"config: unknown rope_type {kind!r}; the known ones are {', '.join(_PARAMETERS)}")
        if self.defaults.get("axial") and kind not in ("default", "axial"):
            fail("config: rope_type", f"'axial' for the model_type {self.name!r}", repr(kind))
        return "axial" if self.defaults.get("axial") else kind

    def parameters(self, kind: str, dim: int) -> dict[str, Any]:
        given = {name: value for name, (_, value) in self.block.items()}
        needed, optional = _PARAMETERS[kind]
        accepted = (*needed, *optional, *_OF_ANY_TYPE)
        if kind == "dynamic" and given.get("alpha") is not None:
            # Hunyuan's alpha replaces the factor. Its configs still carry YaRN's keys, which nothing reads.
            needed, optional, accepted = ("alpha",), (), (*accepted, "alpha", *_YARN)
        for name, value in given.items():
            unset = value is None and (name in ("alpha", "num_inv_freq") or name.startswith("fope_"))
            if name not in accepted and not unset and (name not in _NEUTRAL or value != _NEUTRAL[name]):
                raise ValueError(f"config: unknown key {name!r} for rope_type {kind!r}")
        if "max_trained_positions" in optional and (trained := self.values.get("max_trained_positions")):
            stated = self.inside("max_trained_positions") | {"max_trained_positions": trained}
            given["max_trained_positions"] = agreed(stated)

        # As in transformers, a null among the optional numbers asks for the usual value.
        names = [*needed, *(name for name in optional if given.get(name) is not None)]
        parameters: dict[str, Any] = {
            name: given.get(name) for name in names + ["truncate"] * ("truncate" in optional and "truncate" in given)
        }
        for name, value in parameters.items():
            _check_parameter(name, value, dim)
        if kind == "llama3" and parameters["high_freq_factor"] < parameters["low_freq_factor"]:
            fail("config: high_freq_factor", "at least low_freq_factor", parameters["high_freq_factor"])
        for name in ("short_mscale", "long_mscale"):
            if name in parameters:
                agreed({key: parameters[key] for key in (name, "attention_factor") if key in parameters})
        if "is_deepseek" in given:
            parameters["is_deepseek"] = True
        return parameters

    def base(self) -> float:
        stated = self.inside("rope_theta") | spelt(self.values, "rope_theta")
        key, base = next(iter(stated), "rope_theta"), agreed(stated, self.default("base"))
        if base is None:
            raise ValueError(f"config: rope_theta is missing, and the model_type {self.name!r} has no known default")
        if positive(key, base) <= 1:
            fail(f"config: {key}", "a number above 1", base)
        return base

    def lengths(self, kind: str, parameters: Mapping[str, Any]) -> tuple[Any, Any]:
        """The longest sequence, and the longest before the context was stretched."""
        stated = spelt(self.values, "max_position_embeddings")
        key = next((key for key in stated if stated[key] is not None), "max_position_embeddings")
        longest = stated.get(key) if stated else self.defaults.get(key)
        needs_it = kind == "dynamic" or (kind in ("yarn", "longrope") and "factor" not in parameters)
        if longest is not None or (needs_it and "alpha" not in parameters):
            longest = positive(key, longest, whole=True)
        if kind not in ("yarn", "llama3", "longrope"):
            return longest, None
        stated = self.inside(ORIGINAL_LENGTH)
        if ORIGINAL_LENGTH in self.values:
            stated[ORIGINAL_LENGTH] = self.values[ORIGINAL_LENGTH]
        elif ORIGINAL_LENGTH in self.defaults:
            stated[f"{self.name}'s default {ORIGINAL_LENGTH}"] = self.defaults[ORIGINAL_LENGTH]
        return longest, positive(ORIGINAL_LENGTH, agreed(stated, longest))

    def notices(self) -> tuple[str, ...]:
        values, notices = self.values, []
        beta = self.block.get("llama_4_scaling_beta", ("", None))[1]
        if beta or values.get("llama_4_scaling"):
            key = "llama_4_scaling_beta" if beta else "llama_4_scaling"
            notices.append(
                f"{key} scales the queries by their position, which the table does not hold; "
                "kernelcat.layers.Rope applies it, and without that you must"
            )
        if self.name == "mistral_large4_text" or values.get("lerope"):
            notices.append("the model multiplies these frequencies by learned factors, which are among its weights")
        off = [key for key in SWITCHES if values.get(key) is False]
        for key in ("position_embedding_type", "position_embeddings_type"):
            if key in values and not any(word in str(values[key]) for word in ("rope", "rotary")):
                off.append(key)
        notices += [f"{key} is {values[key]!r}, so the model does not use this table" for key in off]
        return tuple(notices)

    def settings(self) -> RopeSettings:
        kind, base = self.kind(), self.base()
        dim = self.head_dim()[0] if kind in ("proportional", "axial") else self.rotary_dim()
        parameters = self.parameters(kind, dim)
        if self.name == "mimo_v2_flash" and kind != "default" and self.share()[1] is None:
            # Only its unscaled RoPE assumes the model's share. With any other, transformers rotates the whole head.
            fail("config: partial_rotary_factor", f"a number, which {self.name!r} needs for rope_type {kind!r}", None)
        if kind == "proportional":
            parameters["turning"] = int((self.share()[1] or 1) * dim // 2)
        elif kind == "axial" and self.name == "pixtral":
            parameters["alternating"] = True
        elif kind == "axial":
            dim = dim // 6 * 2 if self.name == "minimax_m3_vl_vision" else dim // 2
        if kind == "dynamic" and dim <= 2:
            fail("config: head_dim", "more than 2 rotated features for rope_type 'dynamic'", dim)
        if kind in ("yarn", "longrope", "ntk", "proportional") and dim % 2:
            fail("config: head_dim", f"an even number of rotated features for rope_type {kind!r}", dim)
        return RopeSettings(kind, base, dim, *self.lengths(kind, parameters), parameters, self.notices())


def _check_parameter(name: str, value: Any, dim: int) -> None:
    if name in ("short_factor", "long_factor"):
        if not isinstance(value, (list, tuple)) or len(value) != dim // 2:
            fail(f"config: {name}", f"a list of {dim // 2} numbers", repr(value))
        for item in value:
            positive(name, item)
    elif name == "truncate":
        if not isinstance(value, bool):
            fail("config: truncate", "True or False", repr(value))
    elif not (name.startswith("mscale") and value == 0):
        positive(name, value)


def read_settings(config: Any, layer_type: str | None, layer_index: int | None = None) -> RopeSettings:
    """The settings that the chosen layers share."""
    model = read_model(config)
    layers = Layers(model).select(layer_type, layer_index)
    each = [_Reader(model, layer).settings() for layer in layers]
    if all(settings == each[0] for settings in each):
        return each[0]
    by_label = {layer.label: settings for layer, settings in zip(layers, each, strict=True)}
    if all(by_label[layer.label] == settings for layer, settings in zip(layers, each, strict=True)):
        fail("layer_type", f"{' or '.join(map(repr, by_label))}, whose tables differ in this config", repr(layer_type))
    keys = [key for key in (*BY_LAYER, "rope_theta") if isinstance(model.values.get(key), (list, tuple, Mapping))]
    fail("layer_index", f"an integer, since the layers' tables differ by {' and '.join(keys)}", layer_index)
