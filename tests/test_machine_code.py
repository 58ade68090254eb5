"""The guard against descriptors that the assembler leaves unset."""

import pytest

from kernelcat import list_kernels
from kernelcat.inventory.verification import verify
from kernelcat.ops.cases import cases_of
from kernelcat.ops.catalog import CATALOG

ADD = "UIADD3.X UR39, UR39, -0x7fffffe0, URZ, UP0, !UPT"


@pytest.mark.parametrize(
    ("instructions", "faulty"),
    [
        (["UMOV UR39, URZ", ADD], False),
        (["UMOV UR4, URZ", "UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT"], False),
        (["UIADD3.X UR7, UR4, UR9, URZ, UP0, !UPT"], False),
        ([ADD], True),
        (["UMOV UR39, URZ", "UIADD3 UR39, UR12, 0xf000, URZ", ADD], True),
        (["UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT"], True),
    ],
)
def test_a_high_word_must_be_added_to_a_register_set_for_it(instructions, faulty):
    from kernelcat.kernels.triton.machine_code import unset_descriptors

    listing = "\n".join(f"  /*{16 * place:04x}*/  {text} ;" for place, text in enumerate(instructions))
    assert bool(unset_descriptors(listing)) == faulty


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
