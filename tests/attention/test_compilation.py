import pytest

from tests.support import python


@pytest.mark.long
@pytest.mark.parametrize(
    "check",
    [
        "lengths_compile_nothing",
        "tiles_fit_small_cards",
        "hopper_kernels_use_its_instructions",
        "overlapped_launches_wait_first",
    ],
)
def test_compiled_for_an_absent_card(check):
    done = python("-m", "tests.attention.compilation", check, TRITON_STORE_BINARY_ONLY="0")
    assert done.returncode == 0, done.stderr[-2000:]
