"""Which RoPE parameters and sizes hold for which layers of a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelcat.ops.common.checks import fail
from kernelcat.ops.rope.config_keys import (
    BLOCKS,
    ORIGINAL_LENGTH,
    SPELLINGS,
    agreed,
    conflict,
    refuse_misspellings,
    refuse_unknown_keys,
    spelt,
)
from kernelcat.ops.rope.config_model import Model

FULL, SLIDING = "full_attention", "sliding_attention"

# Other names for a type of RoPE.
_KINDS = {
    **dict.fromkeys(("mrope", "bailing_mrope"), "default"),
    **dict.fromkeys(("deepseek_yarn", "deepseek_llama_scaling", "bailing_mrope_yarn"), "yarn"),
    "su": "longrope",
    "xdrope": "dynamic",
    "mllama4": "axial",
}
# Where a type of layer has no parameters under its own name, they are under this one.
_TABLE_OF = {
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), "compress"),
    SLIDING: "main",
    "indexed_attention": FULL,
    FULL: "indexed_attention",
}
# A `rope_scaling` of these model types stretches the full layers only, and of these the sliding ones too.
_SCALE_FULL = ("gemma3_text", "gemma3n_text", "t5gemma2_text", "t5gemma2_decoder", "olmo3", "step3p5", "plamo3")
_SCALE_BOTH = ("modernbert", "modernbert-decoder", "dots3_note_text")
_SHARED = ("rope_theta", "partial_rotary_factor")
_LISTS = ("rope_theta", "layer_rope_theta", "partial_rotary_factors")
_BY_INDEX = (*_LISTS, "rope_scaling_layers")
_LISTS_OF = {"layer_types": str, "yarn_only_types": str, "rope_scaling_layers": int, "hybrid_layer_pattern": int}

Block = dict[str, tuple[str, Any]]
"""For each parameter, the key under which the config has it, and its value."""


@dataclass(frozen=True)
class LayerRope:
    """One layer's RoPE parameters, and the config's top-level values as they hold for it. `label` is its type."""

    label: str | None
    block: Block
    values: dict[str, Any]


def _is_nested(parameters: Mapping[str, Any]) -> bool:
    return any(isinstance(item, Mapping) for item in parameters.values())


def _merged(model: Model, blocks: Mapping[str, Mapping[str, Any]]) -> Block:
    """One block with the parameters of all. A later one may scale an earlier one that is plain, but change nothing."""
    merged: Block = {}
    for place, parameters in blocks.items():
        if merged.get("rope_type", ("", ""))[1] == "default" and {"rope_type", "type"} & set(parameters):
            del merged["rope_type"]
        for key, value in parameters.items():
            name = "rope_type" if key == "type" else key
            if name == "rope_type" and isinstance(value, str):
                if value.startswith("deepseek_"):
                    merged["is_deepseek"] = place, True
                # Phi-3's first release called LongRoPE "yarn".
                is_phi = value == "yarn" and model.name in ("phi3", "phi4_multimodal")
                value = "longrope" if is_phi else _KINDS.get(value, value)
            if name not in merged or merged[name][1] is None:
                merged[name] = f"{place}.{key}", value
            elif value is not None and value != merged[name][1]:
                raise conflict(*merged[name], f"{place}.{key}", value)
    return merged


def _unscaled(block: Block) -> Block:
    return {name: block[name] for name in _SHARED if name in block}


def _without_base(block: Block) -> Block:
    return {name: entry for name, entry in block.items() if name != "rope_theta"}


class Layers:
    """A model's layers.

    Attributes:
        tables: the block of each type of layer, or None for one without RoPE. The key None stands for all types.
        types: each layer's type, or None where the config does not list them.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._values = model, dict(model.values)
        for key, kind in _LISTS_OF.items():
            items = self._values.get(key)
            if items is not None and not (isinstance(items, (list, tuple)) and all(isinstance(x, kind) for x in items)):
                fail(f"config: {key}", f"a list of {kind.__name__}", repr(items))
        self._overrides = self._read_overrides()
        self.tables: dict[Any, Block | None] = self._tables()
        self.types = self._types()

    def select(self, layer_type: str | None, index: int | None) -> list[LayerRope]:
        """Those of this type and this index that have RoPE."""
        chosen: list[tuple[int | None, str | None]] = list(enumerate(self.types))
        if index is not None:
            if chosen and index >= len(chosen):
                fail("layer_index", f"one of the config's {len(chosen)} layers", index)
            chosen = [(index, self.types[index] if chosen else None)]
        labels = [label for label in self.tables if label is not None]
        if not any(self.types):
            types = [layer_type] if layer_type is not None else labels or [None]
            chosen = [(i, label) for i, _ in chosen or [(None, None)] for label in types]
        chosen = [(i, kind) for i, kind in chosen if layer_type in (None, kind, self._label(kind))]
        if not chosen and index is not None:
            fail("layer_type", f"{self.types[index]!r}, the type of layer {index}", repr(layer_type))
        if not chosen and layer_type in labels:
            chosen = [(None, layer_type)]
        if not self._overrides and not any(isinstance(self._values.get(key), (list, tuple)) for key in _BY_INDEX):
            chosen = list({kind: (i, kind) for i, kind in chosen}.values())
        layers = [layer for i, kind in chosen if (layer := self._layer(i, kind)) is not None]
        if not layers and index is not None:
            raise ValueError(f"layer_index: layer {index} has no RoPE in this config")
        if not layers:
            known = [
                repr(kind) for kind in dict.fromkeys(labels or self.types) if self.tables.get(kind, {}) is not None
            ]
            fail("layer_type", f"a type with RoPE among the config's {', '.join(known)}", repr(layer_type))
        return layers

    def _read_overrides(self) -> dict[str, Mapping[str, Any]]:
        given = self._values.get("per_layer_config") or {}
        if not isinstance(given, Mapping) or not all(
            str(index).isdigit() and isinstance(changes, Mapping) for index, changes in given.items()
        ):
            fail("config: per_layer_config", "a dict of changes for each layer's index", repr(given))
        for changes in given.values():
            refuse_misspellings({**self._values, **changes})
            refuse_unknown_keys(changes)
        return {str(int(index)): changes for index, changes in given.items()}

    def _types(self) -> list[Any]:
        values = self._values
        if "compress" in self.tables and (ratios := values.get("compress_ratios")):
            least = 1 if self._model.name.startswith("deepseek_v41") else 2
            return ["compress" if ratio >= least else "main" for ratio in ratios]
        if values.get("layer_types"):
            return list(values["layer_types"])
        if pattern := values.get("hybrid_layer_pattern"):
            return [SLIDING if slides == 1 else FULL for slides in pattern]
        counts = [len(values[key]) for key in _LISTS if isinstance(values.get(key), (list, tuple))]
        if isinstance(values.get("num_hidden_layers"), int):
            counts = counts or [values["num_hidden_layers"]]
        # Without a count, one more layer stands for those that no list names.
        named = [*map(int, self._overrides), *(values.get("rope_scaling_layers") or ())]
        return [None] * max(counts or [max(named, default=-2) + 2])

    def _tables(self) -> dict[Any, Block | None]:
        model, values = self._model, self._values
        blocks, local = dict(model.blocks), spelt(values, "local_rope_theta")
        usual = model.defaults.get("rope_parameters")
        has_own = values.get("rope_parameters") is not None or local or isinstance(values.get("rope_theta"), list)
        if usual and not has_own and (not blocks or (_is_nested(usual) and model.name not in _SCALE_BOTH)):
            blocks = {f"{model.name}'s default rope_parameters": usual} | blocks
        nested = {place: block for place, block in blocks.items() if _is_nested(block)}
        flat = _merged(model, {place: block for place, block in blocks.items() if place not in nested})
        tables = self._nested(nested, flat) if nested else self._split(flat)
        if (sliding := tables.get(SLIDING)) is not None and local:
            stated = local | dict([sliding["rope_theta"]] if "rope_theta" in sliding else [])
            sliding["rope_theta"] = next(iter(local)), agreed(stated)
        if (compress := tables.get("compress")) is not None and "compress_rope_theta" in values:
            own = {"compress_rope_theta": values["compress_rope_theta"]}
            if "rope_theta" not in compress or own["compress_rope_theta"] != model.defaults.get("compress_rope_theta"):
                stated = own | dict([compress["rope_theta"]] if "rope_theta" in compress else [])
                compress["rope_theta"] = "compress_rope_theta", agreed(stated)
        if None not in tables:
            self._share_out(tables)
        return tables

    def _nested(self, nested: Mapping[str, Mapping[str, Any]], flat: Block) -> dict[Any, Block | None]:
        """The blocks of a config that has one for each type of layer."""
        model = self._model
        tables: dict[Any, Block | None] = {}
        if flat.get("rope_type", ("", "default"))[1] == "default" and set(flat) <= {"rope_type"}:
            flat = {}
        scaled = (FULL, SLIDING) if model.name in _SCALE_BOTH else (FULL,) if model.name in _SCALE_FULL else ()
        if flat and not scaled:
            place = next(iter(flat.values()))[0].rpartition(".")[0]
            raise ValueError(f"config: {place} is for all layers, but {next(iter(nested))} is by type; put it in there")
        beside = {key: (place, item) for place, block in nested.items() for key, item in block.items()}
        for label, (place, item) in beside.items():
            if item is None and label not in ("rope_type", *_SHARED):
                tables[label] = None
            elif isinstance(item, Mapping):
                own = {f"{place}.{label}": block[label] for place, block in nested.items() if block.get(label)}
                for key, value in flat.values() if label in scaled else ():
                    own.setdefault(key.rpartition(".")[0], {})
                    own[key.rpartition(".")[0]] |= {key.rpartition(".")[2]: value}
                tables[label] = _merged(model, own)
            elif label not in (*_SHARED, ORIGINAL_LENGTH) and not (
                label in ("rope_type", "type") and item == "default"
            ):
                raise ValueError(f"config: {place}.{label} stands beside the types of layer; put it in one of them")
        for name in (*_SHARED, ORIGINAL_LENGTH):
            for block in filter(None, tables.values()):
                if name in beside:
                    block.setdefault(name, (f"{beside[name][0]}.{name}", beside[name][1]))
        return tables

    def _split(self, flat: Block) -> dict[Any, Block | None]:
        """The blocks of a config that has one, and describes the other types of layer by further keys."""
        name, values, defaults = self._model.name, self._values, self._model.defaults
        if "compress_rope_theta" in values or "compress_rope_theta" in defaults:
            # DeepSeek-V4 stretches its compressed layers only, and leaves out YaRN's factor on cos and sin.
            compress = _without_base(flat)
            if flat.get("rope_type", ("", ""))[1] == "yarn":
                compress.setdefault("attention_factor", ("attention_factor", 1.0))
            if "compress_rope_theta" not in values:
                compress["rope_theta"] = "compress_rope_theta", defaults["compress_rope_theta"]
            return {"main": _unscaled(flat), "compress": compress}
        if own := values.get("swa_rope_parameters"):
            return {FULL: flat, SLIDING: _merged(self._model, {"swa_rope_parameters": own})}
        if name == "ergo":
            return {FULL: None, SLIDING: flat}
        local = spelt(values, "local_rope_theta")
        has_local_base = local or isinstance(defaults.get("base"), Mapping)
        if not has_local_base and name not in _SCALE_FULL:
            return {None: flat}
        both = name in _SCALE_BOTH or "local_rope_theta" in local or "yarn_only_types" in values
        if "swa_rope_theta" in local and not both and flat.get("rope_type", ("", "default"))[1] != "default":
            raise ValueError(f"config: {flat['rope_type'][0]} does not say if it holds for swa_rope_theta's layers too")
        sliding = dict(flat) if both else _unscaled(flat)
        usual = defaults.get("rope_parameters", {}).get(FULL) or {}
        if "rope_theta" in usual and not spelt(values, "rope_theta"):
            flat.setdefault("rope_theta", ("rope_theta", usual["rope_theta"]))
        return {FULL: flat, SLIDING: _without_base(sliding) if has_local_base else sliding}

    def _share_out(self, tables: Mapping[Any, Block | None]) -> None:
        """Give a top-level base or share to the types of layer that lack one. One that no type has is a conflict."""
        bases = self._model.defaults.get("base")
        has_local_base = isinstance(bases, Mapping) and self._model.name != "neomme"
        for name in _SHARED:
            stated = spelt(self._values, name)
            if not stated or isinstance(stated.get(name), (list, tuple)):
                continue
            blocks = [
                block
                for label, block in tables.items()
                if block is not None and not (name == "rope_theta" and label == SLIDING and has_local_base)
            ]
            for key in stated:
                del self._values[key]
            if all(name in block for block in blocks) and not any(stated.values()):
                continue
            entry = next(iter(stated)), agreed(stated)
            if blocks and entry[1] not in [block.setdefault(name, entry)[1] for block in blocks]:
                raise conflict(*entry, *blocks[0][name])

    def _label(self, kind: str | None) -> str | None:
        if None in self.tables or kind in self.tables:
            return kind
        return _TABLE_OF.get(str(kind))

    def _entry(self, key: str, index: int | None) -> Any:
        entries = self._values[key]
        if not isinstance(entries, (list, tuple)) or index is None or index >= len(entries):
            fail(f"config: {key}", "a list with an entry for each layer", repr(entries))
        return entries[index]

    def _layer(self, index: int | None, kind: str | None) -> LayerRope | None:
        label, values = self._label(kind), dict(self._values)
        if (shared := self.tables.get(None, self.tables.get(label))) is None:
            return None
        block, changes = dict(shared), dict(self._overrides.get(str(index), {}))

        own_sizes = {FULL: {"head_dim": "global_head_dim"}}.get(str(kind), {})
        if kind == SLIDING:
            own_sizes = {name: f"swa_{name}" for name in ("head_dim", "qk_rope_head_dim", "qk_nope_head_dim")}
        for name, key in own_sizes.items():
            if values.get(key) is not None:
                changes[name] = agreed({key: values[key], f"per_layer_config's {name}": changes.get(name)})
            elif key in self._model.defaults and "per_layer_config" not in values:
                changes[name] = self._model.defaults[key]
        if {"head_dim", "qk_nope_head_dim"} <= set(changes):
            changes.setdefault("qk_rope_head_dim", changes["head_dim"] - changes["qk_nope_head_dim"])
        if any(key in changes for key in BLOCKS):
            block = _merged(self._model, {f"per_layer_config.{k}": changes[k] or {} for k in BLOCKS if k in changes})
        for name in _SHARED:
            if name in changes:
                block.pop(name, None)
        values |= changes

        if isinstance(values.get("rope_theta"), (list, tuple)):
            values["rope_theta"] = self._entry("rope_theta", index)
        if values.get("partial_rotary_factors"):
            share = {"partial_rotary_factors": self._entry("partial_rotary_factors", index)}
            values["partial_rotary_factor"] = agreed(share | spelt(values, "partial_rotary_factor"))
        if values.get("layer_rope_theta") is not None:
            if (base := self._entry("layer_rope_theta", index)) == 0:
                return None
            block["rope_theta"] = "layer_rope_theta", base
            values = {key: value for key, value in values.items() if key not in SPELLINGS["rope_theta"]}
        scaled_layers, scaled_types = values.get("rope_scaling_layers"), values.get("yarn_only_types")
        if (scaled_layers is not None and index not in scaled_layers) or (scaled_types and kind not in scaled_types):
            block = _unscaled(block)
        return LayerRope(label, block, values)
