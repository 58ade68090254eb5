"""The suite that every op and spec inherits from its declaration."""

import pytest

from kernelcat import list_kernels
from kernelcat.testing import Suite

pytest.mark.gpu(Suite.test_graph_capture_works_or_is_declined_as_declared)


class TestCatalog(Suite):
    specs = list_kernels()


def test_a_users_spec_outranks_every_built_in_one():
    assert [spec for spec in TestCatalog.specs if spec.priority >= 100] == []
