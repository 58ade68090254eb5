"""What every op's custom op inherits from its declaration."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.inventory.verification import tensors_of
from kernelcat.ops.cases import cases_of
from kernelcat.ops.catalog import CATALOG
from kernelcat.ops.custom_ops import CUSTOM_OPS, encoded
from kernelcat.registry.results import NewTensor, parts_of
from tests.support import DEVICE

WITHOUT_TENSORS = ["attention.build_rope_table", "attention.precompute_freqs_cis"]
OPS = [op for op in CATALOG.ops("attention.*") if op.name not in WITHOUT_TENSORS]
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name.removeprefix("attention."))
pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


@each_op
def test_the_declared_results_are_the_real_ones(op):
    custom, cases = CUSTOM_OPS[op.name], cases_of(op)
    assert not isinstance(custom, str), custom
    for name in cases.tests:
        call = cases.make(name, DEVICE)[0]
        assert isinstance(encoded(custom, (), call)[1], dict) or call["score_mod"] is not None
        if not op.returns:
            continue
        given = {t.untyped_storage().data_ptr() for t in tensors_of(op, call).values() if t.numel()}
        planned, real = custom.planned(call), get_kernel(op.name)(**call)
        for plan, part in zip(parts_of(planned), parts_of(real), strict=True):
            if isinstance(plan, NewTensor):
                sizes = zip(plan.shape, part.shape, strict=True)
                assert plan.dtype == part.dtype and all(size in (None, actual) for size, actual in sizes), name
                assert not part.numel() or part.untyped_storage().data_ptr() not in given, name
            elif isinstance(plan, torch.Tensor):
                assert plan.is_set_to(part), name
            else:
                assert plan == part, name
