"""The engines have each fault that a patch declares. The other tests of this folder show that the patches work."""

import pytest

from kernelcat.compat.patches import PATCHES


@pytest.mark.parametrize("name", [patch.name for patch in PATCHES.values() if patch.library in ("vllm", "sglang")])
def test_a_patch_is_still_needed(name, request):
    engine = PATCHES[name].library
    probe = f"tests.engines.{engine}.faults:{name.replace('-', '_')}"
    assert request.getfixturevalue(f"in_{engine}").call(probe) is False, "the engine does without it, so take it out"
