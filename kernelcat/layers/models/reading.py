"""Turning a `config.json` into a transformers config object, without running any code that comes with the model."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

from kernelcat.layers.models.selective import check_sparse_attention_config
from kernelcat.layers.models.table import FAMILIES, READ_AS

# Of a multimodal config that transformers does not know, these concern the language model's layers.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "rope_parameters", "rope_scaling", "rope_theta")


class UnknownModelError(ValueError):
    """Its argument is a model type whose layers are not described here."""

    def __str__(self) -> str:
        known = ", ".join(sorted([*FAMILIES, *READ_AS]))
        return f"config: unknown model_type {self.args[0]!r}; the known ones are {known}"


def read_config(source: Any) -> Any:
    """`source` is a config object, a parsed `config.json`, that file or its folder, or a model's name on the Hub."""
    if hasattr(source, "get_text_config"):
        return _from_dict(source.to_dict()) if source.model_type in READ_AS else source
    if isinstance(source, (str, os.PathLike)):
        from transformers import PreTrainedConfig

        is_path = os.path.isabs(source) or str(source).endswith(".json")
        if is_path and not os.path.exists(source):  # which transformers would call a bad name on the Hub
            raise FileNotFoundError(f"config: {source} does not exist")
        saved = PreTrainedConfig.get_config_dict(source)[0]
        if "model_type" not in saved:
            raise ValueError(f"config: expected a config.json with a model_type at {source}")
        return _from_dict(saved)
    if isinstance(source, Mapping) and "model_type" in source:
        return _from_dict(copy.deepcopy(dict(source)))
    expected = "a transformers config object, a dict with a model_type, a path or a model's name"
    raise TypeError(f"config: expected {expected}, got {type(source).__name__}")


def _from_dict(saved: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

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
    kind = CONFIG_MAPPING[name]
    if "text_config" in kind.sub_configs and "text_config" not in saved and "num_hidden_layers" in saved:
        # Only the language model is described. Some multimodal classes would put their defaults in its place.
        kind = type(kind().get_text_config())
    return kind.from_dict(saved)
