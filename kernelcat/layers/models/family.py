"""The records that describe a model family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernelcat.layers.attention.parts import Rope
from kernelcat.layers.handover import Handover
from kernelcat.layers.mixer import Mixer
from kernelcat.layers.models.rope import build_rope


@dataclass(frozen=True)
class Recipe:
    """How one kind of layer is built: `mixer(**arguments(site))`. `module_name` is transformers' name for it."""

    mixer: type[Mixer]
    arguments: Callable[[Site], dict[str, Any]]
    module_name: str = "self_attn"


INDEXED = "indexed_attention"
# transformers 5.17 has a name for each model's layers with an indexer.
_INDEXED_BY_MODEL = ("deepseek_sparse_attention", "minimax_m3_sparse", "qwen_sparse_attention")


def listed_kinds(config: Any) -> list[str]:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [INDEXED if kind in _INDEXED_BY_MODEL else kind for kind in kinds]


@dataclass(frozen=True)
class Family:
    """What a model's code fixes and its config does not say.

    Attributes:
        title: the models' names, for the manual.
        recipes: for each kind of layer, its recipe, or None if it mixes no tokens.
        kinds: each layer's kind, from the language model's config.
        slides: whether `sliding_window` holds for "all" layers, for those that `layer_types` "marks", or for "none".
        mrope: the default sections of multimodal RoPE, and whether they are interleaved.
        is_neox: whether RoPE pairs the halves of a head. Where "rope_interleave" is heeded, that key decides.
        heeds: the keys of `keys.FOREIGN` that the recipes apply. The others must be off.
        switches: further such keys, which the recipes also obey when they are false.
        implied: keys that the family's checkpoints carry and no recipe reads, with the value that each must have.
    """

    title: str
    recipes: Mapping[str, Recipe | None]
    kinds: Callable[[Any], list[str]] = listed_kinds
    slides: str = "none"
    mrope: tuple[tuple[int, int, int], bool] | None = None
    is_neox: bool = True
    heeds: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    implied: Callable[[Any], Mapping[str, Any]] = lambda config: {}


@dataclass(frozen=True)
class Model:
    """A config whose layers are being built, and what they share. `whole` and `saved` are as in `Config`."""

    whole: Any
    saved: Mapping[str, Any]
    family: Family
    length: int | None
    device: Any
    ropes: dict[tuple[str | None, bool], Rope] = field(default_factory=dict)
    handovers: dict[int, Handover] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """A layer's place in its model."""

    model: Model
    index: int
    kind: str

    @cached_property
    def config(self) -> Any:
        """The language model's config, as it holds for this layer."""
        config = self.model.whole.get_text_config()
        return config.per_layer_config[self.index] if "per_layer_config" in self.model.family.heeds else config

    def rope(self, layer_type: str | None = None, is_neox: bool | None = None) -> Rope:
        """The shared RoPE of this kind of layer, or of the entry `layer_type` of the config's `rope_parameters`."""
        model, family = self.model, self.model.family
        if layer_type is None and self.kind in self.config.rope_parameters:
            layer_type = self.kind
        if is_neox is None:
            is_neox = family.is_neox
            if "rope_interleave" in family.heeds:
                is_neox = not getattr(self.config, "rope_interleave", not is_neox)
        if (key := (layer_type, is_neox)) not in model.ropes:
            form = layer_type, is_neox, family.mrope
            model.ropes[key] = build_rope(model.whole, model.saved, *form, model.length, model.device)
        return model.ropes[key]

    def handover(self, source: int) -> Handover:
        """The one object through which the layer `source` passes something to later layers."""
        return self.model.handovers.setdefault(source, Handover(source))
