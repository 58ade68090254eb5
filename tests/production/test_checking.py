"""`KERNELCAT_CHECK=1` reports NaN and Inf that a call produced, and no others."""

import warnings

import pytest
import torch

from kernelcat import NonFiniteWarning, get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.regions import non_finite, part
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import tensors_of
from tests.support import DEVICE, case, each_op

pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning", "error::kernelcat.NonFiniteWarning")

# They copy bits, which may be those of an empty shard or an unused slot.
MOVERS = ("attention.copy_states", "attention.dcp_pack_a2a_send", "attention.move_paged_kv")


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("KERNELCAT_CHECK", "1")


def finished_calls(op):
    """Outputs, scratch and unused slots start as NaN, and some queries see no key."""
    cases = cases_of(op)
    for name in cases.tests:
        call = cases.make(name, DEVICE)[0]
        before = {path: tensor.clone() for path, tensor in tensors_of(op, call).items() if path in op.writes}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", NonFiniteWarning)
            get_kernel(op.name)(**call)
        yield name, call, before, [str(w.message) for w in caught if w.category is NonFiniteWarning]


@each_op()
def test_what_a_call_writes_is_searched_and_nothing_else(op):
    for name, call, before, reports in finished_calls(op):
        assert reports == [], name
        defined = op.defined(op.bind((), call)) if op.defined else {}
        for path, old in before.items():
            if old.is_floating_point() and defined.get(path) is not None and op.name not in MOVERS:
                outside = torch.ones(old.shape, dtype=torch.bool, device=DEVICE)
                outside[defined[path]] = False
                assert torch.equal(bits(part(call[path], outside)), bits(part(old, outside))), (name, path)


@pytest.mark.parametrize(
    ("op", "spoilt", "value", "report"),
    [
        ("paged_attention", "q", torch.nan, "NaN in (out|return).*not finite: q"),
        ("extend_attention_fwd", "v_extend", torch.inf, "in o_extend.*not finite: .*v_extend"),
        ("launch_reshape_and_cache_flash", "value", -torch.inf, "left -Inf in value_cache; .*not finite: value$"),
        ("rms_normalize_triton", "x", torch.nan, "left NaN in x; the tensors that it only reads are finite$"),
    ],
)
def test_a_bad_value_is_reported_at_the_call_with_its_likely_source(op, spoilt, value, report, monkeypatch):
    kernel, call = get_kernel(f"attention.{op}"), case(op)
    call[spoilt].fill_(value)
    with pytest.warns(NonFiniteWarning, match=f"^attention.{op}: .*{report}") as caught:
        kernel(**call)
    assert [w.filename for w in caught if w.category is NonFiniteWarning] == [__file__]
    monkeypatch.delenv("KERNELCAT_CHECK")
    kernel(**call)


def test_an_overflow_of_the_output_is_reported():
    huge, lse = torch.full((1, 1, 8), 1e6, device=DEVICE), torch.zeros(1, 1, device=DEVICE)
    with pytest.raises(NonFiniteWarning, match="left Inf in output; the tensors that it only reads are finite"):
        get_kernel("attention.merge_state_triton")(huge, lse, huge, lse, huge.half())


@pytest.mark.parametrize(("lse", "report"), [(-torch.inf, None), (torch.inf, "Inf"), (torch.nan, "NaN")])
def test_only_the_declared_infinity_is_legitimate(lse, report):
    op, call = CATALOG.op("attention.merge_states"), {"outputs": torch.ones(2, 1, 1, 8), "lses": torch.ones(2, 1, 1)}
    found = non_finite(op, op.bind((), call), (torch.ones(1, 1, 8), torch.full((1, 1), lse)))
    assert found == (report and f"{report} in return[1]; the tensors that it only reads are finite")


@pytest.mark.gpu
def test_nothing_is_read_during_capture():
    kernel, x = get_kernel("attention.rms_normalize_triton"), torch.ones(4, 64, device=DEVICE)
    kernel(x, 1e-6)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(x.fill_(torch.nan), 1e-6)
    graph.replay()
    assert x.isnan().all()
