"""Handles in other processes, the environment, and tensors that only wrap others."""

import os
import pickle
import signal
import sys
import threading
import time

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import kernelcat
from kernelcat import get_kernel
from kernelcat.registry import settings
from tests.registry.toy import X

MERGE = get_kernel("attention.merge_states")
forking = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_a_child(work):
    """Whether `work` returns something true there, and soon."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@forking
def test_a_fork_waits_for_a_thread_that_is_importing_a_kernel(world, tmp_path, monkeypatch):
    source = "import sys, time\nsys.importing.set()\ntime.sleep(0.3)\nrun = lambda *args: 'slow'\n"
    (tmp_path / "slow_kernel.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "importing", threading.Event(), raising=False)
    world.add(target="slow_kernel:run")
    thread = threading.Thread(target=world.kernel(), args=(X,))
    thread.start()
    assert sys.importing.wait(30)
    assert in_a_child(lambda: world.kernel()(X) == "slow")
    thread.join()
    del sys.modules["slow_kernel"]


@forking
def test_a_child_finds_free_the_locks_that_another_thread_held(world):
    world.add()
    held = threading.Event()

    def hold():
        with settings._wrappers_lock, world.catalog._lock, world.catalog.selector._warning_lock, calls._lock:
            held.set()
            time.sleep(0.2)

    with kernelcat.trace() as calls:
        thread = threading.Thread(target=hold)
        thread.start()
        assert held.wait(30)
        assert in_a_child(lambda: world.kernel()(X) == "triton" and world.kernel("reference")(X) == "reference")
        thread.join()


@pytest.mark.parametrize("pin", [{}, {"backend": "reference"}, {"backend": "triton", "name": "portable"}])
def test_a_handle_is_pickled_with_its_pin(pin):
    kernel = get_kernel(MERGE.op.name, **pin)
    assert pickle.loads(pickle.dumps(kernel)) is kernel
    assert pickle.loads(pickle.dumps(kernel.can_use)) == kernel.can_use


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("CHEK", "1", "did you mean KERNELCAT_CHECK"),
        ("check", "1", "did you mean KERNELCAT_CHECK"),
        ("BATCH_INVARIANCE", "1", "did you mean KERNELCAT_BATCH_INVARIANT"),
        ("CHECK", "all", "expected 1 or 0"),
        ("TRACE", "2", "expected 1 or 0"),
        ("BATCH_INVARIANT", "always", "expected 1 or 0"),
        ("BACKEND", "trition", "trition"),
        ("SHADOW", "all", "from 0 to 1"),
        ("TUNING", "absent.json", "absent.json"),
        ("PLUGINS", "late", "changed since the plug-ins were loaded"),
    ],
)
def test_a_variable_that_cannot_be_applied_is_refused(monkeypatch, name, value, message):
    parts = torch.ones(2, 1, 1, 8), torch.ones(2, 1, 1)
    MERGE(*parts)
    monkeypatch.setenv(f"KERNELCAT_{name}", value)
    with pytest.raises(ValueError, match=f"^KERNELCAT_{name}: .*{message}"), kernelcat.use_backend("reference"):
        MERGE.explain(*parts)
    if name != "PLUGINS":  # which the tests have set already, so that only a new selection sees the change
        with pytest.raises(ValueError, match=name):
            MERGE(*parts)


def test_the_variables_of_a_site_or_of_a_kubernetes_service_pass(world, monkeypatch):
    for name in ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR", "SITE", "HOME"):
        monkeypatch.setenv(f"KERNELCAT_{name}", "80")
    assert world.kernel()(X) == "reference"


def test_the_shadow_folder_also_applies_to_a_block(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELCAT_SHADOW_DIR", str(tmp_path))
    with kernelcat.shadow() as outcome:
        assert outcome._folder == tmp_path


def test_a_wrapper_is_refused_by_name_after_a_plain_call_and_a_parameter_is_not():
    outputs, lses = torch.ones(2, 1, 1, 8), torch.ones(2, 1, 1)
    want = MERGE(outputs, lses)
    torch.testing.assert_close(MERGE(torch.nn.Parameter(outputs), lses), want)
    torch.compiler.reset()
    for run in (MERGE, torch.compile(lambda *parts: MERGE(*parts), backend="aot_eager")):
        with pytest.raises(ValueError, match="lses: expected a tensor with storage, got a TwoTensor"):
            run(outputs, TwoTensor(lses, lses.clone()))


def test_a_plain_tensor_whose_memory_does_not_hold_its_values_is_refused_by_name():
    outputs, freed = torch.ones(2, 1, 3, 8), torch.ones(2, 1, 3)
    freed.untyped_storage().resize_(0)  # as offloading does
    with pytest.raises(ValueError, match=r"lses: .* whose storage was freed"):
        MERGE(outputs, freed)
    numbers = torch.ones(2, 1, 3, dtype=torch.complex64)
    MERGE(outputs, numbers.imag)  # the handle remembers these strides
    with pytest.raises(ValueError, match=r"lses: .* lazily negated"):
        MERGE(outputs, numbers.conj().imag)
