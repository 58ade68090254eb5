"""Attention kernels for LLM inference. `get_kernel` gives each call to the first kernel that runs it correctly."""

from kernelcat.inventory.warming import warm_up
from kernelcat.ops.cases import Cases, Cost, Inputs, Malformed
from kernelcat.ops.catalog import CATALOG as _CATALOG
from kernelcat.ops.catalog import get_kernel, list_kernels, register_kernel, register_op
from kernelcat.registry.errors import FallbackWarning, NoKernelError, PluginWarning
from kernelcat.registry.op import Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.settings import batch_invariant, use_backend
from kernelcat.registry.spec import CapabilityRequirement, FormatSignature, KernelBackend, KernelSpec, Rule

__all__ = [
    "CapabilityRequirement",
    "Cases",
    "Cost",
    "FallbackWarning",
    "Feature",
    "FormatSignature",
    "Inputs",
    "KernelBackend",
    "KernelSpec",
    "Malformed",
    "NewTensor",
    "NoKernelError",
    "Op",
    "PluginWarning",
    "Rule",
    "batch_invariant",
    "get_kernel",
    "list_kernels",
    "register_kernel",
    "register_op",
    "use_backend",
    "warm_up",
]

# Plug-ins import this package, so they load at the catalog's first use from here on.
_CATALOG.plugins.due = True
