import json

import pytest

from benchmarks.cli import main
from benchmarks.results import Measurement, Run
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
    assert "decode_attention_fwd (D8, H1), SGLang 8: timed out" in lines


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
