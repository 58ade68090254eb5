"""The guard against descriptors that the assembler leaves unset."""

import pytest
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.targets import unmet
from kernelcat.verification.verify import verify
from tests.hardening.calls import verified
from tests.support import python, spec_of

ADD = "UIADD3.X UR39, UR39, -0x7fffffe0, URZ, UP0, !UPT"


@pytest.mark.parametrize(
    ("instructions", "faulty"),
    [
        (["UMOV UR39, URZ", ADD], False),
        (["UMOV UR4, URZ", "UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT"], False),
        (["UIADD3.X UR7, UR4, UR9, URZ, UP0, !UPT"], False),
        (["CS2R R28, SRZ", "IADD3.X R29, R29, -0x3ffffff0, RZ, P1, !PT"], False),
        (["MOV R12, RZ", "IADD3.X R26, R12, 0x40000040, RZ, P0, !PT"], False),
        (["MOV R12, RZ", "IADD3.X R28, R28, -0x3ffffff0, RZ, P1, !PT"], True),
        (["MOV R12, RZ", "LEA R12, R1, R2, 0x3", "IADD3.X R26, R12, 0x40000040, RZ, P0, !PT"], True),
        ([ADD], True),
        (["UMOV UR39, URZ", "UIADD3 UR39, UR12, 0xf000, URZ", ADD], True),
        (["UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT"], True),
    ],
)
def test_a_high_word_must_be_added_to_a_register_set_for_it(instructions, faulty):
    from kernelcat.kernels.triton.compat.ptxas import unset_descriptors

    listing = "\n".join(f"  /*{16 * place:04x}*/  {text} ;" for place, text in enumerate(instructions))
    assert bool(unset_descriptors(listing)) == faulty


PROVOKE = """
from kernelcat.kernels.triton.compat import ptxas
from kernelcat.kernels.triton.linear import decay_prefill
from kernelcat.ops.common.catalog import CATALOG
from tests.absent_card import H100, compiling_for
from tests.support import case, spec_of

decay_prefill._attend_tile = lambda *_: decay_prefill.Tiling(64, 32, rows=128, tokens=64, warps=8, stages=2)
with compiling_for(H100) as kernels:
    CATALOG.launcher(spec_of("lightning_attention"))(**case("lightning_attention", "values_narrower_than_keys", "cpu"))
print(all(map(ptxas.is_sound, kernels)))
"""


@pytest.mark.slow
def test_the_ptxas_of_triton_has_the_fault_until_3_8():
    """Once 3.8 is the oldest supported Triton, the guard serves only those who bring an older ptxas."""
    done = python("-c", PROVOKE)
    assert done.stdout == f"{not unmet('triton>=3.8')}\n", done.stderr


@pytest.mark.gpu
def test_a_tile_that_provokes_the_fault_still_gives_the_right_answer(monkeypatch):
    from kernelcat.kernels.triton.linear import decay_prefill

    tile = decay_prefill.Tiling(64, 32, rows=128, tokens=64, warps=8, stages=2)
    monkeypatch.setattr(decay_prefill, "_attend_tile", lambda *_: tile)
    spec = list_kernels("attention.lightning_attention", "triton")[0]
    outcome = verify(spec, cases_of(CATALOG.op(spec.op)), "values_narrower_than_keys", "cuda")
    if isinstance(outcome, str):
        pytest.skip(outcome)
    assert outcome == []


@pytest.mark.gpu
def test_values_of_width_16_beside_wide_keys():
    shape = {"kv_heads": 1, "heads": 3, "v_dim": 16, "head_dim": 192, "requests": [(15, 3), (1, 4)], "strided": True}
    options = {"sinks": True, "lse": True, "k_scale": 1.3, "xai_temperature_len": 50, "logit_cap": 30.0}
    spec = spec_of("extend_attention_fwd", "unsplit")
    assert verified(spec, {**shape, **options, "kv_dtype": torch.float8_e4m3fn}) == []
