"""Turning a `config.json` into a transformers config object, without running any code that comes with the model."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelcat.layers.models.rope import BLOCKS
from kernelcat.layers.models.selective import check_sparse_attention_config
from kernelcat.layers.models.table import FAMILIES, READ_AS

# Of a multimodal config that transformers does not know, these concern the language model's layers.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "rope_parameters", "rope_scaling", "rope_theta")


class UnknownModelError(ValueError):
    """Its argument is a model type whose layers are not described here."""

    def __str__(self) -> str:
        known = ", ".join(sorted([*FAMILIES, *READ_AS]))
        return f"config: unknown model_type {self.args[0]!r}; the known ones are {known}"


@dataclass(frozen=True)
class Config:
    """A model's config, which may be a multimodal one.

    Attributes:
        whole: as transformers' config class reads it.
        saved: its keys as they were written. RoPE is read from these, since the classes drop some keys in silence,
            such as the base of a `rope_parameters` that has a `rope_scaling` beside it.
    """

    whole: Any
    saved: Mapping[str, Any]


def read_config(source: Any) -> Config:
    """`source` is a config object, a parsed `config.json`, that file or its folder, or a model's name on the Hub."""
    if isinstance(source, Config):
        return source
    if hasattr(source, "get_text_config"):
        return _from_object(source)
    if isinstance(source, (str, os.PathLike)):
        if not isinstance(saved := _saved_at(source), Mapping) or "model_type" not in saved:
            raise ValueError(f"config: expected a config.json with a model_type at {source}")
        return _from_dict(saved)
    if isinstance(source, Mapping) and "model_type" in source:
        return _from_dict(source)
    expected = "a transformers config object, a dict with a model_type, a path or a model's name"
    raise TypeError(f"config: expected {expected}, got {type(source).__name__}")


def _class_of(model_type: Any) -> Any:
    """transformers' own config class, or None. `CONFIG_MAPPING` gives another one once an engine has registered it."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return getattr(transformers, CONFIG_MAPPING_NAMES.get(model_type, ""), None)


def _has_its_class(config: Any) -> bool:
    return isinstance(config, _class_of(getattr(config, "model_type", None)) or ())


def _from_object(source: Any) -> Config:
    """The recipes need the attributes that transformers' classes derive, such as `layer_types`.

    The classes of engines and of a model's own code lack these, so their objects are read as their files would be.
    """
    saved, name = source.to_dict(), type(source).model_type or source.model_type
    only_holds_text = _class_of(name) is None and name not in READ_AS
    if _has_its_class(source.get_text_config()) and (only_holds_text or _has_its_class(source)):
        return Config(source, saved)
    return _from_dict(saved | {"model_type": name})


def _saved_at(source: str | os.PathLike[str]) -> Any:
    from transformers.utils import cached_file

    if (path := Path(source)).is_dir():
        return _parsed(path / "config.json") if (path / "config.json").exists() else None
    if path.exists():
        return _parsed(path)
    if path.is_absolute() or path.suffix == ".json":  # which transformers would call a bad name on the Hub
        raise FileNotFoundError(f"config: {source} does not exist")
    return (fetched := cached_file(os.fspath(source), "config.json")) and _parsed(fetched)


def _parsed(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except (UnicodeError, json.JSONDecodeError) as error:
        raise ValueError(f"config: {path} is not a valid JSON file: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that a user adds at the top of a file would otherwise lose to the file's own."""
    values = dict(pairs)
    for key, value in pairs:
        if value is not values[key] and value != values[key]:
            raise ValueError(f"config: {key} = {value!r} conflicts with a later {key} = {values[key]!r}")
    return values


def _decoded(value: Any) -> Any:
    """A copy, with the infinities that transformers saves as `{"__float__": "Infinity"}`."""
    if isinstance(value, Mapping):
        return float(value["__float__"]) if set(value) == {"__float__"} else {k: _decoded(v) for k, v in value.items()}
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def _without_overrides(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the RoPE parameters that were added to the model's own, which the config classes cannot join."""
    if isinstance(text := saved.get("text_config"), Mapping):
        outer = {key: copy.deepcopy(value) for key, value in saved.items() if key not in BLOCKS}
        return outer | {"text_config": _without_overrides(text)}
    dropped = ["rope_scaling"] if saved.get("rope_parameters") else []
    return {key: copy.deepcopy(value) for key, value in saved.items() if key not in dropped}


def _from_dict(given: Mapping[str, Any]) -> Config:
    from transformers import CONFIG_MAPPING

    saved = _decoded(given)
    if not isinstance(text := saved.get("text_config"), (Mapping, type(None))):
        raise ValueError(f"config: text_config: expected a dict, got {text!r}")
    check_sparse_attention_config(saved)
    name = saved.pop("model_type")
    if name in READ_AS:
        name = READ_AS[name]
        if text is not None:
            inherited = {key: saved[key] for key in _INHERITED if saved.get(key) is not None}
            saved = {key: value for key, value in text.items() if key != "model_type"} | inherited
    if name not in CONFIG_MAPPING:
        raise UnknownModelError(name)
    kind = _class_of(name) or CONFIG_MAPPING[name]
    if "text_config" in kind.sub_configs and "text_config" not in saved and "num_hidden_layers" in saved:
        # Only the language model is described. Some multimodal classes would put their defaults in its place.
        kind = type(kind().get_text_config())
    whole = kind.from_dict(_without_overrides(saved))
    if (language := whole.get_text_config()) is not whole:
        # Most multimodal classes fix their language model's class, whatever type the file gives it. MiniMax-M3's
        # says "minimax_m2".
        vars(language).pop("model_type", None)
        stated = language.to_dict() if text is None else text  # without one, the multimodal class's own default
        saved["text_config"] = {**stated, "model_type": language.model_type}
    return Config(whole, saved | {"model_type": name})
