"""What the built-in specs of each backend have in common."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from kernelcat.ops.common.catalog import register_kernel
from kernelcat.registry.op import Op
from kernelcat.registry.spec import CapabilityRequirement, FormatSignature, KernelBackend, KernelSpec, Rule

Dtypes = Collection[Any]
"""PyTorch dtypes, or their names."""

# Triton has no matrix instructions before sm80. Kernels in these folders need none.
_WITHOUT_MATMULS = ("cache.", "merge.", "metadata.", "padding.", "parallel.", "rope.")
# Triton 3.6 crashes on some of our kernels in its pass over AMD's pointers, and 3.7 has not been tried.
AMD = {gfx: CapabilityRequirement("hip", gfx=gfx, requires=("triton>=3.8",)) for gfx in ("gfx942", "gfx950")}
NVIDIA_ONLY = frozenset({CapabilityRequirement.cuda(min_sm=(8, 0))})
"""The capabilities of a portable kernel that does not suit AMD's cards."""


def _register(
    op: Op, backend: KernelBackend, target: str, dtypes: Dtypes, roles: Mapping[str, Dtypes], fields: dict[str, Any]
) -> KernelSpec:
    signature = FormatSignature(dtypes, roles=roles)
    target = f"kernelcat.kernels.{backend}.{target}"
    return register_kernel(KernelSpec(op.name, backend, target, format_signature=signature, **fields))


def register_triton(
    op: Op, target: str, dtypes: Dtypes = (), roles: Mapping[str, Dtypes] | None = None, **fields: Any
) -> KernelSpec:
    """Declare a launcher in `kernelcat.kernels.triton`. By default it is portable and safe in CUDA graphs."""
    nvidia = CapabilityRequirement.cuda(min_sm=(7, 5) if target.startswith(_WITHOUT_MATMULS) else (8, 0))
    defaults = {
        "name": "portable",
        "priority": 10,
        "capabilities": {nvidia, *AMD.values()},
        "requires": ("triton>=3.6",),
        "prepare": "kernelcat.kernels.triton.runtime.launch:prepare",
        "graph_safe": True,
    }
    return _register(op, KernelBackend.TRITON, target, dtypes, roles or {}, defaults | fields)


def register_hopper(
    op: Op, target: str, dtypes: Dtypes, roles: Mapping[str, Dtypes] | None = None, **fields: Any
) -> KernelSpec:
    """Declare a Gluon launcher for sm90, ahead of the op's portable one."""
    # Compiling it for another SM ends the process, and Gluon's names change between versions.
    sm90 = {CapabilityRequirement.cuda(min_sm=(9, 0), max_sm=(9, 0))}
    defaults = {"name": "hopper", "priority": 20, "capabilities": sm90, "requires": ("triton>=3.6,<3.10",)}
    return register_triton(op, target, dtypes, roles, **defaults | fields)


def aligned_strides(*names: str) -> Rule:
    """For asynchronous copies of 16 bytes from tensors `[rows, heads, width]`."""

    def holds(tensor: Any) -> bool:
        return tensor.stride(2) == 1 and not any(tensor.stride(axis) * tensor.itemsize % 16 for axis in (0, 1))

    return Rule("dense rows at multiples of 16 bytes", lambda a: all(holds(getattr(a, n)) for n in names))


def register_flashinfer(
    op: Op, target: str, dtypes: Dtypes, roles: Mapping[str, Dtypes] | None = None, *, prepare: str, **fields: Any
) -> KernelSpec:
    """Declare an adapter in `kernelcat.kernels.cuda`, with the function there that loads its FlashInfer module."""
    defaults = {
        "name": "flashinfer",
        "priority": 10,
        "capabilities": {CapabilityRequirement.cuda(min_sm=(7, 5), max_sm=(12, 1))},
        "requires": ("flashinfer-python>=0.7.6.post1,<0.8",),
        "prepare": f"kernelcat.kernels.cuda.{prepare}",
        # An adapter that can be captured checks on the device. The others wait for the GPU anyway.
        "trusts_indices": not fields.get("graph_safe", False),
    }
    return _register(op, KernelBackend.CUDA, target, dtypes, roles or {}, defaults | fields)
