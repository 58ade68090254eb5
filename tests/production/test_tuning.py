"""The tuning file: how the selector obeys it, how it is read, and how `kernelcat tune` writes it."""

import dataclasses
import itertools
import json
import os
from pathlib import Path

import pytest
import torch

from kernelcat import FormatSignature, Rule, TuningWarning, batch_invariant, get_kernel, trace, use_backend, use_tuning
from kernelcat.inventory import timing
from kernelcat.inventory.cli import options
from kernelcat.registry import tuning_file
from kernelcat.registry.device import Device
from kernelcat.serving.warm_up import _serving
from tests.inventory import toy
from tests.registry.toy import X
from tests.support import case, faults_of

SAMPLE = Path(__file__).parent / "samples/version1.json"
TEXT = SAMPLE.read_text()
H200 = dataclasses.replace(Device.named("90"), name="NVIDIA H200")
DENSE = Rule("dense rows", lambda a: a.x.is_contiguous())

pytestmark = pytest.mark.filterwarnings("error::kernelcat.TuningWarning")


@pytest.fixture
def chosen(world):
    """The name of the spec that a call gets."""
    world.device = H200
    world.add(name="fast", features=["window"], batch_invariant=True)
    world.add(name="slow", priority=1)
    world.add("cuda", name="wide", features=["window"], batch_invariant=True, can_use=[DENSE])
    return lambda x=X, backend=None, **options: world.kernel(backend).select(x, **options).name


def written(tmp_path, content):
    (path := tmp_path / "tuning.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_the_nearest_entry_with_the_calls_dtypes_and_features_decides(chosen, world):
    assert chosen() == "fast"
    with use_tuning(SAMPLE):
        assert [chosen(torch.ones(rows, 4)) for rows in (1, 60, 70, 5000)] == ["wide", "wide", "slow", "slow"]
        assert chosen(X.half()) == chosen(window=2) == "fast"
        assert chosen(torch.ones(4, 3).T) == "fast", "a preferred spec still declines"
        assert "the tuning file prefers cuda/wide, then triton/fast" in world.kernel().explain(X)
    assert chosen() == "fast"


def test_it_is_the_weakest_preference(chosen, monkeypatch):
    monkeypatch.setenv("KERNELCAT_TUNING", str(SAMPLE))
    large = torch.ones(900, 4)
    assert (chosen(), chosen(backend="triton"), chosen(large, "triton")) == ("wide", "fast", "slow")
    with use_backend("triton"):
        assert (chosen(), chosen(large)) == ("fast", "slow")
    for overriding in (batch_invariant(), use_tuning(None)):
        with overriding:
            assert chosen() == "fast"
    monkeypatch.setenv("KERNELCAT_BACKEND", "triton")
    assert chosen() == "fast"


@pytest.mark.parametrize("device", [dataclasses.replace(H200, name="NVIDIA H100"), Device.named("86"), Device("cpu")])
def test_a_file_for_another_card_warns_once_and_is_ignored(chosen, world, device):
    world.device = device
    with use_tuning(SAMPLE):
        with pytest.warns(TuningWarning, match=r"version1.json is for NVIDIA H200 \(sm90\), not for .*ignored"):
            assert chosen() == "fast"
        assert chosen(X[:1]) == "fast"


def test_unknown_names_warn_and_the_rest_is_obeyed(chosen, tmp_path):
    path = written(tmp_path, TEXT.replace('["cuda/wide",', '["cuda/wdie", "triton/slow",'))
    with use_tuning(path), pytest.warns(TuningWarning, match="the spec 'cuda/wdie' in entry 1"):
        assert chosen() == "slow"


def test_a_dtype_that_no_kernel_takes_warns(world, tmp_path):
    world.device = H200
    world.add(name="fast", format_signature=FormatSignature(["float32", "bfloat16"]))
    path = written(tmp_path, TEXT.replace('"float32"', '"fp32"'))
    with use_tuning(path), pytest.warns(TuningWarning, match="the dtype 'fp32' in entry 1"):
        assert world.kernel().select(X).name == "fast"


def test_a_short_entry_written_by_hand_applies_to_every_call(chosen, world, tmp_path):
    text = """{"format": "kernelcat tuning", "version": "1", "card": "SM_90", "by": "me",  // any such card
        "entries": [{"op": "toy.gather", "prefer": " Reference", "comment": "see # and //, ]"},],}"""
    with use_tuning(written(tmp_path, text)):
        assert chosen() == chosen(X.half(), window=1) == "reference"
        assert world.kernel().can_use(X)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = TEXT.replace('"entries": [', '"entries": [  # für Zoë').replace("\n", "\r\n")
    assert tuning_file.read(written(tmp_path, text.encode(encoding))).entries == tuning_file.read(SAMPLE).entries


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    for length in range(len(TEXT.rstrip())):
        with pytest.raises(ValueError, match="cannot use the tuning file"):
            tuning_file.read(written(tmp_path, TEXT[:length]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "Expecting value: line 1 column 1"),
        (TEXT[:200], "line 10 column 7"),
        (bytes(range(128, 256)), "Expecting value: line 1 column 1"),
        ("[" * 100_000, "recursion"),
        ('{"name": "other"}', 'it lacks "format"'),
        (TEXT.replace('"version": 1', '"version": 2'), "it has version 2, and this release"),
        (TEXT.replace('"version": 1,', ""), '"version" is missing'),
        (TEXT.replace('"sm90"', '"hopper"'), '"card": expected "sm90"'),
        (TEXT.replace('"features"', '"feature"'), 'entry 1: unknown key "feature"; did you mean "features"'),
        (TEXT.replace("[1024, 4]", '"1024"'), 'entry 2: "sizes": expected shapes'),
        (TEXT.replace('"case": "large"', '"prefer": []'), '"prefer" appears twice'),
    ],
    ids=itertools.count(),
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, monkeypatch, world, content, message):
    monkeypatch.setenv("KERNELCAT_TUNING", str(path := written(tmp_path, content)))
    with pytest.raises(ValueError, match=f"^KERNELCAT_TUNING: cannot use the tuning file {path}: .*{message}"):
        world.kernel()(X)


