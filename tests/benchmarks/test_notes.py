"""The sentences under a table."""

import pytest

from benchmarks.notes import sentences
from benchmarks.results import INVARIANT, OURS, Measurement

UNBUILT = "RuntimeError: its module is not built, and FLASHINFER_DISABLE_JIT is set"
ON = "on `merge` (M1)"


@pytest.mark.parametrize(
    ("peer", "seconds", "note", "sentence"),
    [
        ("A", None, UNBUILT, f"A did not run {ON}, because its module was not built and compiling was turned off."),
        ("A", None, "ModuleNotFoundError: no wheel", f"A did not run {ON}, because it is not installed: no wheel."),
        ("A", None, "ValueError: too wide.", f"A failed {ON}: ValueError: too wide."),
        ("A", 1, "no result could be compared", f"A was timed {ON}, but has no result to compare with ours."),
        ("A", 1, "not compared with ours: KeyError", f"A was timed {ON}, but not compared with ours: KeyError."),
        ("A", 1, "return differs by 2.0e-02", f"A disagrees with us {ON}: the result differs by 2.0e-02."),
        (INVARIANT, None, "timed out", f"The batch-invariant mode failed {ON}: timed out."),
        (OURS, 1, "o differs by 1.0e+00", f"kernelcat is wrong {ON}: o differs by 1.0e+00."),
    ],
)
def test_each_kind_of_note_becomes_a_sentence(peer, seconds, note, sentence):
    assert sentences([Measurement("attention.merge", "M1", peer, seconds=seconds, note=note)]) == [sentence]


def test_a_peer_has_one_sentence_for_a_cause_and_only_a_whole_op_is_counted():
    measurements = [Measurement(op, case, seconds=1) for op in "xyz" for case in "abcde"]
    for op, cases in {"x": "abcde", "y": "abcd", "z": "e"}.items():
        measurements += [Measurement(op, case, "A", "fa2", note="timed out") for case in cases]
    measurements.append(Measurement("z", "f", seconds=1, kernel="reference"))
    assert sentences(measurements) == [
        "kernelcat ran the PyTorch reference on `z` (f).",
        "A (fa2) failed on `x` (all 5 cases), `y` (a, b, c, d) and `z` (e): timed out.",
    ]
