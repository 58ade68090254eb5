"""The checks that layers, flash-attn's functions and FlashInfer's adapters make with PyTorch's operations."""

import ctypes
import math
import sys
from types import SimpleNamespace

import pytest
import torch

from kernelcat import BadIndexError, check_indices, list_kernels
from kernelcat.alarms import BOARD
from kernelcat.guards import indices
from kernelcat.kernels.cuda.rope import apply_rope
from kernelcat.ops.common.catalog import CATALOG
from tests.indices.reports import raising, reporting
from tests.support import DEVICE, capture, case, ints, pinned


def masked(rows):
    return rows.masked_fill(indices.report_outside("example", "rows", rows, 4), 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bad_value_reaches_the_word_and_good_ones_do_not_clear_it(compiled, monkeypatch):
    if DEVICE == "cpu":
        words = torch.zeros(2, dtype=torch.int64)
        monkeypatch.setattr(BOARD, "pinned", words)
        monkeypatch.setattr(BOARD, "word", ctypes.c_int64.from_address(words[1:].data_ptr()))
        monkeypatch.setattr(indices, "_raises_at_once", lambda _: False)
    run = torch.compile(masked, fullgraph=True, backend="aot_eager") if compiled else masked
    assert run(ints([0, 3])).tolist() == [0, 3]
    check_indices(wait=True)
    assert run(ints([4, 3])).tolist() == [0, 3]
    run(ints([0, 3]))
    with pytest.raises(BadIndexError, match=r"^example: rows: "):
        check_indices(wait=True)


def test_on_request_the_call_itself_raises_and_shows_the_value(monkeypatch):
    monkeypatch.setenv("KERNELCAT_CHECK", "1")
    with pytest.raises(ValueError, match=r"^example: rows: -7 is out of range"):
        masked(ints([1, -7]))


@pytest.mark.gpu
def test_a_replayed_graph_reports():
    rows = ints([0, 3])
    graph, result = capture(masked, rows=rows)
    graph.replay()
    check_indices(wait=True)
    rows[0] = 9
    graph.replay()
    with pytest.raises(BadIndexError, match=r"^example: rows: "):
        check_indices(wait=True)
    assert result.tolist() == [0, 3]


def test_every_adapter_has_its_indices_checked_first_or_checks_them_itself():
    unchecked = {s.op for s in list_kernels(backend="cuda") if CATALOG.op(s.op).check_values and not s.trusts_indices}
    own = {"paged_attention", "apply_rope", "mla_quantize_and_rope_for_fp8"}
    assert unchecked == {f"attention.{name}" for name in own}


@pytest.mark.parametrize("position", [8, -1, 2**32])
def test_flashinfer_gets_a_row_of_nan_for_a_position_outside_the_table(position, monkeypatch):
    def turn(positions, q, k, dim, table, is_neox):
        return q * table[positions][:, None], k

    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(apply_rope_with_cos_sin_cache=turn))
    table, q = torch.randn(8, 16, device=DEVICE), torch.ones(2, 1, 16, device=DEVICE)
    with reporting("attention.apply_rope: positions"):
        turned, _ = apply_rope(q, None, ints([7, position], torch.int64), table)
    torch.testing.assert_close(turned[:, 0], torch.stack([table[7], table[0] * math.nan]), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "name", "argument"),
    [
        ("apply_rope", "flashinfer", "positions"),
        ("mla_quantize_and_rope_for_fp8", "flashinfer", "pos_ids"),
        ("decode_attention_fwd", "flashinfer", "kv_indices"),
        ("launch_reshape_and_cache_flash", "flashinfer", "slot_mapping"),
        ("paged_attention", "flashinfer", "block_tables"),
        ("apply_rope", "reference", "positions"),
        ("paged_attention", "reference", "block_tables"),
    ],
)
def test_the_process_survives_a_bad_index_on_the_other_backends(op, name, argument):
    [spec] = [spec for spec in list_kernels(f"attention.{op}") if spec.name == name]
    kernel, call = pinned(spec), case(op)
    with raising(f"^attention.{op}: {argument}: "):
        kernel(**call | {argument: call[argument] + 2**30})
    kernel(**call)
