"""The shadow mode finds a wrong kernel among live calls, and `verify` replays what it saves."""

import pytest
import torch

from kernelcat import KernelSpec, MismatchWarning, get_kernel, list_kernels, register_kernel, shadow
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.serving import compare_call, saved_call
from kernelcat.verification import compare
from kernelcat.verification.verify import refusal
from tests.inventory import toy
from tests.support import DEVICE, case, each_op

pytestmark = pytest.mark.filterwarnings("error::kernelcat.MismatchWarning")

WRITE = CATALOG.op("attention.launch_reshape_and_cache_flash")


def toy_call(**parameters):
    return toy.CASES.make("strided", DEVICE, **parameters)[0]


def test_a_wrong_kernel_is_reported_and_saved_once_and_replayed(toy_catalog, tmp_path, kernelcat):
    toy.add("scale", priority=1)
    toy.add("slightly_off")
    call = toy_call()
    with shadow(1, tmp_path / "new") as outcome, pytest.warns(MismatchWarning, match="out has a relative") as caught:
        for _ in range(3):
            get_kernel("toy.scale")(**call)
    assert torch.equal(call["out"], call["x"] * 2.001), "the caller keeps the kernel's own result"
    (mismatch,) = outcome.mismatches
    assert (outcome.compared, outcome.failed, list((tmp_path / "new").iterdir())) == (3, 3, [mismatch.path])
    assert f"kernelcat verify {mismatch.path}" in str(caught[0].message) and caught[0].filename == __file__
    assert mismatch.path.stat().st_mode & 0o077 == 0

    run = kernelcat(f"verify {mismatch.path}")
    assert run.status == 1
    assert "cuda/slightly_off FAILED" in run.prose and "cuda/scale ok" in run.prose
    run = kernelcat(f"verify {mismatch.path} --backend reference")
    assert run.status == 0 and "cuda/slightly_off did not run" in run.prose


def test_the_rate_sets_the_share_and_leaves_the_programs_generators_alone(toy_catalog, tmp_path):
    toy.add("scale")
    call, state = toy_call(), torch.get_rng_state()
    with shadow(0.1, tmp_path) as outcome:
        for _ in range(1000):
            get_kernel("toy.scale")(**call)
    assert 40 < outcome.compared < 170 and not outcome.failed
    assert torch.equal(state, torch.get_rng_state()) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("rate", ["5", "-1", "nan", "often"])
def test_a_bad_rate_is_refused(world, monkeypatch, rate):
    monkeypatch.setenv("KERNELCAT_SHADOW", rate)
    with pytest.raises(ValueError, match="KERNELCAT_SHADOW: expected the share of calls"):
        world.kernel()(torch.ones(3, 4))


@pytest.mark.parametrize("step", ["private", "run_reference"])
def test_a_comparison_that_cannot_be_made_is_counted_and_the_call_goes_on(toy_catalog, monkeypatch, step):
    toy.add("scale")
    monkeypatch.setattr(compare_call, step, lambda *_: toy.runs_out_of_memory(None, None, None))
    with shadow(1) as outcome:
        get_kernel("toy.scale")(**(call := toy_call()))
    assert torch.equal(call["out"], call["x"] * 2)
    assert (outcome.compared, outcome.skipped) == (0, {"toy.scale: too little free memory": 1})


def test_a_call_that_cannot_be_saved_is_still_reported(toy_catalog, tmp_path):
    toy.add("slightly_off")
    (tmp_path / "file").touch()
    with shadow(1, tmp_path / "file") as outcome, pytest.warns(MismatchWarning, match="could not be saved"):
        get_kernel("toy.scale")(**toy_call())
    assert outcome.mismatches[0].path is None


def writes_a_slot_too_many(key, value, key_cache, value_cache, slot_mapping, **options):
    WRITE.reference(key, value, key_cache, value_cache, slot_mapping, **options)
    value_cache[-1, -1] = 1


def test_a_stray_write_is_found_and_little_of_a_large_cache_is_saved(toy_catalog, tmp_path, kernelcat, monkeypatch):
    monkeypatch.setattr(compare, "_LARGE", 1 << 16)
    monkeypatch.setattr(compare_call, "WHOLE_UP_TO", 1 << 16)
    monkeypatch.setattr(saved_call, "_BYTES_AT_ONCE", 1 << 16)
    CATALOG.register_op(WRITE)
    register_kernel(KernelSpec(WRITE.name, "cuda", f"{__name__}:writes_a_slot_too_many", name="stray"))
    pool, new = torch.randn(3, 128, 2, 16, 2, 63, device=DEVICE)[1], torch.randn(2, 2, 63, device=DEVICE)
    with shadow(1, tmp_path) as outcome, pytest.warns(MismatchWarning, match="reference: value_cache has"):
        get_kernel(WRITE.name)(new, new, pool[:, 0], pool[:, 1], torch.tensor([5, 1900], device=DEVICE))
    path = outcome.mismatches[0].path
    assert path.stat().st_size < 10_000 < pool.nbytes / 100
    assert "cuda/stray FAILED" in kernelcat(f"verify {path}").prose


def test_a_cache_that_is_only_read_is_not_copied():
    op, call = CATALOG.op("attention.decode_attention_fwd"), case("decode_attention_fwd")
    twin = compare_call.private(op, call)
    assert [name for name in call if twin[name] is not call[name]] == ["o", "attn_logits", "attn_lse"]


@pytest.mark.gpu
@each_op()
def test_right_kernels_raise_no_alarm(op, tmp_path):
    cases = cases_of(op)
    for spec in list_kernels(op.name)[:-1]:
        if not refusal(spec, call := cases.make(None, DEVICE)[0]):
            with shadow(1, tmp_path) as outcome:
                get_kernel(op.name, spec.backend, name=spec.name)(**call)
            assert (outcome.compared, outcome.skipped) == (1, {})
