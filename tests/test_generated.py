"""The suite that every op and spec inherits from its declaration."""

import pytest

from kernelcat import list_kernels
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.testing import Suite

pytest.mark.gpu(Suite.test_graph_capture_works_or_is_declined_as_declared)


class TestCatalog(Suite):
    specs = list_kernels()


def test_a_users_spec_outranks_every_built_in_one():
    assert [spec for spec in TestCatalog.specs if spec.priority >= 100] == []


def test_every_feature_of_an_op_with_triton_kernels_is_honoured_by_one_of_them():
    """Specs list their features by hand. One that is forgotten would go to the reference, and its tests be skipped."""
    honoured = {}
    for spec in list_kernels(backend="triton"):
        honoured.setdefault(spec.op, set()).update(spec.features)
    assert {op: missing for op in honoured if (missing := CATALOG.op(op).feature_names - honoured[op])} == {}
