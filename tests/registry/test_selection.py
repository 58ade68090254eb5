"""Which spec gets a call: the order, the user's say in it, and every ground for declining."""

import itertools
import warnings

import pytest
import torch

from kernelcat import FallbackWarning, FormatSignature, NoKernelError, Op, Rule, batch_invariant, use_backend
from kernelcat.registry.device import Device
from tests.registry import toy
from tests.registry.toy import NAME, X

pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_triton_then_cuda_then_the_reference_whatever_the_order_of_registration(world, order):
    specs = [("cuda", "high", 900), ("triton", "b", 5), ("triton", "a", 5)]
    for backend, name, priority in (specs[i] for i in order):
        world.add(backend, name=name, priority=priority)
    assert [spec.label for spec in world.catalog.list_kernels()] == ["triton/a", "triton/b", "cuda/high", "reference"]
    assert world.kernel().select(X).label == "triton/a"


def test_each_step_of_the_fallback(world):
    world.add("triton", format_signature=FormatSignature(["float16"]))
    world.add("cuda", format_signature=FormatSignature(["float16", "float32"]))
    assert [world.kernel()(x) for x in (X.half(), X, X.double())] == ["triton", "cuda", "reference"]
    assert [world.kernel().can_use(x) for x in (X.half(), X, X.double())] == [True, True, False]


def test_a_pin_beats_a_block_which_beats_the_environment(world, monkeypatch):
    world.add("triton"), world.add("cuda")
    kernel = world.kernel()
    assert kernel(X) == "triton"
    monkeypatch.setenv("KERNELCAT_BACKEND", "reference")
    assert kernel(X) == "reference"
    with use_backend("cuda"):
        assert (kernel(X), world.kernel("triton")(X)) == ("cuda", "triton")
        with pytest.raises(ZeroDivisionError), use_backend("triton"):
            assert kernel(X) == "triton"
            raise ZeroDivisionError
        assert kernel(X) == "cuda"
    assert kernel(X) == "reference"
    assert kernel.can_use(X)
    monkeypatch.delenv("KERNELCAT_BACKEND")
    assert kernel(X) == "triton"


def test_a_preference_falls_back(world, monkeypatch):
    world.add("triton", features=["window"]), world.add("cuda")
    with use_backend("cuda"):
        assert world.kernel()(X, window=3) == "triton"
    monkeypatch.setenv("KERNELCAT_BACKEND", "cuda")
    assert (world.kernel()(X), world.kernel()(X, window=3)) == ("cuda", "triton")


def test_a_misspelt_backend_is_an_error_wherever_it_is_given(world, monkeypatch):
    with pytest.raises(ValueError, match="unknown backend 'trition'"):
        use_backend("trition")
    with pytest.raises(ValueError, match="unknown backend 'trition'"):
        world.kernel("trition")
    monkeypatch.setenv("KERNELCAT_BACKEND", "trition")
    with pytest.raises(ValueError, match="KERNELCAT_BACKEND: unknown backend 'trition'"):
        world.kernel()(X)


def test_an_undeclared_feature_is_declined_even_when_pinned(world):
    world.add("triton")
    assert (world.kernel()(X), world.kernel()(X, window=1)) == ("triton", "reference")
    with pytest.raises(NoKernelError, match="does not honour window"):
        world.kernel("triton")(X, window=1)


def test_a_pin_that_cannot_run_lists_every_reason(world):
    world.device = Device.named("120")
    world.add(
        name="hopper",
        capabilities=toy.HOPPER_ONLY,
        format_signature=FormatSignature(["float16", "bfloat16"]),
        requires=["kernelcat-absent>=1"],
        can_use=[Rule("rows of 64", lambda a: a.x.shape[1] == 64)],
    )
    world.add("cuda", features=["window"])
    with pytest.raises(NoKernelError) as refusal:
        world.kernel("triton")(X, X, window=2)
    assert str(refusal.value).splitlines() == [
        "no kernel can run toy.gather on sm120 (q float32, kv float32; uses window)",
        "  triton/hopper: declines",
        "    - needs sm90, but the device is sm120",
        "    - needs kernelcat-absent>=1, which is not installed",
        "    - takes q and kv in float16 or bfloat16, not float32",
        "    - does not honour window",
        "    - needs rows of 64",
    ]
    assert not world.kernel("triton").can_use(X)


def test_a_pin_to_a_backend_or_a_name_that_the_op_lacks(world):
    world.add(name="first"), world.add(launcher="other", name="second")
    assert world.kernel("triton", name="second")(X) == "other"
    with pytest.raises(NoKernelError, match="it has no cuda kernel"):
        world.kernel("cuda")(X)
    with pytest.raises(LookupError, match="no triton spec named 'third'; it has first, second"):
        world.kernel("triton", name="third")


