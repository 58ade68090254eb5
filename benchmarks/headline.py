"""The manual's table of single kernels, from a stored run of the headline cases."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmarks.markdown import bullets, markdown_table, paragraphs
from benchmarks.results import OURS, Run
from benchmarks.table import Row, columns, legend, notes, rows_of, time_cell, title

# These two ops repeat cases of the slot-list ops under the same names.
_ON_PAGES, _WITHOUT_CACHE = "paged_attention", "attention"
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
    "E3": "Prefill, 4 x (4096 cached + 4096), window 127, sinks; 64/8 heads of dim 64",
    "E4": "Verifying drafts, 32 x (4096 cached + 4)",
    "E5": "Prefill, 4 x 4096; 16/16 heads of dims 192/128",
    "M1": "Merging the states of 16384 tokens",
    "L1": "Chunked gated delta rule, 4 x 4096; 32/16 heads",
    "H1": "Host time of a decode",
    "H2": "Host time of a prefill",
    "H3": "Host time of a merge",
}


def _mean(rows: Sequence[Row], against: str, *peers: str) -> str:
    ratios = [ratio for row in rows if row.case[0] in "DE" and (ratio := row.speedup(*peers))]
    if not ratios:
        return ""
    mean = statistics.geometric_mean(ratios)
    return f"Against {against}, the geometric mean of {len(ratios)} D and E rows is {mean:.2f}."


def headline_table(run: Run) -> str:
    """Every case beside every peer that ran, and under the table what went wrong."""
    paged = {row.case: row for row in rows_of(run) if row.op == _ON_PAGES and row.case in WORK}
    found = {row.case: row for row in rows_of(run) if row.op not in (_ON_PAGES, _WITHOUT_CACHE)}
    rows = [found[case] for case in WORK if case in found]
    if not rows:
        raise ValueError("the run has none of the headline cases")
    (_, *header), *body = columns(run, rows)
    lines = [[case, WORK[case], *cells, time_cell(paged[case], OURS) if case in paged else ""] for case, *cells in body]
    return paragraphs(
        title(run),
        markdown_table(["case", "work", *header, "ours on pages"], lines),
        legend(),
        f"{_mean(rows, 'SGLang', 'SGLang')} {_mean(rows, 'the fastest peer')}".strip(),
        bullets(notes([*rows, *paged.values()])),
    )
