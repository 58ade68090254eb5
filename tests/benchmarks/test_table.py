import json

import pytest

from benchmarks.cli import main
from benchmarks.headline import WORK, headline_table
from benchmarks.results import INVARIANT, NOT_BUILT, Measurement, Run
from benchmarks.table import as_markdown, as_text, rows_of

OP = "attention.decode_attention_fwd"


@pytest.fixture
def run():
    return Run(
        "Card",
        {"torch": "2.11"},
        bytes_per_second=4e12,
        flops_per_second=8e14,
        measurements=[
            Measurement(OP, "D1", seconds=200e-6, bytes=600_000_000, flops=10**9),
            Measurement(OP, "D1", "SGLang", "8", 700e-6),
            Measurement(OP, "D1", "SGLang", "64", 500e-6),
            Measurement(OP, "D1", "FlashInfer", "fa2", 100e-6, "eager", note="o differs by 3.0e-01"),
            Measurement(OP, "D8", seconds=50e-6, bytes=1000, flops=2 * 10**10),
            Measurement(OP, "D8", "SGLang", "8", note="timed out"),
            Measurement(OP, "H1", seconds=20e-6, timer="host", bytes=1000),
            Measurement(OP, "H1", "SGLang", "8", note="timed out"),
        ],
    )


def test_ratios_use_each_peers_fastest_variant_even_if_its_output_differs(run):
    d1, d8, _ = rows_of(run)
    assert d1.speedup("SGLang") == pytest.approx(2.5)
    assert d1.speedup("SGLang", "FlashInfer") == pytest.approx(0.5)
    assert d8.speedup("SGLang") is None


def test_the_share_is_of_the_limit_that_binds(run):
    assert [row.share(run) for row in rows_of(run)] == ["75% mem", "50% mma", ""]


def test_the_text_marks_doubtful_times_and_gives_each_failure_once(run):
    lines = [" ".join(line.split()) for line in as_text(run).splitlines()]
    assert "case ours SGLang FlashInfer vs SGLang vs best of limit" in lines
    assert "D1 200 500 (64) 100*! (fa2) 2.50 0.50 75% mem" in lines
    assert "D8 50.0 fails 50% mma" in lines
    assert "SGLang (8) failed on `decode_attention_fwd` (D8, H1): timed out." in lines


def test_a_saved_run_renders_as_markdown(run, tmp_path, capsys):
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    assert main(["--markdown", str(tmp_path / "run.json")]) == 0
    assert capsys.readouterr().out == as_markdown(run) + "\n"
    assert r"| `decode_attention_fwd` | D1 | 200 | 500 (64) | 100\*! (fa2) | 2.50 | 0.50 | 75% mem |" in as_markdown(
        run
    )


def test_another_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 1"):
        Run.load(tmp_path / "run.json")


def test_a_file_without_a_seed_still_opens(run, tmp_path):
    run.save(path := tmp_path / "run.json")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "seed"}))
    assert Run.load(path) == run


def test_any_peer_gets_a_column_and_our_invariant_mode_is_no_peer(run):
    run.measurements += Measurement(OP, "D8", "Another", seconds=75e-6), Measurement(OP, "D8", INVARIANT, seconds=1e-6)
    lines = [" ".join(line.split()) for line in as_text(run).splitlines()]
    assert "case ours batch-invariant SGLang FlashInfer Another vs SGLang vs best of limit" in lines
    assert "D8 50.0 1.0 fails 75.0 1.50 50% mma" in lines


def test_the_headline_table_keeps_ops_with_equal_case_names_apart(run):
    run.measurements += [
        Measurement("attention.paged_attention", "D1", seconds=210e-6),
        Measurement("attention.extend_attention_fwd", "E1", seconds=800e-6),
        Measurement("attention.extend_attention_fwd", "E1", "SGLang", seconds=8000e-6),
        Measurement("attention.attention", "E1", seconds=1e-6),
    ]
    text = headline_table(run)
    assert rf"| D1 | {WORK['D1']} | 200 | 500 (64) | 100\*! (fa2) | 2.50 | 0.50 | 75% mem | 210 |" in text
    assert f"| E1 | {WORK['E1']} | 800 | 8000 |  | 10.00 | 10.00 |" in text
    assert f"| H1 | {WORK['H1']} | 20.0† | fails |" in text
    assert "SGLang, the geometric mean of 2 D and E rows is 5.00" in text
    assert "the fastest peer, the geometric mean of 2 D and E rows is 2.24" in text
    assert "- SGLang (8) failed on `decode_attention_fwd` (D8, H1): timed out." in text


def test_the_headline_table_needs_no_peer(run):
    run.measurements = run.measurements[:1]
    text = headline_table(run)
    assert f"| D1 | {WORK['D1']} | 200 | 75% mem |" in text
    assert "geometric mean" not in text


@pytest.mark.parametrize("note", ["ModuleNotFoundError: no wheel", f"RuntimeError: {NOT_BUILT}, and may not be"])
def test_a_peer_that_the_machine_lacks_is_not_said_to_fail(run, note):
    run.measurements.append(Measurement(OP, "D8", "FlashInfer", note=note))
    assert "D8 50.0 fails absent 50% mma" in " ".join(as_text(run).split())
