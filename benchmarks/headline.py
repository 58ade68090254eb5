"""The manual's tables of single kernels, from stored runs of the headline cases."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmarks.markdown import markdown_table
from benchmarks.results import OURS, Run
from benchmarks.table import PEER_NAMES, Row, notes, rows_of, time_cell, title

_ON_PAGES = "paged_attention"
WORK = {
    "D1": "Decode, 64 x 4096",
    "D2": "Decode, 1 x 32768",
    "D3": "Decode, 256 requests of 128 to 2048",
    "D4": "Decode, one of 65536 among 63 of 512",
    "D5": "Decode, 64 x 4096, sinks; 64/8 heads of dim 64",
    "D6": "Decode on an e4m3 cache, 64 x 4096",
    "D7": "MLA decode with 16 heads, 64 x 4096",
    "D8": "MLA decode with 128 heads, 64 x 4096",
    "E1": "Prefill, 4 x 4096",
    "E2": "Prefill, 8 x (8192 cached + 512)",
    "E3": "Prefill, 4 x (4096 cached + 4096), a window of 128, sinks; 64/8 heads of dim 64",
    "E4": "Verifying drafts, 32 x (4096 cached + 4)",
    "E5": "Prefill, 4 x 4096; 16/16 heads of dims 192/128",
    "M1": "Merging the states of 16384 tokens",
    "L1": "Chunked gated delta rule, 4 x 4096; 32/16 heads",
    "H1": "Host time of a decode",
    "H2": "Host time of a prefill",
    "H3": "Host time of a merge",
}


def _rows(run: Run, on_pages: bool) -> dict[str, Row]:
    found = {row.case: row for row in rows_of(run) if (row.op == _ON_PAGES) == on_pages}
    return {case: found[case] for case in WORK if case in found}


def _speedups(row: Row) -> list[str]:
    return [f"{ratio:.2f}" if ratio else "" for ratio in (row.speedup("SGLang"), row.speedup(*PEER_NAMES))]


def _mean_speedup(rows: Sequence[Row], *peers: str) -> float:
    return statistics.geometric_mean(ratio for row in rows if (ratio := row.speedup(*peers)))


def kernels(run: Run) -> str:
    """Every case beside every peer that ran, and under the table what went wrong."""
    rows, paged = _rows(run, on_pages=False), _rows(run, on_pages=True)
    peers = [peer for peer in PEER_NAMES if any(m.peer == peer for m in run.measurements)]
    header = ["Case", "Work", "Ours", *peers, "vs SGLang", "vs best", "Of limit", "Ours on pages"]
    lines = []
    for case, row in rows.items():
        times = [time_cell(row, peer) for peer in (OURS, *peers)]
        on_pages = time_cell(paged[case], OURS) if case in paged else ""
        lines.append([case, WORK[case], *times, *_speedups(row), row.share(run), on_pages])
    attention = [row for case, row in rows.items() if case[0] in "DE"]
    means = (
        f"Over the D and E rows, the geometric mean is {_mean_speedup(attention, 'SGLang'):.2f} against SGLang and "
        f"{_mean_speedup(attention, *PEER_NAMES):.2f} against the fastest peer."
    )
    remarks = "\n".join(f"- {note}" for note in notes([*rows.values(), *paged.values()]))
    return "\n\n".join(filter(None, [title(run), markdown_table(header, lines), means, remarks]))


def summary(run: Run, cases: Sequence[str]) -> str:
    rows = _rows(run, on_pages=False)
    header = [f"Work, on an {run.card}", f"SGLang {run.packages['sglang']}", "The fastest peer"]
    return markdown_table(header, [[WORK[case], *_speedups(rows[case])] for case in cases])


def invariance(default: Run, invariant: Run) -> str:
    """`paged_attention` in the batch-invariant mode, beside the default."""
    usual, lines = _rows(default, on_pages=True), []
    for case, row in _rows(invariant, on_pages=True).items():
        before, after = usual[case].seconds(OURS), row.seconds(OURS)
        cost = f"{after / before:.2f}" if before and after else ""
        lines.append([case, WORK[case], time_cell(usual[case], OURS), time_cell(row, OURS), cost])
    return f"{title(invariant)}\n\n{markdown_table(['Case', 'Work', 'Default', 'Batch-invariant', 'Ratio'], lines)}"
