"""The model types of transformers that have RoPE, with their own rotary modules.

`python -m tests.rope.transformers_models` writes kernelcat/ops/rope/model_defaults.json from their config classes.
"""

import contextlib
import copy
import functools
import json
import math
import os
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, modeling_rope_utils
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import maybe_autocast

from tests.support import ROOT

DEFAULTS = ROOT / "kernelcat/ops/rope/model_defaults.json"
MODELS = Path(transformers.__file__).parent / "models"

# These have RoPE and no `rope_parameters`, so their base is in their code or under another key.
OLDER = ("gptj", "codegen", "roformer", "esm", "clvp_encoder", "seamless_m4t", "wav2vec2-bert", "wav2vec2-conformer")
SIZES = (
    *("hidden_size", "num_attention_heads", "max_position_embeddings", "embed_dim", "projection_dim"),
    *("speech_encoder_attention_heads", "memory_attention_hidden_size", "memory_attention_downsample_rate"),
    "memory_attention_num_attention_heads",
)
FIELDS = ("head_dim", "qk_rope_head_dim", "rotary_dim", "compress_rope_theta", "original_max_position_embeddings")


@functools.cache
def sources(folder, kind):
    return "\n".join(path.read_text() for path in sorted((MODELS / folder).glob(f"{kind}_*.py")))


@functools.cache
def rope_types():
    def mentions_rope(name):
        return name in OLDER or "rope_" in sources(model_type_to_module_name(name), "configuration")

    names = filter(mentions_rope, CONFIG_MAPPING.keys())
    return [
        name for name in names if name in (*OLDER, "cohere2_moe") or hasattr(CONFIG_MAPPING[name], "rope_parameters")
    ]


def rotary_class(name):
    """The real class, run from its source: importing hundreds of models would take minutes."""
    config = CONFIG_MAPPING[name]
    source = sources(config.__module__.split(".")[2], "modeling")
    classes = {m[1]: m[0] for m in re.finditer(r"(?ms)^class (\w*Rotary\w*Embedding)\(nn.Module\).*?(?=^\S)", source)}

    def fit(key):
        same_kind = ("compute_axial" in classes[key]) == (config.default_rope_type == "axial")
        shared = len(os.path.commonprefix([key, config.__name__]))  # noqa: RUF071 (names, not paths)
        return same_kind, "Vision" not in key or "Vision" in config.__name__, shared, config.__name__ in classes[key]

    if not classes:  # The type is served by another one's model.
        model = MODEL_MAPPING_NAMES[name]
        return rotary_class(next(key for key in rope_types() if f"{CONFIG_MAPPING[key].__name__[:-6]}Model" == model))
    scope = vars(modeling_rope_utils) | {"nn": torch.nn, "math": math}
    scope |= {"deprecate_kwarg": deprecate_kwarg, "maybe_autocast": maybe_autocast}
    exec(f"from __future__ import annotations\n{classes[best := max(classes, key=fit)]}", scope)
    return scope[best]


def blocks(config):
    """The RoPE parameters by type of layer, or under None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return {label: block for label, block in parameters.items() if isinstance(block, dict)} or {None: parameters}


def _probed(kind, **changes):
    with contextlib.suppress(Exception):  # Some classes refuse the change.
        return blocks(kind(**copy.deepcopy(changes)))
    return {}


def _defaults_of(name):
    kind = CONFIG_MAPPING[name]
    config, entry = kind(), {}
    saved = config.to_dict()
    for key in (*SIZES, *FIELDS):
        own = kind.attribute_map.get(key, key)
        # A field without a default of its own follows from the others.
        if isinstance(value := saved.get(own) if key in SIZES else getattr(kind, own, None), (int, float)):
            entry[key] = value
    if name in OLDER:
        return entry | {"base": 10000.0}
    if name == "minimax_m3_vl_text":
        del entry["rotary_dim"]  # which its model does not read
    if name == "mimo_v2_flash":
        entry["share"] = 0.334  # which its rotary module assumes
    if name == "dots3_note_text":
        sliding = config.per_layer_config["sliding_attention"]
        entry |= {f"swa_{key}": getattr(sliding, key) for key in ("head_dim", "qk_nope_head_dim")}
    if name == "deepseek_v4":
        return entry | {"base": config.rope_theta, "share": config.partial_rotary_factor}
    if kind.default_rope_type == "axial" or name == "llama4_vision_model":
        entry["axial"] = True
    if "global_head_dim" in sources(kind.__module__.split(".")[2], "configuration") and saved.get("per_layer_config"):
        entry["global_head_dim"] = next(iter(saved["per_layer_config"].values()))["head_dim"]

    usual = blocks(config)
    bare = {label: {"rope_type": "default"} for label in usual}
    filled = _probed(kind, rope_parameters=bare.get(None, bare))
    for key, parameter in (("base", "rope_theta"), ("share", "partial_rotary_factor")):
        found = {label: block[parameter] for label, block in filled.items() if block.get(parameter)}
        if key == "base" and not found:
            found = {None: kind.default_theta}
        if set(found.values()) - {1} and not (key == "share" and "qk_rope_head_dim" in entry):
            entry[key] = found if len(set(found.values())) > 1 else next(iter(found.values()))
    if name == "olmo3":  # Its class gives a top-level rope_theta to the full layers only.
        entry["base"] = dict.fromkeys(usual, entry["base"])
    if usual != filled and usual != {None: {}}:
        parameters, moved = copy.deepcopy(config.rope_parameters), _probed(kind, rope_theta=12345.0)
        for label, block in moved.items():
            if block.get("rope_theta") == 12345.0:
                del (parameters if label is None else parameters[label])["rope_theta"]
        parameters.pop("max_position_embeddings", None)
        for block in (
            (parameters, *(parameters[label] for label in usual if label)) if "qk_rope_head_dim" in entry else ()
        ):
            block.pop("partial_rotary_factor", None)  # It follows from the sizes.
        entry["rope_parameters"] = parameters
    return entry


def write_defaults():
    entries = {name: _defaults_of(name) for name in rope_types()}
    for name in CONFIG_MAPPING.keys():  # noqa: SIM118 (a lazy mapping, which cannot be iterated)
        if part := CONFIG_MAPPING[name].sub_configs_defaults.get("text_config"):
            text = getattr(part.config_class, "model_type", None) or part.model_type
            if text in entries:
                entries[name] = {"text": text}
    lines = [f"{json.dumps(name)}: {json.dumps(entries[name], sort_keys=True)}" for name in sorted(entries)]
    DEFAULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_defaults()
