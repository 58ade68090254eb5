"""Checks of `verify --as` on a GPU. A pose lasts as long as its process, so each check needs a new one."""

import json
import re

import pytest
import torch
from triton.runtime.errors import OutOfResources

from kernelcat.kernels.triton.compat.ptxas import inspect
from kernelcat.kernels.triton.runtime import launch
from kernelcat.registry.device import Device
from tests.inventory.compiling import kernelcat, too_large


def only_its_code_has_run(card):
    """Returns the matrix instructions in the machine code that ran."""
    device, instructions = Device.named(card), set()
    assert launch._launched
    for kernel in launch._launched:
        assert re.search(r"\.target (\w+)", kernel.asm["ptx"])[1] == f"sm_{device.card[2:]}"
        assert not re.search(r"wgmma|griddepcontrol", kernel.asm["ptx"])
        assert kernel.metadata.shared <= device.shared_bytes
        instructions |= set(re.findall(r"\b[HQ]G?MMA\b", inspect(kernel.asm["cubin"], "-sass")))
    return instructions


def sm86_earns_its_grade_with_its_own_code_and_limit():
    status, table = kernelcat("verify context_attention_fwd --as a10 --case causal --workers 1")
    assert status == 0, table
    assert table.startswith(f"Verifying the code for sm86 on {torch.cuda.get_device_name()}"), table
    assert "triton/portable ok" in table and "needs sm90" in table and "flashinfer" not in table, table

    assert kernelcat("verify pack_tree_mask --as 86 --record")[0] == 0
    (listed,) = kernelcat("list pack_tree_mask --backend triton --sm 86 --json")[1]
    assert listed["grades"]["sm86"]["level"] == "stand-in", json.dumps(listed)
    assert torch.cuda.get_device_name() in listed["grades"]["sm86"]["setting"]

    assert only_its_code_has_run("86") == {"HMMA"}
    with pytest.raises(OutOfResources, match="Required: 131072, Hardware limit: 101376"):
        too_large(torch.zeros(32768, device="cuda"), None, torch.zeros(1024, device="cuda"))
    assert kernelcat("verify pack_tree_mask --as 75")[0] == 2, "kernels that have run remember their card"
