"""Random specs, devices, settings and calls: the selector takes the first eligible spec, and never another."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelcat import CapabilityRequirement, FormatSignature, NoKernelError, Rule, batch_invariant, use_backend
from kernelcat.registry.device import Device
from tests.hardening.seeded import seeded
from tests.registry.toy import World

ORDER = ["triton", "cuda", "reference"]
SMS = [(7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (10, 3), (12, 0)]
DTYPES = ["float16", "bfloat16", "float32"]
MOSTLY = st.integers(0, 3).map(lambda number: number < 3)


def records(**fields):
    return st.builds(SimpleNamespace, **fields)


SPECS = records(
    backend=st.sampled_from(ORDER[:2]),
    priority=st.integers(1, 3),
    ranges=st.lists(st.lists(st.sampled_from(SMS), min_size=2, max_size=2).map(sorted), max_size=2),
    dtypes=st.sets(st.sampled_from(DTYPES)).map(sorted),
    cache_dtypes=st.sets(st.sampled_from(DTYPES)).map(sorted),
    **dict.fromkeys(["window", "takes_strides", "graph_safe", "invariant", "installed", "imports"], MOSTLY),
)
CALLS = records(
    dtype=st.sampled_from(DTYPES),
    cache_dtype=st.sampled_from([None, *DTYPES]),
    pin=st.sampled_from([None, None, None, *ORDER]),
    preferred=st.sampled_from(ORDER),
    **dict.fromkeys(["window", "strided", "capturing", "invariant"], MOSTLY.map(lambda mostly: not mostly)),
)


def register(world, name, spec):
    world.add(
        spec.backend,
        name=name,
        priority=spec.priority,
        capabilities={CapabilityRequirement.cuda(*ends) for ends in spec.ranges},
        format_signature=FormatSignature(spec.dtypes, roles={"kv": spec.cache_dtypes}),
        features=["window"] * spec.window,
        can_use=[] if spec.takes_strides else [Rule("a contiguous x", lambda a: a.x.is_contiguous())],
        requires=["torch" if spec.installed else "torch<1"],
        graph_safe=spec.graph_safe,
        batch_invariant=spec.invariant,
        target=f"tests.registry.toy:{spec.backend if spec.imports else 'absent'}",
    )


def eligible(spec, call, device):
    """The rules of the manual, stated without the selector's code."""
    return all(
        (
            not spec.ranges or (device.kind == "cuda" and any(low <= device.sm <= high for low, high in spec.ranges)),
            call.dtype in (spec.dtypes or DTYPES),
            call.cache_dtype in (None, *(spec.cache_dtypes or DTYPES)),
            spec.window or not call.window,
            spec.takes_strides or not call.strided,
            spec.graph_safe or not (call.capturing and device.kind != "cpu"),
            spec.invariant or not call.invariant,
            spec.installed and spec.imports,
        )
    )


def expected(specs, call, device):
    candidates = [(s.backend, -s.priority, name) for name, s in specs.items() if eligible(s, call, device)]
    if not call.invariant and not (call.capturing and device.kind != "cpu"):
        candidates.append(("reference", 0, "reference"))
    allowed = [candidate for candidate in candidates if call.pin in (None, candidate[0])]
    return min(allowed, key=lambda c: (c[0] != call.preferred, ORDER.index(c[0]), *c[1:]), default=[None])[-1]


def selected(world, call):
    world.capturing = call.capturing
    x = torch.zeros(3, 8 if call.strided else 4, dtype=getattr(torch, call.dtype))[:, :4]
    cache = call.cache_dtype and torch.zeros(2, 4, dtype=getattr(torch, call.cache_dtype))
    with use_backend(call.preferred), batch_invariant() if call.invariant else contextlib.nullcontext():
        try:
            return world.kernel(call.pin).select(x, cache, window=int(call.window)).name
        except NoKernelError:
            return None


@seeded(100)
@given(
    specs=st.lists(SPECS, min_size=2, max_size=5),
    calls=st.lists(CALLS, min_size=2, max_size=5),
    device=st.sampled_from([*(f"{major}{minor}" for major, minor in SMS), "gfx942", "cpu"]).map(Device.named),
)
def test_the_first_eligible_spec_is_selected(specs, calls, device):
    """Every call is repeated after each registration, so a remembered choice that has gone stale would show."""
    world, registered = World(), {}
    world.device = device
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        for number, spec in enumerate(specs):
            register(world, name := f"spec{7 * number % 5}", spec)
            registered[name] = spec
            assert [selected(world, call) for call in calls] == [expected(registered, call, device) for call in calls]
