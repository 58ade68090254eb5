"""The padding ops, against answers worked out from the formulas."""

import pytest
import torch

from kernelcat.verification.compare import bits
from tests.indices.guards import FilledAllocations
from tests.indices.reports import blaming
from tests.support import DEVICE, each_spec, ints


def numbered(*shape, dtype=torch.bfloat16):
    """Rows that hold 1, 2, 3, ... in each of their 3 * 80 elements."""
    values = torch.arange(1, torch.Size(shape).numel() + 1, device=DEVICE).to(dtype)
    return values.view(*shape, 1, 1).repeat(*[1] * len(shape), 3, 80)


def numbers(rows):
    assert torch.equal(rows, rows[..., :1, :1].expand_as(rows))
    return rows[..., 0, 0].tolist()


@each_spec("pad_sequence_with_mask")
def test_sequences_are_cut_and_padded_with_zeros(kernel):
    count, out, mask = kernel(numbered(6)[:, 1], ints([4, 99, 0]), ints([1, 0, 3]), 2)
    assert (count, numbers(out[:, :, None])) == (3, [[5, 0], [0, 0], [1, 2]])
    assert (mask.tolist(), mask.dtype) == ([True, False, False, False, True, True], torch.bool)


@pytest.mark.gpu
@each_spec("pad_sequence_with_mask")
def test_a_sequence_may_exceed_a_million_elements(kernel):
    rows = torch.randn(2, 128 * 576, device=DEVICE).half()
    out = kernel(rows, ints([0]), ints([2]), 9)[1]
    assert torch.equal(out[0, :2], rows)
    assert not out[0, 2:].any()


@each_spec("pad_draft_extend_query")
def test_query_padding_is_untouched(kernel):
    padded = -numbered(3, 2)
    assert kernel(numbered(6), padded, ints([1, 3]), ints([0, 2, 6])) is padded
    assert numbers(padded) == [[1, -2], [3, 4], [-5, -6]]


@each_spec("pad_draft_extend_query")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_every_bit_pattern_survives(kernel, dtype):
    patterns = torch.arange(256**dtype.itemsize, device=DEVICE).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    q = patterns.view(dtype).view(1, -1, 256)
    assert torch.equal(bits(kernel(q, torch.zeros_like(q)[None], ints([1]), ints([0, 1]))), bits(q))


@each_spec("unpad_draft_extend_output")
def test_uncovered_rows_keep_the_buffers_contents(kernel):
    buffer = -numbered(6)
    out = kernel(numbered(2, 2), ints([0, 2]), ints([1, 3]), 5, buffer)
    assert (out.data_ptr(), len(out)) == (buffer.data_ptr(), 5)
    assert numbers(buffer) == [1, -2, 3, 4, -5, -6]


@each_spec("unpad_draft_extend_output")
def test_a_buffer_of_another_dtype_is_only_read(kernel):
    buffer = -numbered(6, dtype=torch.float32)
    out = kernel(numbered(2, 2), ints([0, 2]), ints([1, 3]), 5, buffer)
    assert (numbers(out), out.dtype) == ([1, -2, 3, 4, -5], torch.bfloat16)
    assert numbers(buffer) == [-1, -2, -3, -4, -5, -6]


def marked(rows):
    """`numbers`, with 99 for NaN."""
    return numbers(rows.float().nan_to_num(99))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float64])
def test_a_sequence_beyond_the_rows_is_nan_and_not_masked_out(dtype):
    rows = numbered(4, dtype=dtype)[:, 1]
    _, out, mask = blaming("offsets", "pad_sequence_with_mask", rows, ints([0, 3, 2]), ints([1, 2, 1]), 3)
    assert marked(out[:, :, None]) == [[1, 0, 0], [99, 99, 0], [3, 0, 0]]
    assert mask.view(3, 3).sum(1).tolist() == [1, 2, 1]


def test_a_negative_length_spoils_all_of_its_padded_rows():
    padded = -numbered(2, 2)
    blaming("seq_lens_q", "pad_draft_extend_query", numbered(6), padded, ints([1, -1]), ints([0, 2, 6]))
    assert marked(padded) == [[1, -2], [99, 99]]


@pytest.mark.parametrize(
    ("argument", "starts", "lengths", "expected"),
    [
        ("cu_seqlens_q", [0, 4, 3], [1, 2, 2], [1, 99, 99, 5, 6]),
        ("seq_lens_q", [0, 1, 3], [1, -2, 2], [1, 99, 99, 5, 6]),
        ("cu_seqlens_q", [0, 2, 3], [1, 2, 2], [1, 99, 99, 99, 99]),
    ],
    ids=["beyond_the_end", "negative_length", "shared_row"],
)
def test_unpadding_leaves_no_row_of_a_bad_request_unwritten(argument, starts, lengths, expected):
    assert (
        marked(blaming(argument, "unpad_draft_extend_output", numbered(3, 2), ints(starts), ints(lengths), 5))
        == expected
    )


def test_distant_requests_that_share_a_row_are_found():
    starts, raw = ints([*range(39), 0]), numbered(40, 1)
    out = blaming("cu_seqlens_q", "unpad_draft_extend_output", raw, starts, torch.ones_like(starts), 39)
    assert marked(out) == [99, *range(2, 40)]


@each_spec("unpad_draft_extend_output")
def test_rows_that_no_request_covers_show_no_earlier_memory(kernel):
    with FilledAllocations():
        packed = kernel(torch.ones(1, 2, 1, 8, device=DEVICE), ints([1, 2]), ints([1]), 3)
    assert packed[:, 0].tolist() == [[0] * 8, [1] * 8, [0] * 8]
