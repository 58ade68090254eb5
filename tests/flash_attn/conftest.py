import sys

import pytest
import torch

import kernelcat.flash_attn  # noqa: F401
from kernelcat import get_kernel
from kernelcat.registry.handle import Kernel


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "triton"])
def backend(request, monkeypatch):
    """Pins every op that the interface calls, since a CPU would otherwise only reach the references."""
    modules = [module for name, module in sys.modules.items() if name.startswith("kernelcat.flash_attn.")]
    handles = [(module, *entry) for module in modules for entry in vars(module).items() if isinstance(entry[1], Kernel)]
    assert handles
    for module, name, handle in handles:
        monkeypatch.setattr(module, name, get_kernel(handle.op.name, request.param))
