"""The device is a value that comes from the tensors, and a higher number does not mean more features."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from kernelcat import CapabilityRequirement, NoKernelError, Op, get_kernel, list_kernels, use_backend
from kernelcat.ops.common.catalog import CATALOG, describe
from kernelcat.registry.catalog import Catalog
from kernelcat.registry.device import Device
from kernelcat.registry.selector import Situation, machine_reasons
from kernelcat.registry.targets import unmet
from tests.registry import toy
from tests.registry.toy import X
from tests.support import case

pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")

WINNERS = {
    "70": "reference",
    "75": "cuda/wide",
    "80": "triton/portable",
    "86": "triton/portable",
    "89": "triton/portable",
    "90": "triton/hopper",
    "100": "triton/blackwell",
    "103": "triton/portable",
    "120": "triton/portable",
    "121": "triton/blackwell",
    "gfx942": "triton/amd",
    "cpu": "reference",
}


@pytest.mark.parametrize(("device", "winner"), WINNERS.items())
def test_selection_on_made_up_devices(world, device, winner):
    cuda = CapabilityRequirement.cuda
    world.add(name="portable", priority=1, capabilities=toy.FROM_AMPERE)
    world.add(name="hopper", capabilities=toy.HOPPER_ONLY)
    world.add(name="blackwell", capabilities={cuda((10, 0), (10, 0)), cuda((12, 1), (12, 1))})
    world.add(name="amd", capabilities={CapabilityRequirement("hip")})
    world.add("cuda", name="wide", capabilities={cuda((7, 5), (12, 1))})
    assert world.catalog.decide(world.op, (X,), {}, device=Device.named(device)).winner.label == winner
    world.device = Device.named(device)
    assert world.kernel().select(X).label == winner


@pytest.mark.parametrize("device", WINNERS)
def test_built_in_kernels_claim_only_devices_that_their_backend_supports(device):
    multiplying = {"attention", "hopper", "linear", "paged", "sparse"}  # Triton's tensor cores begin with sm80
    for spec in list_kernels():
        runs = not machine_reasons(dataclasses.replace(spec, requires=()), Situation(Device.named(device)))
        oldest = 80 if spec.backend == "triton" and multiplying & set(spec.target.split(".")[3:4]) else 75
        if spec.backend == "reference":
            assert runs, spec
        elif device == "gfx942":
            assert not runs or (spec.backend == "triton" and "sm90" not in spec.target), spec
        elif not device.isdigit() or int(device) < oldest:
            assert not runs, spec


@pytest.mark.parametrize(("sm", "first_triton"), [((11, 0), "3.7"), ((10, 7), "3.9")])
def test_a_card_that_triton_cannot_compile_for_goes_to_the_next_backend(world, sm, first_triton):
    world.add(capabilities=toy.FROM_AMPERE)
    world.add("cuda", capabilities=toy.FROM_AMPERE)
    world.device = Device("cuda", sm)
    if unmet(f"triton>={first_triton}"):
        assert world.kernel()(X) == "cuda"
        assert f"needs a Triton that can compile for {world.device.card}" in world.kernel().explain(X)
        assert all(machine_reasons(spec, Situation(world.device)) for spec in list_kernels(backend="triton"))
    else:
        assert world.kernel()(X) == "triton"


@pytest.mark.parametrize("word", ["86", "8.6", "sm86", "SM_86", " sm_86a "])
def test_ways_to_name_a_card(word):
    assert Device.named(word) == Device("cuda", (8, 6), shared_bytes=101376, sm_count=84)


@pytest.mark.parametrize("word", ["", "9", "99", "h1000", "-86", "gfx"])
def test_an_unknown_card_is_refused_with_the_choices(word):
    with pytest.raises(ValueError, match="use one of 70, 75, 80"):
        Device.named(word)


def test_the_interpreter_takes_cpu_tensors_only_when_triton_is_pinned(world, monkeypatch):
    world.device = Device("cpu")
    world.add(name="portable", capabilities=toy.FROM_AMPERE)
    world.add(launcher="other", name="hopper", priority=200, capabilities=toy.HOPPER_ONLY)
    world.add("cuda", capabilities=toy.FROM_AMPERE)
    with pytest.raises(NoKernelError, match=r"needs sm80\+, but the device is cpu"):
        world.kernel("triton")(X)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert world.kernel("triton")(X) == "triton"
    with use_backend("triton"):
        assert world.kernel()(X) == "reference"
    assert not world.kernel("cuda").can_use(X)


def test_two_cards_in_one_process_each_get_their_own_choice(world):
    cards = {"cpu": Device.named("90"), "meta": Device.named("86")}
    catalog = Catalog(dataclasses.replace(CATALOG.host, describe=lambda device: cards[device.type]))
    catalog.register_op(world.op)
    catalog.register_kernel(world.add(capabilities=toy.HOPPER_ONLY))
    assert [catalog.get_kernel(toy.NAME)(x) for x in (X, X.to("meta"), X)] == ["triton", "reference", "triton"]


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda t: t, "layer"),
        (lambda t: [1, t], r"layer\[1\]"),
        (lambda t: {"k": t}, r"layer\['k'\]"),
        (lambda t: SimpleNamespace(scale=t), r"layer\.scale"),
    ],
)
def test_tensors_on_mixed_devices_are_refused_wherever_they_sit(world, wrap, path):
    assert world.kernel()(X, layer=wrap(X)) == "reference"
    with pytest.raises(ValueError, match=f"{path}: expected a tensor on cpu, like x, got meta"):
        world.kernel()(X, layer=wrap(X.to("meta")))


def test_an_op_may_let_a_tensor_live_elsewhere(world):
    world.catalog.register_op(Op("toy.host_rows", toy.reference, anywhere=["rows"]))
    assert world.catalog.get_kernel("toy.host_rows")(X.to("meta"), rows=X) == "reference"


def test_an_amd_card_is_not_taken_for_the_nvidia_one_of_its_number(monkeypatch):
    card = SimpleNamespace(name="MI300X", major=9, minor=4, shared_memory_per_block=65536, multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not CapabilityRequirement.cuda(min_sm=(8, 0)).admits(describe.__wrapped__(torch.device("cuda:0")))


@pytest.mark.gpu
def test_the_real_card_matches_its_made_up_twin():
    real = describe(torch.device("cuda:0"))
    assert real.sm == torch.cuda.get_device_capability(0)
    assert real.shared_bytes == Device.named("{}.{}".format(*real.sm)).shared_bytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_call_runs_on_its_tensors_card_and_leaves_the_current_one():
    call = case("merge_state_triton", "allocated", "cuda:1")
    with torch.cuda.device(0):
        got = get_kernel("attention.merge_state_triton")(**call)
        assert torch.cuda.current_device() == 0
    torch.testing.assert_close(got, get_kernel("attention.merge_state_triton", "reference")(**call))
