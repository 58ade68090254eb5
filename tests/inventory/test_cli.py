"""The command as a whole, and `list`."""

import json
import re

import pytest
import typer

from kernelcat import CapabilityRequirement, FormatSignature, Op, __version__, list_kernels, register_op
from kernelcat.inventory.cli.main import app
from kernelcat.serving.progress import progress
from tests.inventory import toy
from tests.support import ROOT


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lst", "No such command 'lst'"),
        ("list --bogus", "--bogus"),
        ("list --sm", "--sm"),
        ("list --sm 99", "unknown device '99'; use one of 70, 75"),
        ("list --backend metal", "unknown backend 'metal'; use triton, cuda or reference"),
        ("list scael", "did you mean toy.scale?"),
        ("list scale --backend triton", "no op that matches 'scale' has a triton kernel"),
        ("verify [zzz", "unknown op '[zzz'"),
        ("verify scale --case big", "unknown case 'big'; use one of plain, bias"),
        ("bench zzz", "unknown op 'zzz'"),
        ("bench --case plain", "unknown case 'plain'; use one of small, large"),
        ("explain", "OP"),
        ("explain toy", "'toy' matches 2 ops; name one of toy.bare, toy.scale"),
        ("explain bare", "toy.bare declares no cases"),
        ("explain scale --backend cuda", "toy.scale has no cuda kernel"),
        ("explain scale --case huge", "unknown case 'huge'; use one of plain, bias"),
        ("explain scale --dtype bf17", "unknown dtype 'bf17'; use one of fp16, bf16"),
        ("explain scale --feature sinks", "unknown feature 'sinks'; use one of bias"),
        ("explain scale --feature bias --case no_bias", "bias cannot be combined with case no_bias"),
        ("explain scale --shape 32", "--shape: expected names and numbers"),
        ("explain scale --shape tokens=many", "--shape: expected names and numbers"),
        ("explain scale --shape layout=HND", "a word needs quotes"),
        ("explain scale --shape tokens=", "--shape: expected names and numbers"),
        ("explain scale --shape heads=32", "unknown parameter 'heads'; use one of tokens, head_dim"),
        ("explain scale --shape tokens=-1", "case plain cannot be built with these parameters"),
        ("explain scale --shape head_dim=7", "toy.scale: x: expected an even width, got 7"),
    ],
)
def test_a_mistake_gets_one_line(kernelcat, toy_catalog, line, message):
    register_op(Op("toy.bare", toy.scale))
    status, out, err = kernelcat(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("kernelcat: ")
    assert message in err


def test_a_bad_environment_variable_gets_one_line(kernelcat, monkeypatch):
    monkeypatch.setenv("KERNELCAT_BACKEND", "fast")
    assert kernelcat("list") == (
        2,
        "",
        "kernelcat: KERNELCAT_BACKEND: unknown backend 'fast'; use triton, cuda or reference\n",
    )


@pytest.mark.parametrize("line", ["", "-h", "--help"])
def test_help_names_every_command(kernelcat, line):
    run = kernelcat(line)
    assert run.status == 0
    assert {"list", "explain", "verify", "compile", "bench", "warm-up", "doctor", "docs"} <= set(run.out.split())


def test_the_manual_gives_each_command_the_options_that_it_has():
    commands = typer.main.get_command(app).commands
    flags = {name: {flag for option in command.params for flag in option.opts} for name, command in commands.items()}
    opening, *sections = (ROOT / "docs/cli.md").read_text(encoding="utf-8").split("\n## ")
    shared = dict(re.findall(r"^\| `(--\w+)` \| (.*?) \|", opening, flags=re.MULTILINE))
    assert shared.keys() == {"--backend", "--sm"}
    for flag, names in shared.items():
        assert set(re.findall(r"\w+", names)) == {name for name in flags if flag in flags[name]}
    described = {text.split()[0]: set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) for text in sections}
    assert described.keys() == flags.keys()
    assert {name: extra for name in flags if (extra := described[name] - flags[name])} == {}


def test_the_whole_catalog_fits_80_columns_with_no_name_cut(kernelcat):
    status, out, err = kernelcat("list")
    assert (status, err) == (0, "")
    assert max(map(len, out.splitlines())) <= 80
    names = {word for spec in list_kernels() for word in (spec.op, spec.label)}
    features = {word for spec in list_kernels() if spec.backend != "reference" for word in spec.features}
    assert (names | features) - set(out.split()) == set()
    assert "\x1b" not in out


def test_a_narrow_terminal_cuts_no_name(kernelcat, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    assert {spec.op for spec in list_kernels()} <= set(kernelcat("list").out.splitlines())


def test_json_has_one_object_per_spec(kernelcat):
    listed = [(item["op"], item["backend"], item["target"]) for item in json.loads(kernelcat("list --json").out)]
    assert listed == [(spec.op, spec.backend.value, spec.target) for spec in list_kernels()]


def test_list_says_what_runs_on_a_card_and_why_not(kernelcat, toy_catalog):
    signature = FormatSignature(["bfloat16"], roles={"kv": ["bfloat16", "float8_e4m3fn"], "q": ["float16"]})
    hopper = {CapabilityRequirement.cuda((9, 0), (9, 0))}
    toy.add(backend="triton", capabilities=hopper, format_signature=signature, features=["bias"])
    toy.add(requires=["kernelcat-absent"], capabilities=hopper)
    assert kernelcat("list --sm 86").out.splitlines() == [
        "  kernel        devices  runs     dtypes     features",
        "toy.scale",
        "  triton/scale  sm90     no[1]    bf16       bias",
        "                                  kv: +e4m3",
        "                                  q: fp16",
        "  cuda/scale    sm90     no[1,2]  any        -",
        "  reference     any      yes      any        all",
        "",
        "Kernels that can run on sm86: 1 of 3.",
        "[1] needs sm90, but the device is sm86",
        "[2] needs kernelcat-absent, which is not installed",
    ]
    (record,) = json.loads(kernelcat("list --sm 90 --backend triton --json").out)
    assert (record["runs"], record["reasons"], record["features"]) == (True, [], ["bias"])


def test_a_terminal_gets_a_progress_bar_on_stderr(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress(2) as begin:
        begin("toy.scale", "plain")
        begin("toy.scale", "[bias]")
    out, err = capsys.readouterr()
    assert out == ""
    assert "1/2" in err
    assert "scale [bias]" in err


def test_version(kernelcat):
    assert kernelcat("--version") == (0, f"kernelcat {__version__}\n", "")
