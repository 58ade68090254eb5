"""The names by which users reach ops, cards and the version."""

import importlib
import inspect
import pkgutil
import re

import pytest
import torch

import kernelcat
from kernelcat import Op, get_kernel, ops
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import MODELS, Device
from tests.registry.toy import NAME, reference
from tests.release import stub


def test_every_op_is_importable_as_its_handle_and_no_folder_shadows_one():
    modules = [module.name for module in pkgutil.iter_modules(ops.__path__)]
    for name in modules:
        importlib.import_module(f"kernelcat.ops.{name}")
    for op in CATALOG.ops():
        handle = getattr(ops, op.short_name)
        assert handle is get_kernel(op.name) is get_kernel(op.short_name)
        assert inspect.signature(handle) == inspect.signature(op.reference)
        assert op.short_name in dir(ops) and op.short_name not in modules


def test_a_misspelt_op_is_refused_with_the_nearest_name():
    with pytest.raises(AttributeError, match=r"did you mean attention\.paged_attention"):
        _ = ops.paged_atention
    with pytest.raises(ImportError):
        from kernelcat.ops import can_use_nothing  # noqa: F401


def test_an_op_that_is_first_named_while_compiling_is_traced(monkeypatch):
    monkeypatch.delitem(vars(ops), "merge_states", raising=False)
    parts = torch.ones(2, 2, 1, 8), torch.zeros(2, 2, 1)

    def merge(*parts):
        return ops.merge_states(*parts), get_kernel("merge_states")(*parts)

    torch.testing.assert_close(torch.compile(merge, backend="eager", fullgraph=True)(*parts), merge(*parts))


def test_the_stub_for_type_checkers_is_current():
    assert stub.STUB.read_text() == stub.text(), "run `python -m tests.release.stub`"


def test_a_short_name_keeps_its_pin_and_is_refused_when_it_is_ambiguous(world):
    spec = world.add(name="fast")
    assert world.catalog.get_kernel("gather", "triton", name="fast") is world.kernel("triton", name=spec.name)
    world.catalog.register_op(Op("other.gather", reference))
    with pytest.raises(LookupError, match=f"may mean other.gather or {NAME}"):
        world.catalog.get_kernel("gather")
    built_in = world.catalog.register_op(Op("attention.gather", reference))
    assert world.catalog.get_kernel("gather").op is built_in


@pytest.mark.parametrize(
    ("name", "card"),
    [("h100", "sm90"), ("NVIDIA A100", "sm80"), ("RTX-4090", "sm89"), ("b200", "sm100"), ("MI300X", "gfx942")],
)
def test_a_cards_name_stands_for_its_generation(name, card):
    assert Device.named(name) == Device.named(card)


def test_every_listed_model_has_a_known_generation():
    assert all(Device.named(model).card == card for card, models in MODELS.items() for model in models)


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+.*", kernelcat.__version__)
