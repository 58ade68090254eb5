from tests.inventory.conftest import kernelcat, toy_catalog
from tests.registry.conftest import world

__all__ = ["kernelcat", "toy_catalog", "world"]
