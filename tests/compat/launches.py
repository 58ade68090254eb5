"""Checks of `launch` and `replay` against Triton's own path. They compile for real, but launch on a mock driver.

They need a process where Triton is not interpreted. `triton_faults` runs them.
"""

import contextlib
import itertools
import os
import re
import warnings
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.knobs import HookChain

from kernelcat.kernels.triton.compat import posing, ptxas
from kernelcat.kernels.triton.runtime import launch, replay

CARD, STREAM = torch.device("cuda", 0), 77
X = torch.zeros(64)


class Rows(NamedTuple):
    base: torch.Tensor
    stride: int


@triton.jit
def fill(rows, scale, unused, count, WIDTH: tl.constexpr = 32):
    at = rows.base + rows.stride * tl.arange(0, WIDTH)
    tl.store(at, tl.load(at) * scale + count)


def addresses(value):
    if isinstance(value, tuple):
        return tuple(map(addresses, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def noting():
    """Yields the launches that reach the driver, each as Triton's launcher gets it, and whether Triton made it."""
    seen, functions = [], itertools.count(1)

    def run(x, y, z, stream, function, metadata, details, enter_hook, exit_hook, *args):
        for hook in (enter_hook, exit_hook):
            if hook is not None:
                hook(details)
        is_tritons = isinstance(args[0][0], torch.Tensor)
        seen.append(SimpleNamespace(call=(x, y, z, stream, function, metadata, addresses(args)), is_tritons=is_tritons))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: STREAM,
        launcher_cls=lambda *_: run,
        utils=SimpleNamespace(
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 232448},
            load_binary=lambda *_: (object(), next(functions), 32, 0, 1024),
        ),
    )
    triton.runtime.driver.set_active(driver)  # for good, since a kernel that is freed asks it to unload
    fill.device_caches.clear()
    with (
        mock.patch.multiple(launch, _compiled={}, current_device=lambda: 0, current_stream=lambda _: STREAM),
        mock.patch.object(replay, "current_stream", lambda _: STREAM),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(triton.knobs.runtime, "launch_enter_hook", HookChain()),
        mock.patch.object(triton.knobs.runtime, "launch_exit_hook", HookChain()),
    ):
        yield seen


@replay.replayable
def launcher(x, count=5):
    launch.launch(fill, (3, 2), CARD, Rows(x, 2), 0.5, None, count)


def direct_and_recorded_launches_equal_tritons():
    with noting() as seen:
        for x, count in ((X, 5), (X, 7), (X, 1), (X, 16), (X, 2**31), (X[1:], 5)):
            seen.clear()
            run = launcher.specialised()
            for _ in range(3):
                run(x, count)
            fill[3, 2](Rows(x, 2), 0.5, None, count, **launch._DEFAULTS)
            assert [each.is_tritons for each in seen[1:]] == [False, False, True]
            assert len({each.call for each in seen}) == 1, (count, seen)


def every_form_of_hook_sees_every_launch():
    forms = "empty chain", "none", "function", "chain"
    for before, after in itertools.product(forms, repeat=2):
        with noting() as seen:
            run, calls = launcher.specialised(), []
            for _ in range(3):
                run(X)
            for name, form in (("launch_enter_hook", before), ("launch_exit_hook", after)):
                if form == "chain":
                    getattr(triton.knobs.runtime, name).add(calls.append)
                elif form != "empty chain":
                    setattr(triton.knobs.runtime, name, calls.append if form == "function" else None)
            run(X), launcher(X)
            hooks = sum(form in ("function", "chain") for form in (before, after))
            assert (len(seen), len(calls), seen[-1].is_tritons) == (5, 2 * hooks, hooks > 0), (before, after)


def an_untested_triton_makes_every_launch_itself():
    with noting() as seen, mock.patch.object(launch, "IS_TESTED", False):
        run = launcher.specialised()
        for _ in range(4):
            run(X)
        assert [each.is_tritons for each in seen] == [True] * 4


def multiply_adds_are_fused_whatever_tritons_default():
    def compiled():
        return launch.compile_ahead(fill, CARD, Rows(X, 2), 0.5, None, 5)

    with noting(), warnings.catch_warnings(record=True) as warned:
        compiled()
        assert [str(warning.message) for warning in warned] == []
    with noting() as seen, triton.knobs.language.scope():
        triton.knobs.language.default_fp_fusion = False
        launcher(X)
        [kernel] = fill.device_caches[0][0].values()
        assert "fma.rn.f32" in kernel.asm["ptx"]
        assert (compiled(), len(seen)) == (kernel, 1)


def disassembling_prints_nothing():
    """What the tool prints would reach this process's standard error, which the test expects to be empty."""
    with noting():
        kernel = launch.compile_ahead(fill, CARD, Rows(X, 2), 0.5, None, 5)
    assert "FFMA" in ptxas.inspect(kernel.asm["cubin"], "-sass")


def launch_interception():
    """Fails as long as Triton's public hook cannot do the work of `interception`."""
    with noting() as seen:
        launcher(X)
        with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda **_: True):
            fill[3, 2](Rows(X, 2), 0.5, None, 5, **launch._DEFAULTS)
        assert len(seen) == 1, "a compiled kernel was launched"


def older_cards():
    """Fails as long as Triton's own override does not give the older card's PTX."""
    with noting(), mock.patch.dict(os.environ, TRITON_OVERRIDE_ARCH="sm86"):
        assert ".target sm_86" in launch.compile_ahead(fill, CARD, Rows(X, 2), 0.5, None, 5).asm["ptx"]


def a_posed_card_gets_its_own_ptx_and_limit_but_not_its_cache_entry():
    def compiled():
        fill.device_caches.clear()
        return launch.compile_ahead(fill, CARD, Rows(X, 2), 0.5, None, 5)

    def machine_code(kernel):
        return re.search(r"code for (sm_\d+)", ptxas.inspect(kernel.asm["cubin"], "-sass"))[1]

    with noting(), mock.patch.multiple(CUDABackend, make_cubin=CUDABackend.make_cubin, hash=CUDABackend.hash):
        own = compiled()
        with mock.patch.object(triton.runtime.driver.active, "get_current_target", lambda: GPUTarget("cuda", 86, 32)):
            theirs = compiled()
        posing.pose_as(86, 1000)
        posed = compiled()
        assert posed.asm["ptx"] == theirs.asm["ptx"] != own.asm["ptx"]
        assert (machine_code(posed), machine_code(theirs)) == ("sm_90", "sm_86")
        assert len({own.hash, theirs.hash, posed.hash}) == 3
        assert triton.compiler.compiler.max_shared_mem("a device that it has not asked about") == 1000


CHECKS = [
    direct_and_recorded_launches_equal_tritons,
    every_form_of_hook_sees_every_launch,
    an_untested_triton_makes_every_launch_itself,
    multiply_adds_are_fused_whatever_tritons_default,
    disassembling_prints_nothing,
    a_posed_card_gets_its_own_ptx_and_limit_but_not_its_cache_entry,
]
