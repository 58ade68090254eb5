"""Every axis of every tensor of every kernel reaches beyond 2^31 elements, while each stride still fits in 32 bits."""

import dataclasses
from itertools import islice

import pytest
import torch

from kernelcat.verification.verify import tensors_of, verify
from tests.far_memory import arena_of
from tests.hardening.calls import TRITON_SPECS, accepts, covering_cases, declared, each, mapped, parameters_of
from tests.support import DEVICE

# The last entry of an axis is often a spare one, so a third of them lie beyond 2^31.
REACH = 3 * 2**30


@pytest.fixture
def arena():
    with arena_of(4 * REACH + 2**30) as memory:
        yield memory


def far_views(arena, tensors, axis):
    """Views of `arena` that do not overlap: it is cut into periods, and each tensor has its own part of every one."""
    slices = {path: t.select(axis, 0).clone(memory_format=torch.contiguous_format) for path, t in tensors.items()}
    starts, period = {}, 0
    for path, piece in slices.items():
        starts[path], period = period, period + -(-piece.nbytes // 256) * 256
    views = {}
    for path, t in tensors.items():
        step = -(-REACH * t.itemsize // ((t.shape[axis] - 1) * period)) * period // t.itemsize
        strides = (*slices[path].stride()[:axis], step, *slices[path].stride()[axis:])
        flat = arena.view(t.dtype)
        views[path] = flat.as_strided(t.shape, strides, flat.storage_offset() + starts[path] // t.itemsize)
    return views


def long_along(op, call, axis):
    """The tensors that have enough entries on that axis to be spread."""
    return {
        path: t
        for path, t in tensors_of(op, call).items()
        if t.dim() > max(axis, 1) and t.shape[axis] > 2 and t.numel() and t.itemsize <= 4
        if t.device.type == DEVICE
    }


def spreading(spec, arena, axis, spread):
    """For `verify`: run the call on far views of all its tensors that may be strided along `axis`."""
    op = declared(spec)[0]

    def run(kernel, call):
        tensors = long_along(op, call, axis)
        views = far_views(arena, tensors, axis)
        views = {path: view for path, view in views.items() if accepts(spec, call, {path: view})}
        if not accepts(spec, call, views):
            views = {}
        spread.extend(views)
        returned = kernel(**mapped(op, call, lambda path, t: views[path].copy_(t) if path in views else t))
        for path in views.keys() & op.writes:
            tensors[path].copy_(views[path])
        return returned

    return run


def with_several_heads(cases, name):
    """An axis of two entries cannot pass 2^31 with a stride below that."""
    default = getattr(parameters_of(cases).get("kv_heads"), "default", None)
    if "heads" not in parameters_of(cases) or cases.tests[name].get("kv_heads", default) != 2:
        return cases
    return dataclasses.replace(cases, tests=cases.tests | {name: cases.tests[name] | {"heads": 8, "kv_heads": 4}})


def cases_to_spread(spec):
    """An unsplit attention kernel reads the options' tensors with the same code as its twin, so one case will do."""
    if spec.name.endswith("unsplit") and ".attention." in spec.target:
        cases = declared(spec)[1]
        return list(islice((name for name in cases.tests if accepts(spec, cases.make(name, DEVICE)[0], {})), 1))
    return covering_cases(spec)


@pytest.mark.long(workers=3)  # more would wait for memory
@pytest.mark.slow
@each(TRITON_SPECS)
def test_far_rows_are_read_and_written(spec, arena):
    op, cases = declared(spec)
    spread, faults = [], {}
    for name in cases_to_spread(spec):
        wider = with_several_heads(cases, name)
        call, wide_call = (given.make(name, DEVICE)[0] for given in (cases, wider))
        for axis in range(max(tensor.dim() for tensor in tensors_of(op, call).values())):
            # Other heads need other kernels, so they are taken only where they let one more tensor be spread.
            gains = long_along(op, wide_call, axis).keys() - long_along(op, call, axis).keys()
            chosen = wider if gains and accepts(spec, wide_call, {}) else cases
            if outcome := verify(spec, chosen, name, DEVICE, spreading(spec, arena, axis, spread)):
                faults[name, axis] = outcome
    assert faults == {}
    if not spread:
        pytest.skip("takes no strided tensor of two or more axes here")
