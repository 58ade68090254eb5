"""Stored results, and the grades that `list` draws from them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelcat import CapabilityRequirement, FormatSignature, list_kernels
from kernelcat.inventory.evidence import store
from kernelcat.inventory.evidence.grades import Grader
from kernelcat.registry.device import Device
from tests.inventory import toy

AMPERE_TO_HOPPER = {CapabilityRequirement.cuda((8, 0), (9, 0))}


@pytest.fixture
def spec(kernelcat, toy_catalog):
    return toy.add(backend="triton", capabilities=AMPERE_TO_HOPPER)


def record(spec, command, card, ok=True, source=None, triton=None):
    setting, versions = (f"Toy, triton {triton}", f"triton {triton}") if triton else ("Toy 1.0", "")
    result = store.Evidence(source or store.fingerprint(spec), ok, 3, setting, versions=versions)
    return store.save(command, card, {store.name_of(spec): result})


def grades(kernelcat, flags=""):
    listed = json.loads(kernelcat(f"list --backend triton --json {flags}").out)[0]["grades"]
    return {card: (grade["level"], grade["stale"]) for card, grade in listed.items()}


def test_each_declared_card_gets_the_grade_that_its_results_earn(kernelcat, spec):
    for card in ("sm86", "sm90", "sm120"):
        record(spec, "compile", card)
    record(spec, "compile", "sm87", ok=False)
    record(spec, "stand-in", "sm89")
    record(spec, "verify", "sm90")
    listed = kernelcat("list").prose
    assert "declared: sm80; fits: sm86; failed: sm87; stand-in: sm89; passed: sm90 reference" in listed
    assert "fits: compiles and fits (Toy 1.0)" in listed
    assert grades(kernelcat, "--sm 86") == {"sm86": ("fits", None)}
    assert grades(kernelcat, "--sm 120") == {}


@pytest.mark.parametrize(
    ("compiled", "verified", "grade", "shown"),
    [
        ("old", None, ("declared", "fits"), "stale (was fits)"),
        ("old", "old", ("declared", "passed"), "stale (was passed)"),
        (True, "old", ("fits", "passed"), "fits, stale passed"),
        ("old", True, ("passed", None), "passed"),
        (True, False, ("failed", None), "failed"),
        (False, True, ("failed", None), "failed"),
    ],
)
def test_a_result_for_other_source_is_stale_and_a_failure_is_never_hidden(
    kernelcat, spec, compiled, verified, grade, shown
):
    for command, outcome in (("compile", compiled), ("verify", verified)):
        if outcome is not None:
            record(spec, command, "sm90", bool(outcome), "0" * 12 if outcome == "old" else None)
    assert grades(kernelcat, "--sm 90") == {"sm90": grade}
    assert f" {shown}: sm90 " in kernelcat("list --sm 90").prose


@pytest.mark.parametrize(
    ("results", "level", "shown"),
    [
        ("verify:3.9.0 verify:3.10.0 verify:3.6.0 compile:3.6.0", "passed", "passed (3.6, 3.9, 3.10)"),
        ("verify:3.6.0 compile:3.7.1", "passed", "passed (3.6), fits (3.7.1)"),
        ("verify:3.6.0 verify:3.9.0:failed verify:3.8.0", "failed", "failed (3.9), passed (3.6, 3.8)"),
        ("verify:3.9.0:failed verify:3.9.0", "passed", "passed (3.9)"),
        ("verify:3.6.0:old verify:3.9.0", "passed", "passed (3.9)"),
        ("compile:3.6.0 stand-in:3.6.0", "stand-in", "stand-in (3.6)"),
        ("stand-in:3.6.0 verify:3.6.0 stand-in:3.8.0", "passed", "passed (3.6), stand-in (3.8)"),
        ("verify:3.6.0 stand-in:3.6.0:failed", "failed", "failed (3.6)"),
        ("verify:3.6.0:old stand-in:3.6.0", "stand-in", "stand-in (3.6), stale passed"),
    ],
)
def test_a_grade_names_each_version_with_what_it_earned(kernelcat, spec, results, level, shown):
    for command, version, *flaw in (result.split(":") for result in results.split()):
        record(spec, command, "sm86", flaw != ["failed"], "0" * 12 if flaw == ["old"] else None, version)
    assert grades(kernelcat, "--sm 86")["sm86"][0] == level
    assert f" {shown}: sm86 " in kernelcat("list --sm 86").prose


def test_a_stand_in_says_on_what_it_ran(kernelcat, spec):
    record(spec, "stand-in", "sm86", triton="3.6.0")
    assert "on a newer card (Toy, triton 3.6.0)" in kernelcat("list --sm 86").prose
    [listed] = json.loads(kernelcat("list --sm 86 --backend triton --json").out)
    result = {"level": "stand-in", "versions": "triton 3.6.0", "setting": "Toy, triton 3.6.0"}
    assert (listed["grades"]["sm86"]["results"], listed["grades"]["sm86"]["setting"]) == ([result], result["setting"])


def test_the_users_result_hides_no_shipped_failure_of_another_version(kernelcat, spec, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "SHIPPED", record(spec, "verify", "sm90", ok=False, triton="3.9.0").parent)
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(tmp_path / "own"))
    record(spec, "verify", "sm90", triton="3.6.0")
    assert " failed (3.9), passed (3.6): sm90 " in kernelcat("list --sm 90").prose


def test_the_fingerprint_follows_the_code_and_the_calls_taken_but_not_the_cards(spec):
    def changed(**fields):
        return store.fingerprint(type(spec)(**vars(spec) | fields)) != store.fingerprint(spec)

    assert changed(target=f"{toy.__name__}:slightly_off")
    assert changed(features=["bias"])
    assert changed(format_signature=FormatSignature(["float16"]))
    assert not changed(capabilities=(), description="other words", priority=3)


def test_the_users_fresh_result_outranks_the_shipped_one(kernelcat, spec, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "SHIPPED", record(spec, "verify", "sm90").parent)
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(tmp_path / "own"))
    record(spec, "verify", "sm90", ok=False, source="0" * 12)
    assert grades(kernelcat)["sm90"] == ("passed", None)
    record(spec, "verify", "sm90", ok=False)
    assert grades(kernelcat)["sm90"] == ("failed", None)


def test_version_1_opens_also_from_windows_and_with_unknown_fields(kernelcat, spec):
    entry = f'{{"source":"{store.fingerprint(spec)}","ok":true,"cases":2,"setting":"Triton 3.6.0","later":1,'
    text = f'{{"version":1,"specs":{{\r\n"toy.scale triton/scale":{entry}"kernels":{{"ab":["k",1,2,0,0]}}}}\r\n}}}}'
    record(spec, "compile", "sm86").write_bytes(text.encode("utf-8-sig"))
    assert grades(kernelcat)["sm86"] == ("fits", None)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version":3,"specs":{}}',
        '{"version":2,"specs":{"a":{"source":"0","ok":true,"cases":1,"setting":""}}}',
        '{"version":2,"specs":{"a":[{"source":"0","ok":true,"cases":1,"setting":"","versions":3.6}]}}',
        '{"version":1,"specs":{"a":{"ok":true}}}',
        '{"version":1,"specs":{"a":{"source":"0","ok":"no","cases":1,"setting":""}}}',
        '{"version":1,"specs":{"a":{"source":"0","ok":true,"cases":1,"setting":"","kernels":{"b":[1]}}}}',
    ],
)
def test_an_unreadable_file_is_reported_skipped_and_not_overwritten(kernelcat, spec, text):
    path = record(spec, "compile", "sm86")
    path.write_text(text)
    with pytest.warns(UserWarning, match="sm86.compile.json cannot be read as evidence"):
        assert grades(kernelcat)["sm86"] == ("declared", None)
    with pytest.raises(ValueError, match="cannot be read as evidence"):
        record(spec, "compile", "sm86")
    assert path.read_text() == text


def test_writers_at_the_same_time_lose_nothing(kernelcat):
    record = store.Evidence("0", True, 1, "")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store.save("verify", "sm90", {str(number): record}), range(12)))
    assert len(store.load([store.own_folder()], "verify")["sm90"]) == 12


@pytest.mark.filterwarnings("error")
def test_the_shipped_results_open_and_hold_no_fresh_failure():
    fingerprints = {store.name_of(spec): spec for spec in list_kernels()}
    stored = [store.load([store.SHIPPED], command) for command in ("compile", "verify", "stand-in")]
    assert stored[0]
    failures = [
        (card, name)
        for by_card in stored
        for card, records in by_card.items()
        for name, versions in records.items()
        for record in versions
        if not record.ok and name in fingerprints and record.source == store.fingerprint(fingerprints[name])
    ]
    assert failures == []


def test_a_release_has_no_stale_grade_for_sm90(request):
    if not request.config.getoption("release"):
        pytest.skip("needs --release")
    grader, hopper = Grader([store.SHIPPED]), [Device.named("90")]
    graded = [(store.name_of(spec), grade) for spec in list_kernels() for grade in grader.grades(spec, hopper).values()]
    assert graded
    assert [f"{name}: {grade}" for name, grade in graded if grade.stale] == []


@pytest.mark.parametrize("flags", ["--case plain", *([] if torch.cuda.is_available() else [""])])
def test_verify_records_neither_the_interpreter_nor_some_of_the_cases(kernelcat, spec, flags):
    status, _, err = kernelcat(f"verify --record {flags}")
    assert (status, store.own_folder().exists()) == (2, False)
    assert "--record needs a GPU and every case" in err


@pytest.mark.gpu
def test_verify_records_passes_and_failures_on_this_card(kernelcat, toy_catalog):
    toy.add("scale"), toy.add("slightly_off"), toy.add("crashes", requires=["kernelcat-absent"])
    assert kernelcat("verify --record").status == 1
    card = Device.named("{}.{}".format(*torch.cuda.get_device_capability())).card
    listed = {item["name"]: item["grades"][card] for item in json.loads(kernelcat("list --backend cuda --json").out)}
    assert {name: grade["level"] for name, grade in listed.items()} == {
        "scale": "passed",
        "slightly_off": "failed",
        "crashes": "declared",
    }
    assert torch.cuda.get_device_name() in listed["scale"]["setting"]
