"""`kernelcat compile`, and its choice of cases."""

import pytest
import torch

from kernelcat.inventory.compile.sampling import Candidate, covering
from tests.inventory import toy
from tests.support import python


@pytest.mark.long
@pytest.mark.parametrize("check", ["each_kind_of_failure_is_reported_and_recorded", "a_sample_of_the_catalog_fits"])
def test_compiled_for_an_absent_card(check, tmp_path):
    done = python(
        "-m", "tests.inventory.compiling", check, KERNELCAT_EVIDENCE=str(tmp_path), TRITON_STORE_BINARY_ONLY="0"
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_verify_compiles_ahead_into_an_empty_cache(tmp_path):
    check = "verify_compiles_ahead_each_kernel_once_and_survives_the_compiler"
    done = python("-m", "tests.inventory.compiling", check, TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--sm cpu", "name one, as in --sm 86"),
        ("--sm 86,99", "unknown device '99'"),
        ("--sm 86 -j 0", "--workers"),
        ("--sm 86 --record --shape heads=2", "--record needs the ops' own cases"),
    ],
)
def test_a_mistake_gets_one_line(kernelcat, line, message):
    status, out, err = kernelcat(f"compile {line}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_the_sample_shows_every_function_and_format_and_the_extremes_and_nothing_twice():
    def candidate(function="main", **parameters):
        return Candidate(toy.CASES.make("plain", "cpu", **parameters)[0], {f"{function}{parameters}": function})

    needed = {
        "other_function": candidate("rare"),
        "feature": candidate(bias=1.0),
        "bf16": candidate(dtype=torch.bfloat16),
        "e4m3": candidate(kv_dtype=torch.float8_e4m3fn),
        "e5m2": candidate(kv_dtype=torch.float8_e5m2),
        "widest": candidate(head_dim=64),
        "model": candidate(tokens=1),
    }
    spare = {"plain": candidate(), "fp16": candidate(dtype=torch.float16), "wide": candidate(head_dim=32)}
    assert sorted(covering(toy.OP, needed | spare, ["model"])) == sorted(needed)
