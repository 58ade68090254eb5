"""Which kernels are declared for AMD's cards. tests/release/amd_sample.py compiles some."""

from types import SimpleNamespace

import pytest

from kernelcat import CapabilityRequirement, list_kernels
from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.inventory.evidence import store
from kernelcat.inventory.evidence.fingerprint import reached_by
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.runtime import amd, launch
from kernelcat.kernels.triton.sparse.large_blocks import has_large_blocks
from kernelcat.registry import selector
from kernelcat.registry.device import Device
from tests.support import spec_of


@pytest.mark.parametrize(
    ("card", "has_3_8", "reason"),
    [
        ("gfx942", True, None),
        ("mi355x", True, None),
        ("gfx942", False, "needs triton>=3.8"),
        ("sm80", False, None),
        ("gfx90a", True, "needs sm80+ or gfx942 or gfx950, but the device is gfx90a (hip)"),
    ],
)
def test_two_generations_get_the_portable_kernels_from_triton_3_8_on(card, has_3_8, reason, monkeypatch):
    monkeypatch.setattr(selector, "unmet", lambda text: f"needs {text}" if "3.8" in text and not has_3_8 else None)
    reasons = selector.machine_reasons(spec_of("paged_attention"), selector.Situation(Device.named(card)))
    assert reasons == ([reason] if reason else [])


def test_the_kernel_that_crashes_gfx950s_compiler_is_declined_there():
    spec, situation = spec_of("fused_qk_gemma_rmsnorm_rope_gate"), selector.Situation(Device.named("gfx950"))
    assert selector.machine_reasons(spec, situation) == ["needs sm75+ or gfx942, but the device is gfx950 (hip)"]


def test_no_kernel_for_amd_uses_our_shared_memory():
    """Without PTX it is one tensor for all programs, which is right only where they run one at a time.

    `sparse_attention` sorts in it, but only where `has_large_blocks`.
    """
    users = [
        spec
        for spec in list_kernels(backend="triton")
        if any(module.endswith(".common.shared_memory") for module, _ in reached_by(store.code_of(spec)))
    ]
    assert len(users) > 1 and [spec.op for spec in users if "gfx" in spec.devices] == ["attention.sparse_attention"]
    own = SimpleNamespace(keys_per_entry=128, rows_per_page=128)
    for card, sorts in (("h100", True), ("gfx942", False), ("gfx950", False)):
        setup = SimpleNamespace(gpu=gpu_like(Device.named(card)), dims=Dims(16, 1, 128, 128, 2, 2), own=own)
        assert has_large_blocks(setup) == sorts


def test_every_launch_takes_tritons_own_path(monkeypatch):
    monkeypatch.setattr(launch, "current_device", lambda: 0)
    with amd.targeted(False):
        assert launch.can_launch_directly(0)
    with amd.targeted(True):
        assert not launch.can_launch_directly(0)


@pytest.mark.parametrize(("kind", "gfx"), [("cuda", "gfx942"), ("hip", "mi300x")])
def test_a_gfx_name_must_be_one_and_be_amds(kind, gfx):
    with pytest.raises(ValueError, match="gfx: expected"):
        CapabilityRequirement(kind, gfx=gfx)
