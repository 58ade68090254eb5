"""The token mixers that a transformers config describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kernelcat.layers.mixer import Mixer
from kernelcat.layers.models.family import Family, Model, Site
from kernelcat.layers.models.keys import refuse_foreign_keys
from kernelcat.layers.models.table import FAMILIES
from kernelcat.layers.recurrent.base import RecurrentMixer

_FOR_ALL, _FOR_RECURRENT = ("parallel", "device", "dtype"), ("state_dtype",)


def family_of(whole: Any) -> Family:
    """It raises unless the family's layers can do all that the config asks for."""
    if not hasattr(whole, "get_text_config"):
        raise TypeError(f"config: expected a transformers config object, got {type(whole).__name__}")
    config = whole.get_text_config()
    if (family := FAMILIES.get(config.model_type)) is None:
        raise ValueError(f"config: unknown model_type {config.model_type!r}; the known ones are {', '.join(FAMILIES)}")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise ValueError("config: expected a causal model; build a bidirectional one's layers with Attention")
    refuse_foreign_keys(whole, family.heeds)
    return family


def build_layer(site: Site, arguments: Mapping[str, Any]) -> Mixer | None:
    """None for a layer that mixes no tokens."""
    recipes = site.model.family.recipes
    if site.kind not in recipes:
        raise ValueError(f"config: layer {site.index} is {site.kind!r}, which {site.config.model_type} lacks here")
    if (recipe := recipes[site.kind]) is None:
        return None
    recurrent = issubclass(recipe.mixer, RecurrentMixer)
    given = {key: value for key, value in arguments.items() if key in _FOR_ALL or (key in _FOR_RECURRENT) == recurrent}
    layer = recipe.mixer(**recipe.arguments(site) | given)
    layer.module_name = recipe.module_name
    return layer


def attention_layers(
    config: Any, indices: Iterable[int] | None = None, *, length: int | None = None, **arguments: Any
) -> dict[int, Mixer]:
    """The token mixers of a transformers 5 config object, by index, without weights. They share RoPE tables.

    A model type that is not known here is an error, since a config does not say all that its model does. So is a key
    that asks for something which the model type's layers lack. Only a layer that is an MLP alone has no entry.

    Args:
        indices: the layers to build, by default all.
        length: the positions that RoPE covers, as in `attention.build_rope_table`.
        arguments: `parallel`, `device` and `dtype` for every layer, `state_dtype` for the recurrent ones, and any
            others for those that attend.
    """
    model = Model(config, family_of(config), length, arguments.get("device"))
    kinds = model.family.kinds(config.get_text_config())
    if len(kinds) < (count := config.get_text_config().num_hidden_layers):
        raise ValueError(f"config: expected the kinds of {count} layers, got {len(kinds)}")
    layers: dict[int, Mixer] = {}
    for index in range(count) if indices is None else indices:
        if not 0 <= index < count:
            raise ValueError(f"indices: expected layers from 0 to {count - 1}, got {index}")
        if (layer := build_layer(Site(model, index, kinds[index]), arguments)) is not None:
            layers[index] = layer
    if absent := sorted(model.handovers.keys() - layers.keys()):
        raise ValueError(f"indices: expected layer {absent[0]} too, since a later one reads what it computes")
    return layers
