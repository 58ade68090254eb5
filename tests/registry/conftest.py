import pytest

from tests.registry.toy import World


@pytest.fixture
def world(monkeypatch):
    for name in ("KERNELCAT_BACKEND", "KERNELCAT_CHECK", "KERNELCAT_TUNING", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    return World()