def test_explain_gives_the_winner_and_every_other_candidate(world):
    world.add("triton", name="a"), world.add("cuda", name="b", features=["window"])
    assert world.kernel().explain(X, window=1).splitlines() == [
        "toy.gather on sm90 (q float32; uses window)",
        "  triton/a: declines",
        "    - does not honour window",
        "  cuda/b: selected",
        "  reference: ranks lower",
    ]


def test_dtypes_are_judged_by_role(world):
    world.add(format_signature=FormatSignature(["bfloat16"], roles={"kv": ["bfloat16", "float8_e4m3fn"]}))
    half, fp8 = X.bfloat16(), X.to(torch.float8_e4m3fn)
    assert [world.kernel().can_use(*call) for call in ((half, fp8), (fp8, half), (half, X))] == [True, False, False]


def test_dtypes_bind_on_an_op_without_roles(world):
    world.catalog.register_op(Op("toy.plain", toy.reference))
    world.add(op="toy.plain", format_signature=FormatSignature(["float16", "int32"]))
    can_use = world.catalog.get_kernel("toy.plain").can_use
    assert can_use(X.half(), rows=X.long())
    assert can_use(X.int())
    assert not can_use(X.half(), X)
    assert not can_use(X.long())


def test_a_launcher_that_cannot_be_imported_is_skipped_with_its_cause(world):
    world.add(target="kernelcat_absent.kernels:gather"), world.add("cuda")
    assert world.kernel()(X) == "cuda"
    with pytest.raises(NoKernelError, match="cannot be imported: ModuleNotFoundError: No module named 'kernelcat_abs"):
        world.kernel("triton")(X)


def test_a_build_that_fails_is_skipped_with_its_cause_for_those_calls_only(world):
    world.add("cuda", prepare=f"{toy.__name__}:build_narrow_only")
    wide = torch.ones(3, 8)
    assert [world.kernel()(x) for x in (wide, X)] == ["reference", "cuda"]
    assert "cannot be built: FileNotFoundError: the module for wide rows" in world.kernel().explain(wide)


def test_nothing_is_built_for_a_loser_or_for_a_made_up_device(world):
    spec = world.add("cuda", prepare=f"{toy.__name__}:crash")
    assert world.catalog.decide(world.op, (X,), {}, device=Device.named("80")).winner is spec
    assert "RuntimeError: no nvcc on this machine" in world.kernel().explain(X)
    world.add("triton")
    assert "nvcc" not in world.kernel().explain(X)


def test_there_is_no_fallback_once_a_launch_has_begun(world):
    world.add(launcher="crash"), world.add("cuda")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="no nvcc"):
            world.kernel()(X)


def test_a_bug_in_a_rule_surfaces(world):
    world.add(can_use=[Rule("a third axis of 1", lambda a: a.x.shape[2] == 1)])
    with pytest.raises(IndexError):
        world.kernel()(X)


def test_a_capture_goes_to_specs_that_allow_it_even_after_an_eager_call(world):
    world.add("triton", features=["window"]), world.add("cuda", graph_safe=True)
    kernel = world.kernel()
    assert (kernel(X), kernel(X, window=1)) == ("triton", "triton")
    world.capturing = True
    assert kernel(X) == "cuda"
    with pytest.raises(NoKernelError, match="cannot be captured in a CUDA graph"):
        kernel(X, window=1)
    world.capturing = False
    assert kernel(X) == "triton"


def test_batch_invariant_mode_admits_only_specs_that_promise_it(world):
    world.add("triton", features=["window"]), world.add("cuda", batch_invariant=True)
    kernel = world.kernel()
    assert kernel(X) == "triton"
    with batch_invariant():
        assert kernel(X) == "cuda"
        with pytest.raises(NoKernelError, match="is not batch-invariant"):
            kernel(X, window=1)
    assert kernel(X) == "triton"


def test_reaching_the_reference_on_a_gpu_warns_once_for_each_cause(world):
    world.add(format_signature=FormatSignature(["float32"]))
    with pytest.warns(FallbackWarning) as caught:
        for tokens in (1, 2, 2, 3):
            world.kernel()(torch.ones(tokens, 4), window=tokens)
        world.kernel().bind(X.double())
        world.kernel()(X.double())
    assert len(caught) == 2
    assert "does not honour window" in str(caught[0].message)
    assert "not float64" in str(caught[1].message)
    assert {warning.filename for warning in caught} == {__file__}


def test_a_warning_that_is_made_an_error_refuses_every_fallback(world):
    warnings.simplefilter("error", FallbackWarning)
    world.add()
    for _ in range(2):
        with pytest.raises(FallbackWarning, match=NAME):
            world.kernel()(X, window=1)


def test_no_warning_if_the_reference_was_asked_for_or_is_only_asked_about(world):
    world.add()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        world.kernel("reference")(X)
        with use_backend("reference"):
            world.kernel()(X)
        for ask in (world.kernel().can_use, world.kernel().select, world.kernel().explain):
            ask(X, window=1)
        world.device = Device("cpu")
        assert world.kernel()(X, window=2) == "reference"
    assert caught == []
