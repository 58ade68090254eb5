"""Loading plug-ins, each from a package with real metadata on the path."""

import importlib
import sys
import threading
import warnings

import pytest

from kernelcat import PluginWarning
from tests.registry import toy
from tests.registry.toy import NAME, X

pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")

HEAD = """
from kernelcat import KernelSpec, Op
from tests.registry import toy

def add(launcher):
    toy.current.catalog.register_op(Op(f"toy.{launcher}", toy.reference))
    toy.current.add(launcher=launcher, name=launcher)
"""


def registering(*lines):
    return "def register():\n" + "".join(f"    {line}\n" for line in lines)


@pytest.fixture
def install(world, tmp_path, monkeypatch):
    """`install(name, source)` makes the module `plug_<name>` a plug-in of `world`."""
    monkeypatch.setattr(toy, "current", world, raising=False)
    monkeypatch.delenv("KERNELCAT_PLUGINS", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def write(name, source, target="{}:register"):
        module = f"plug_{name}"
        (tmp_path / f"{module}.py").write_text(HEAD + source)
        (metadata := tmp_path / f"{module}-1.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[kernelcat.plugins]\n{name} = {target.format(module)}\n")
        importlib.invalidate_caches()
        world.catalog.plugins.due = True
        return metadata

    yield write
    for name in [name for name in sys.modules if name.startswith("plug_")]:
        del sys.modules[name]


def test_a_plugin_loads_once_at_first_use_and_its_specs_are_known(world, install):
    install("good", registering("add('triton')"))
    assert "plug_good" not in sys.modules
    assert world.kernel()(X) == "triton"
    [plugin] = world.catalog.plugins.outcomes()
    assert (plugin.name, plugin.failure) == ("good", None)
    assert {(spec.op, spec.label) for spec in plugin.specs} == {(NAME, "triton"), ("toy.triton", "reference")}


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        ("add('cuda')\nimport absent_package", "{}:register", "ModuleNotFoundError: No module named 'absent_package'"),
        ("def (", "{}:register", "SyntaxError"),
        ("add('cuda')", "{}:register", "has no attribute 'register'"),
        ("add('cuda')", "{}", 'expected "module:function", got a module'),
        (registering("add('cuda')", "raise SystemExit(3)"), "{}:register", "SystemExit: 3"),
        (registering("add('cuda')", "toy.current.add(op='toy.absent')"), "{}:register", "unknown op 'toy.absent'"),
        (registering("add('cuda')", "toy.current.add(features=['x'])"), "{}:register", "has no feature 'x'"),
    ],
)
def test_a_broken_plugin_is_reported_and_leaves_nothing(world, install, source, target, reason):
    install("broken", source, target)
    install("good", registering("add('triton')"))
    with pytest.warns(PluginWarning, match=f"skipping the plug-in broken .*{reason}") as caught:
        assert world.kernel()(X) == "triton"
        assert [op.name for op in world.catalog.ops()] == [NAME, "toy.triton"]
    assert len(caught) == 1
    assert [spec.name for spec in world.catalog.specs(NAME)] == ["reference", "triton"]


def test_what_a_broken_plugin_had_already_selected_is_forgotten(world, install):
    uses = "toy.current.kernel()(toy.X), toy.current.kernel('triton', name='cuda')"
    install("broken", registering("add('cuda')", uses, "toy.current.catalog.get_kernel('toy.cuda')", "1 / 0"))
    with pytest.warns(PluginWarning, match="ZeroDivisionError"):
        assert world.kernel()(X) == "reference"
    with pytest.raises(LookupError, match="unknown op"):
        world.catalog.get_kernel("toy.cuda")
    with pytest.raises(LookupError, match="no triton spec named 'cuda'"):
        world.kernel("triton", name="cuda")


def test_a_warning_made_an_error_does_not_lose_the_other_plugins(world, install):
    install("broken", "1 / 0")
    install("good", registering("add('triton')"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PluginWarning)
        with pytest.raises(PluginWarning):
            world.kernel()
        assert world.kernel()(X) == "triton"


def test_a_plugin_may_be_imported_first_and_use_the_catalog_meanwhile(world, install):
    install("early", "handle = toy.current.kernel()\n" + registering("add('triton')"))
    assert importlib.import_module("plug_early").handle(X) == "triton"


def test_damaged_metadata_is_reported_and_the_catalog_still_works(world, install):
    (install("damaged", "") / "entry_points.txt").write_text("[kernelcat.plugins]\nno equals sign\n")
    with pytest.warns(PluginWarning, match="the entry points cannot be read"):
        assert world.kernel()(X) == "reference"


@pytest.mark.parametrize(("chosen", "winner"), [("", "reference"), ("b", "triton"), ("b, a", "cuda")])
def test_the_environment_chooses_plugins(world, install, monkeypatch, chosen, winner):
    install("a", registering("add('cuda')"))
    install("b", registering("add('triton')"))
    monkeypatch.setenv("KERNELCAT_PLUGINS", chosen)
    assert world.kernel()(X) == winner


def test_choosing_an_absent_plugin_is_reported(world, install, monkeypatch):
    install("a", "")
    monkeypatch.setenv("KERNELCAT_PLUGINS", "b")
    with pytest.warns(PluginWarning, match="plug-in b .* not installed"):
        world.kernel()


def test_another_thread_never_sees_half_a_plugin(world, install):
    handle, seen = world.kernel(), []
    world.other = threading.Thread(target=lambda: seen.append(handle(X)))
    install("slow", registering("add('cuda')", "toy.current.other.start()", "toy.current.other.join(0.2)", "1 / 0"))
    with pytest.warns(PluginWarning):
        world.catalog.ops()
    world.other.join()
    assert seen == ["reference"]
