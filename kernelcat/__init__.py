"""Attention kernels for LLM inference. `get_kernel` gives each call to the first kernel that runs it correctly."""

from kernelcat.alarms import BadIndexError, check_indices
from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, Rounded
from kernelcat.ops.common.catalog import CATALOG as _CATALOG
from kernelcat.ops.common.catalog import get_kernel, list_kernels, register_kernel, register_op
from kernelcat.registry.errors import (
    FallbackWarning,
    MismatchWarning,
    NoKernelError,
    NonFiniteWarning,
    PluginWarning,
    StruckWarning,
    TuningWarning,
    UncheckedWarning,
)
from kernelcat.registry.op import Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.settings import batch_invariant, use_backend, use_tuning
from kernelcat.registry.spec import CapabilityRequirement, FormatSignature, KernelBackend, KernelSpec, Rule
from kernelcat.serving.shadow import shadow
from kernelcat.serving.trace import trace
from kernelcat.warming import warm_up, warming_up

__version__ = "0.2.0.dev0"

__all__ = [
    "BadIndexError",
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
    "MismatchWarning",
    "NewTensor",
    "NoKernelError",
    "NonFiniteWarning",
    "Op",
    "PluginWarning",
    "Rounded",
    "Rule",
    "StruckWarning",
    "TuningWarning",
    "UncheckedWarning",
    "batch_invariant",
    "check_indices",
    "get_kernel",
    "list_kernels",
    "register_kernel",
    "register_op",
    "shadow",
    "trace",
    "use_backend",
    "use_tuning",
    "warm_up",
    "warming_up",
]

# Plug-ins import this package, so they load at the catalog's first use from here on.
_CATALOG.plugins.due = True
