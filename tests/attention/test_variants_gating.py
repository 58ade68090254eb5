"""The spec for sm121: which calls it gets, that it computes the op, and the two functions that share its contract."""

import pytest
import torch

from kernelcat import NoKernelError, get_kernel, list_kernels
from kernelcat.inventory.cli.main import main
from kernelcat.ops import can_use_kda_qwen38_qsa_sm121, qwen38_qsa_sm121_varlen
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.slots import qsa
from kernelcat.registry.device import Device
from kernelcat.verification.compare import TOLERANCES, difference
from kernelcat.verification.verify import poisoned_allocations
from tests.support import DEVICE, case

NAME = "kda_qwen38_qsa_sm121"
OP = CATALOG.op(f"attention.{NAME}")
SM121 = next(spec for spec in list_kernels(OP.name) if spec.name == "sm121")

OUTSIDE = {
    "head dim of 256": {"head_dim": 128},
    "12/1 or 24/2": {"heads": 24},
    "1 to 128 requests": {"lengths": [1] * 129},
    "1 to 2055": {"lengths": [2056]},
    "in bfloat16": {"dtype": torch.float16},
    "contiguous": {"strided": True},
}


def decide(call, sm):
    return CATALOG.decide(OP, (), call, device=Device.named(sm))


def predicate(call):
    return can_use_kda_qwen38_qsa_sm121(**{name: value for name, value in call.items() if name != "softmax_scale"})


@pytest.fixture
def card(monkeypatch):
    """Make the predicate take any tensors' device for this card."""
    return lambda sm: monkeypatch.setattr(qsa, "describe", lambda _: Device.named(sm))


@pytest.mark.parametrize("sm", ["80", "90", "100", "120", "121", "gfx90a", "cpu"])
@pytest.mark.parametrize("sizes", [{"lengths": [2055]}, {"lengths": [1] * 128, "heads": 24, "kv_heads": 2}])
def test_only_sm121_gets_the_special_spec(sm, sizes, card):
    call = case(NAME, device="meta", **sizes)
    card(sm)
    want = "sm121" if sm == "121" else "portable" if sm.isdigit() else "reference"
    assert decide(call, sm).winner.name == want
    assert predicate(call) is (sm == "121")


@pytest.mark.parametrize("reason", OUTSIDE)
def test_a_call_outside_its_contract_goes_to_the_portable_spec_with_a_reason(reason, card):
    call = case(NAME, device="meta", **OUTSIDE[reason])
    card("121")
    decision = decide(call, "121")
    assert decision.winner.name == "portable"
    assert any(reason in text for text in decision.reasons[SM121])
    assert predicate(call) is False


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[0]),
        ("q", lambda q: None),
        ("k", lambda k: k.half()),
        ("v", lambda v: v[1:]),
        ("v", lambda v: v.to("meta")),
        ("cu_seqlens_q", lambda offsets: offsets.long()),
        ("cu_seqlens_q", lambda offsets: offsets[None]),
        ("cu_seqlens_k", lambda offsets: offsets[1:]),
        ("max_seqlen_k", lambda _: 0),
    ],
)
def test_the_predicate_answers_false_for_a_bad_argument(name, change, card):
    call = case(NAME, device="cpu")
    card("121")
    assert predicate(call)
    assert predicate(call | {name: change(call[name])}) is False


@pytest.mark.parametrize(("sm", "verdict"), [("121", "sm121 selected"), ("90", "sm121 declines - needs sm121")])
def test_explain_shows_the_difference(sm, verdict, capsys):
    with pytest.raises(SystemExit):
        main(["explain", OP.name, "--sm", sm])
    assert verdict in " ".join(capsys.readouterr().out.split())


def test_pinning_it_on_another_device_raises():
    with pytest.raises(NoKernelError, match="needs sm121"):
        get_kernel(OP.name, "triton", name="sm121")(**case(NAME, device="cpu"))


@pytest.mark.parametrize("lengths", [[2055], [70, 64, 0] + [1] * (69 if DEVICE == "cuda" else 1)])
def test_its_launcher_computes_the_op_on_whatever_device_there_is(lengths):
    """The first batch has its keys split; the second has a program for every SM and does not."""
    pytest.importorskip("triton")
    call = case(NAME, heads=24, kv_heads=2, lengths=lengths)
    with poisoned_allocations():
        got = CATALOG.launcher(SM121)(**call)
    assert difference(got, OP.reference(**call), TOLERANCES[torch.bfloat16]) is None


def test_the_varlen_front_runs_the_op_within_the_contract_and_raises_outside_it(card):
    call = case(NAME, device="cpu")
    with pytest.raises(ValueError, match="sm121 card"):
        qwen38_qsa_sm121_varlen(**call)
    card("121")
    for causal in (True, False):
        assert torch.equal(qwen38_qsa_sm121_varlen(**call, causal=causal, num_splits=4), OP.reference(**call))
    with pytest.raises(ValueError, match="max_seqlen_q"):
        qwen38_qsa_sm121_varlen(**call, max_seqlen_q=2)
    qwen38_qsa_sm121_varlen(**call, softcap=0.0, window_size=(-1, -1))
    for name, value in (("softcap", 30.0), ("window_size", (8, 0)), ("sm_scale", 2.0)):
        with pytest.raises(ValueError, match=name):
            qwen38_qsa_sm121_varlen(**call, **{name: value})
    del call["max_seqlen_k"]
    with pytest.raises(ValueError, match="max_seqlen_k"):
        qwen38_qsa_sm121_varlen(**call)
