"""The short names of dtypes in tables and on the command line."""

from __future__ import annotations

from kernelcat.registry.spec import KernelSpec

DTYPE_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2": "e5m2",
}


def short_dtype(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return DTYPE_NAMES.get(name, name)


def dtypes_of(spec: KernelSpec) -> list[str]:
    """The common dtypes, then an item for each role that differs: "kv: +e4m3" if it only adds to them."""
    common = spec.format_signature.supported_dtypes
    items = [" ".join(map(short_dtype, common)) or "any"]
    for role, dtypes in spec.format_signature.roles.items():
        adds = bool(common) and set(common) < set(dtypes)
        words = [f"+{short_dtype(d)}" for d in dtypes if d not in common] if adds else map(short_dtype, dtypes)
        if set(dtypes) != set(common):
            items.append(f"{role}: {' '.join(words) or 'any'}")
    return items
