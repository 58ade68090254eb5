"""The same tests run on any machine: on its GPU if it has one, otherwise with Triton's interpreter."""

import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# A FlashInfer module that is not built yet would take minutes to compile; its spec is skipped instead.
os.environ.setdefault("FLASHINFER_DISABLE_JIT", "1")
# The tests are about the built-in catalog, whatever plug-ins are installed.
os.environ["KERNELCAT_PLUGINS"] = ""
# Each core has a worker of its own, so neither a worker nor a process that it starts gains by using more.
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
torch.set_num_threads(1)
if torch.cuda.is_available():
    import torch._inductor.config

    import tests.compiler_speed  # noqa: F401

    # Inductor would compile and time several versions of each of its own kernels.
    torch._inductor.config.triton.autotune_pointwise = False
else:
    from tests.interpreter_speed import speed_up

    speed_up()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="without a GPU, run the sweeps too")
    parser.addoption("--release", action="store_true", help="fail on kernels that do not load, and on stale grades")


def pytest_configure(config):
    from tests import workers
    from tests.compile_time import save_compile_time

    save_compile_time()
    config.pluginmanager.register(workers)
    config.addinivalue_line(
        "markers", "long(workers): takes long on a GPU, so it starts first, on at most so many workers"
    )
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "slow: a sweep that runs on a GPU, and in the interpreter only with --slow")


@pytest.fixture(autouse=True)
def no_bad_index_is_left_reported():
    """A report would otherwise fail whichever test came next."""
    yield
    from kernelcat import check_indices

    check_indices(wait=True)


@pytest.fixture(autouse=True)
def gpu_memory_is_given_back():
    yield
    from tests.far_memory import give_back

    give_back()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With --release, a kernel that suits the card but cannot be imported or built fails its tests."""
    from kernelcat.registry.selector import LOAD_FAILURES

    report = yield
    skipped = call.excinfo is not None and call.excinfo.errisinstance(pytest.skip.Exception)
    if (
        skipped
        and item.config.getoption("release")
        and any(words in str(call.excinfo.value) for words in LOAD_FAILURES)
    ):
        report.outcome, report.longrepr = "failed", str(call.excinfo.value)
    return report


def pytest_collection_finish():
    # Triton's interpreter makes much garbage, and each collection would otherwise walk all that has been imported.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slow") and not torch.cuda.is_available() and not item.config.getoption("slow"):
        pytest.skip("needs a CUDA device, or --slow")
