"""The token mixers that a transformers config describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelcat.layers.mixer import Mixer, check_sizes
from kernelcat.layers.models.family import Family, Model, Site
from kernelcat.layers.models.keys import refuse_foreign_keys
from kernelcat.layers.models.reading import Config, UnknownModelError, read_config
from kernelcat.layers.models.table import FAMILIES
from kernelcat.layers.recurrent.base import RecurrentMixer

_FOR_ALL, _FOR_RECURRENT = ("parallel", "device", "dtype"), ("state_dtype",)


def family_of(whole: Any) -> Family:
    """It raises unless the family's layers can do all that the config asks for."""
    config = whole.get_text_config()
    if (family := FAMILIES.get(config.model_type)) is None:
        raise UnknownModelError(config.model_type)
    # Gemma 4's "vision" concerns the tokens of an image, which a call's `key_bounds` describe.
    two_sided = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if two_sided or not getattr(config, "is_causal", True):
        raise ValueError("config: expected a causal model; build a bidirectional one's layers with Attention")
    refuse_foreign_keys(whole, family)
    return family


def sites_of(read: Config, length: int | None, device: Any) -> list[Site]:
    """The place of each of a config's layers."""
    model, config = Model(read.whole, read.saved, family_of(read.whole), length, device), read.whole.get_text_config()
    check_sizes(num_hidden_layers=(count := config.num_hidden_layers))
    if len(kinds := model.family.kinds(config)) < count:
        raise ValueError(f"config: expected the kinds of {count} layers, got {len(kinds)}")
    return [Site(model, index, kinds[index]) for index in range(count)]


def build_layer(site: Site, arguments: Mapping[str, Any]) -> Mixer | None:
    """None for a layer that mixes no tokens."""
    recipes = site.model.family.recipes
    if site.kind not in recipes:
        raise ValueError(f"config: layer_types has {site.kind!r}, which {site.config.model_type} lacks")
    if (recipe := recipes[site.kind]) is None:
        return None
    recurrent = issubclass(recipe.mixer, RecurrentMixer)
    given = {key: value for key, value in arguments.items() if key in _FOR_ALL or (key in _FOR_RECURRENT) == recurrent}
    layer = recipe.mixer(**recipe.arguments(site) | given)
    layer.module_name, layer._weight_block = recipe.module_name, _weight_block(site.model.whole)
    layer._is_in_model = True
    return layer


def _weight_block(whole: Any) -> Sequence[int] | None:
    """The rows and columns that share a scale in the checkpoint's fp8 matrices, if the config says."""
    outer, own = (getattr(part, "quantization_config", None) for part in (whole, whole.get_text_config()))
    stated = outer or own
    if isinstance(stated, Mapping):
        return stated.get("weight_block_size")
    return getattr(stated, "weight_block_size", None)


def attention_layers(
    config: Any, indices: Iterable[int] | None = None, *, length: int | None = None, **arguments: Any
) -> dict[int, Mixer]:
    """The token mixers of a transformers 5 model, by index, without weights. They share RoPE tables.

    A model type that is not known here is an error, since a config does not say all that its model does. So is a key
    that asks for something which the model type's layers lack. Only a layer that is an MLP alone has no entry.

    Args:
        config: a config object, a parsed `config.json`, that file or its folder, or a model's name on the Hub.
        indices: the layers to build, by default all.
        length: the positions that RoPE covers, as in `attention.build_rope_table`.
        arguments: `parallel`, `device` and `dtype` for every layer, `state_dtype` for the recurrent ones, and any
            others for those that attend.
    """
    sites, layers = sites_of(read_config(config), length, arguments.get("device")), {}
    for index in range(len(sites)) if indices is None else indices:
        if not 0 <= index < len(sites):
            raise ValueError(f"indices: expected layers from 0 to {len(sites) - 1}, got {index}")
        if (layer := build_layer(sites[index], arguments)) is not None:
            layers[index] = layer
    if absent := sorted(sites[0].model.handovers.keys() - layers.keys()):
        raise ValueError(f"indices: expected layer {absent[0]} too, since a later one reads what it computes")
    return layers
