"""`sparse_attention`, its fp8 rows and its block selection, against answers that come from elsewhere."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.kernels.triton.indexer import launchers
from kernelcat.ops import paged_attention, write_fp8_rows
from tests.support import DEVICE, capture, case, each_spec, faults_of, ints, pinned, spec_of


def without_lists(call):
    names = "q", "k_cache", "v_cache", "block_tables", "cu_seqlens_q", "seq_lens", "max_seqlen_q"
    return [call[name] for name in names]


@each_spec("sparse_attention")
def test_listing_every_block_gives_dense_attention(kernel):
    """The list is long enough for a program to turn it into slots in several steps."""
    sizes = {"heads": 2, "kv_heads": 1, "dims": (16, 16), "dtype": torch.float16, "spare_rows": 0, "real": True}
    call = case("sparse_attention", batch=((1, 1100), (3, 1100)), page=64, entries=1, given=["sinks"], **sizes)
    batch, options = without_lists(call), {"sinks": call["sinks"], "return_lse": True}
    blocks = ints(range(157, -1, -1)).expand(4, -1)
    got = kernel(*batch, blocks, block_size=7, **options)
    torch.testing.assert_close(got, paged_attention(*batch, **options), rtol=2e-3, atol=2e-4)


def test_the_bytes_of_each_format():
    def written(width, row_bytes):
        """The second of a page's two rows. Its first 128 features need the scale 2^-6, and the next 128 need 2^-4."""
        row = torch.zeros(1, width, dtype=torch.bfloat16, device=DEVICE)
        row[0, :128], row[0, 128:256], row[0, -1] = 7, -16, 3
        cache = torch.zeros(1, 2, 1, row_bytes, dtype=torch.uint8, device=DEVICE)
        write_fp8_rows(row, cache, ints([1]))
        return cache.flatten()

    def codes(data):
        return data.view(torch.float8_e4m3fn).float().unique_consecutive().tolist()

    data = written(576, 656)[656:]
    assert codes(data[:512]) == [448, -256, 0]
    assert data[512:520].view(torch.float32).tolist() == [2**-6, 2**-4]
    assert data[528:].view(torch.bfloat16).tolist() == [0] * 63 + [3]
    data = written(512, 584)
    assert codes(data[576:1024]) == [448, -256, 0]
    assert data[1024:1152].view(torch.bfloat16).tolist() == [0] * 63 + [3]
    assert data[1160:1164].tolist() == [121, 121, 123, 123]
    data = written(512, 528)[528:]
    assert codes(data[:512]) == [448, -256, 0, 384]
    assert data[512:520].tolist() + data[527:].tolist() == [121] * 4 + [123] * 4 + [120]


@pytest.mark.parametrize(("width", "row_bytes"), [(576, 656), (512, 584), (512, 528)])
def test_a_written_row_reads_back(width, row_bytes):
    rows = torch.randn(3, width, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)
    cache = torch.zeros(2, 2, 1, row_bytes, dtype=torch.uint8, device=DEVICE)
    write_fp8_rows(rows, cache, ints([2, 3, 0]))
    batch = ints([[1, 0]]), ints([0, 3]), ints([3]), 3
    out = get_kernel("sparse_attention", "reference")(rows[:, None], cache, None, *batch, ints([[0], [1], [2]]))
    torch.testing.assert_close(out[:, 0], rows[:, :512], rtol=2**-4, atol=1e-4)


def test_blocks_are_selected_in_passes(monkeypatch):
    monkeypatch.setattr(launchers, "SCRATCH_BYTES", 2 * 2 * 16 * 4)
    call = case("select_blocks", batch=((3, 40), (2, 33)), spare_rows=0)
    assert faults_of("select_blocks", call, pinned(spec_of("select_blocks"))(**call), call) == []


_STEP = {"batch": ((1, 9000), (130, 2100), (0, 50), (4, 700), (1, 0)), "spare_rows": 3}


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "name", "changes"),
    [
        ("sparse_attention", "v32_decode_64", _STEP),
        ("sparse_attention", "v32_decode_64", {"batch": ((1, 5000),) * 3, "return_lse": True}),
        ("sparse_attention", "v32_tp8_decode_64", {"batch": ((1700, 2100),), "entries": 200}),
        ("sparse_attention", "v32_decode_64_rows_656", _STEP),
        ("sparse_attention", "v4_prefill_4096", _STEP),
        ("sparse_attention", "v4_decode_64_rows_584", _STEP),
        ("sparse_attention", "v4_decode_64_rows_528", _STEP),
        ("sparse_attention", "m3_decode_64", _STEP),
        ("sparse_attention", "m3_decode_64", {"batch": ((600, 3000),)}),
        ("select_blocks", "m3_decode_64_of_32k", _STEP),
        ("select_blocks", "m3_decode_64_of_32k", {"batch": ((1, 40000), (4, 2049), (1, 5))}),
        ("compress_kv", "by_4_prefill", {"new": (1, 700, 3), "saves": (0, 333, 0)}),
        ("compress_kv", "by_128_prefill", {"new": (1, 700, 300), "saves": (0, 333, 0)}),
    ],
)
def test_at_the_dims_of_real_models(op, name, changes):
    call = case(op, name, **changes)
    assert faults_of(op, call, get_kernel(op, "triton")(**call), case(op, name, **changes)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["v32_decode_64", "m3_decode_64"])
def test_a_graph_follows_the_batch(name):
    call = case("sparse_attention", name, batch=((3, 5000), (1, 4000), (2, 3000)))
    graph, out = capture(get_kernel("sparse_attention", "triton"), **call)
    call["cu_seqlens_q"].copy_(ints([0, 1, 1, 4]))
    call["seq_lens"].copy_(ints([2000, 0, 2500]))
    call["indices"].floor_divide_(3)
    graph.replay()
    assert faults_of("sparse_attention", call, out, call) == []
