import pytest

from tests.engines.installed import Installed, is_fetched
from tests.release.conftest import from_wheel, repository  # noqa: F401


def _installed(engine, request, tmp_path_factory):
    if not is_fetched(engine):
        pytest.skip(f"needs {engine} in build/engines, which `make fetch` unpacks")
    installed = Installed(engine, request.getfixturevalue("from_wheel"), tmp_path_factory.mktemp(engine))
    yield installed
    installed.close()


@pytest.fixture(scope="session")
def in_vllm(request, tmp_path_factory):
    yield from _installed("vllm", request, tmp_path_factory)


@pytest.fixture(scope="session")
def in_sglang(request, tmp_path_factory):
    yield from _installed("sglang", request, tmp_path_factory)
