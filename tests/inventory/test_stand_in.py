"""`kernelcat verify --as`, and which card can stand in for which."""

from types import SimpleNamespace

import pytest
import torch

from kernelcat.compat import gpus
from kernelcat.inventory import stand_in
from kernelcat.registry.device import Device
from tests.support import in_a_new_process


@pytest.mark.parametrize(
    ("real", "other", "reason"),
    [
        *(("h100", other, None) for other in ("t4", "a100", "86", "87", "89")),
        ("a100", "86", "lacks the instructions of sm86"),
        ("rtx5090", "89", None),
        ("l40s", "a100", "101376 bytes of shared memory, and sm80 has 166912"),
        ("h100", "b200", "lacks the instructions of sm100"),
        ("h100", "rtx5090", "lacks the instructions of sm120"),
        ("b200", "h100", "only that generation runs"),
        ("121", "120", "only that generation runs"),
        ("h100", "h200", "leave out --as"),
        ("h100", "gfx942", "only NVIDIA's code"),
        ("h100", "cpu", "only NVIDIA's code"),
        ("gfx942", "80", "needs an NVIDIA GPU"),
        ("cpu", "80", "needs an NVIDIA GPU"),
    ],
)
def test_a_card_stands_in_only_where_its_instructions_and_memory_allow(real, other, reason):
    found = stand_in.refusal(Device.named(real), Device.named(other))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--as 99", "unknown device '99'"),
        ("--as gfx942", "cannot stand in for gfx942"),
        ("--as 86 --backend cuda", "--as runs only Triton's kernels"),
    ],
)
def test_a_mistake_gets_one_line(kernelcat, flags, message):
    status, out, err = kernelcat(f"verify merge_states {flags}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_pose_changes_the_generation_and_the_limit_but_not_the_count_of_sms(monkeypatch):
    card = SimpleNamespace(name="H100", major=9, minor=0, shared_memory_per_block_optin=232448, multi_processor_count=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(gpus, "_posed", {})
    real = gpus.properties(torch.device("cuda"))
    gpus.report_as((8, 6), 101376)
    assert real.sm == (9, 0)
    assert gpus.properties(torch.device("cuda")) == ((8, 6), 101376, 9, "a stand-in", "")


@pytest.mark.gpu
def test_another_cards_code_really_runs(monkeypatch, tmp_path):
    from tests.inventory.standing_in import sm86_earns_its_grade_with_its_own_code_and_limit

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card, whose own limit would let the largest kernel load")
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(tmp_path))
    # The check reads the kernels' PTX, which a cache that was filled earlier need not have kept.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "0")
    in_a_new_process(sm86_earns_its_grade_with_its_own_code_and_limit)