def test_version_1_is_written_as_it_is_read_and_never_in_part(tmp_path, monkeypatch):
    tuning = dataclasses.replace(tuning_file.read(SAMPLE), path=str(path := tmp_path / "tuning.json"))
    tuning_file.write(tuning)
    monkeypatch.setattr(os, "fsync", lambda _: toy.crashes(None, None, None))
    with pytest.raises(RuntimeError):
        tuning_file.write(dataclasses.replace(tuning, entries=()))
    assert json.loads(path.read_text()) == json.loads(TEXT) and list(tmp_path.iterdir()) == [path]


def test_a_warm_up_covers_the_specs_that_other_batch_sizes_may_get(toy_catalog, tmp_path):
    default, rival, _ = toy.add("scale", priority=200), toy.add("slightly_off"), toy.add("crashes")
    entries = [
        {"op": "toy.scale", "prefer": spec.label, "sizes": {"x": [n, 8]}} for spec, n in ((default, 1), (rival, 999))
    ]
    text = json.dumps({"format": "kernelcat tuning", "version": 1, "card": "cpu", "entries": entries})
    with use_tuning(written(tmp_path, text)):
        assert _serving(toy.OP, toy.CASES.make(None, "cpu")[0]) == [default, rival]


@pytest.fixture
def tune(toy_catalog, kernelcat, monkeypatch, tmp_path):
    """On a made-up card, whose clock makes `slightly_off` faster by 2% on the small case and by half on the large."""

    def clock(work):
        work()
        slow = work.func.select(**work.keywords).name == "scale"
        return 1e-5 * ((2 if len(work.keywords["x"]) > 500 else 1.02) if slow else 1)

    monkeypatch.setattr(options, "device_named", lambda _: H200)
    monkeypatch.setattr(timing, "event_time", clock)
    toy.add("scale", priority=200), toy.add("slightly_off")
    return lambda words="": kernelcat(f"tune -o {tmp_path}/tuning.json {words}")


def test_tune_prefers_a_clearly_faster_kernel_and_adds_to_its_file(tune, tmp_path):
    assert tune().status == tune("--case small --shape head_dim=16").status == tune("--case small").status == 0
    entries = json.loads((tmp_path / "tuning.json").read_text())["entries"]
    assert [(entry["sizes"]["x"], entry["prefer"]) for entry in entries] == [
        ([1000, 250], ["cuda/slightly_off"]),
        ([125, 16], []),
        ([125, 8], []),
    ]


def test_a_kernel_that_declined_the_case_keeps_its_rank(tune, tmp_path):
    toy.add("scale", name="narrow", priority=300, can_use=[Rule("8 columns", lambda a: a.x.shape[1] == 8)])
    assert tune("--case large").status == 0
    assert tuning_file.read(tmp_path / "tuning.json").entries[0].prefer == ["cuda/narrow", "cuda/slightly_off"]


def test_tune_reports_a_kernel_that_raises_and_keeps_the_others(tune, tmp_path):
    toy.add("crashes")
    run = tune()
    assert run.status == 1 and "cuda/crashes FAILED: RuntimeError" in run.prose
    assert "crashes" not in (tmp_path / "tuning.json").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [(TEXT[:99], "cannot use"), (TEXT.replace("H200", "H20"), "is for NVIDIA H20")],
    ids=["damaged", "foreign"],
)
def test_tune_does_not_overwrite_a_file_that_it_cannot_add_to(tune, tmp_path, text, message):
    path, run = written(tmp_path, text), tune()
    assert run.status == 2 and message in run.err and path.read_text() == text


@pytest.mark.long
@pytest.mark.gpu
def test_the_selector_obeys_what_tune_wrote_for_paged_attention(kernelcat, tmp_path):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 64, "requests": [(3000, 1), (70, 1)]}
    words = ",".join(f"{name}={value}" for name, value in shape.items()).replace(" ", "")
    path = tmp_path / "tuning.json"
    run = kernelcat(f"tune paged_attention --case D1 --dtype fp16 --shape {words} -o {path}")
    assert run.status == 0, run.out + run.err

    def served():
        call, fresh = (case("paged_attention", "D1", **shape, dtype=torch.float16) for _ in range(2))
        with use_tuning(path), trace() as calls:
            out = get_kernel("attention.paged_attention")(**call)
        assert not faults_of("paged_attention", call, out, fresh)
        return [spec.label for spec, _, _ in calls.served]

    content = json.loads(path.read_text())
    (entry,) = content["entries"]
    fastest, *others = entry["microseconds"]
    assert others and served() == [fastest]
    for label in others:  # whichever is first by default, the file overrules it at least once
        entry["prefer"] = [label]
        (path := tmp_path / f"{label.replace('/', '_')}.json").write_text(json.dumps(content))
        assert served() == [label]
