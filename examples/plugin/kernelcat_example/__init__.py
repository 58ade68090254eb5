"""A kernelcat plug-in. Kernels and cases are named by strings, so loading it imports neither them nor Triton."""

from __future__ import annotations

from typing import Any

from kernelcat import CapabilityRequirement, FormatSignature, KernelSpec, Rule, register_kernel, register_op
from kernelcat_example.gate import OUTPUT_GATE


def _register_triton(op: str, launcher: str, **fields: Any) -> None:
    shared: dict[str, Any] = {
        "name": "example",
        "backend": "triton",
        "capabilities": {CapabilityRequirement.cuda(min_sm=(8, 0))},
        "format_signature": FormatSignature(("float16", "bfloat16", "float32")),
        "requires": ["triton>=3.6"],
        "graph_safe": True,
    }
    register_kernel(KernelSpec(op, target=f"kernelcat_example.kernels:{launcher}", **shared, **fields))


def register() -> None:
    """The entry point."""
    register_op(OUTPUT_GATE)
    dense = Rule("contiguous tensors", lambda a: a.x.is_contiguous() and a.gate.is_contiguous())
    _register_triton(OUTPUT_GATE.name, "output_gate", features={"swish"}, can_use=[dense])

    # It declares no feature, so calls with a weight still go to the built-in kernel.
    short = Rule("contiguous rows of 1 to 1024", lambda a: a.x.is_contiguous() and 1 <= a.x.shape[-1] <= 1024)
    _register_triton("attention.rms_normalize_triton", "rms_normalize", can_use=[short])
