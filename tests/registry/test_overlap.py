"""A written tensor shares no memory with another argument, except as its op declares."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.guards.overlap import Layout, overlap, tensors_overlap
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from tests.support import DEVICE, case, each_op, ints

WRITE = get_kernel("attention.write_paged_kv")
pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


def laid_over(buffer, tensor, start=0):
    """A tensor of the same shape and strides, `start` bytes into `buffer`."""
    return buffer[start:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def zeros(*shape):
    return torch.zeros(shape, device=DEVICE)


@each_op(leaving_out=[op.name for op in CATALOG.ops() if not op.writes or len(op.signature.parameters) == 1])
def test_every_written_argument_against_every_other_one_after_a_valid_call(op):
    cases, kernel, tried = cases_of(op), get_kernel(op.name), set()
    for name in cases.tests:
        call = cases.make(name, DEVICE)[0]
        tensors = {name: x for name, x in call.items() if isinstance(x, torch.Tensor) and x.numel()}
        written = [name for name in op.written(op.bind((), call)) if name in tensors]
        for first, second in itertools.product(written, tensors):
            a, b = tensors[first], tensors[second]
            if first == second or (first, second) in tried or a.device != b.device:
                continue
            tried.add((first, second))
            kernel.select(**call)
            # The second tensor's last element lies on the first one's first.
            last = sum((size - 1) * step for size, step in zip(b.shape, b.stride(), strict=True)) * b.itemsize
            start = -(-last // 8) * 8
            buffer = torch.zeros(start + 8 * a.untyped_storage().nbytes(), dtype=torch.uint8, device=DEVICE)
            bad = call | {first: laid_over(buffer, a, start), second: laid_over(buffer, b, start - last)}
            with pytest.raises(ValueError, match=rf"^{op.name}: ({first}: .* {second}|{second}: .* {first})$"):
                kernel(**bad)
            assert not buffer.any()
    assert {first for first, _ in tried} == {*op.writes, *op.scratch}


def test_overlap_is_judged_by_the_byte():
    generator, verdicts = random.Random(0), []
    buffer = torch.zeros(256, dtype=torch.uint8)

    def view():
        shape, strides = ([generator.randint(1, most) for _ in range(2)] for most in (4, 8))
        typed = buffer.view(generator.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(shape, strides, generator.randint(0, 12))

    for _ in range(500):
        first, second = view(), view()
        buffer.zero_(), first.fill_(-1 if first.dtype.is_signed else 255)
        verdicts.append(tensors_overlap(first, second))
        assert verdicts[-1] == bool(second.any())
    assert 100 < sum(verdicts) < 400


def test_large_tensors_whose_rows_interleave_are_told_apart():
    memory = torch.empty(2**34, dtype=torch.uint8, device="meta")
    q = Layout.of(memory.view(torch.bfloat16).as_strided((4, 70, 576), (576, 46708992, 1)))
    scratch = Layout.of(memory.view(torch.float32).as_strided((4, 70, 8, 512), (4096, 46690368, 512, 1)))
    # Each period of 74,496 bytes has a head of the queries, and behind it one of the scratch.
    assert not overlap(q, scratch, 4608)
    assert overlap(q, scratch, 4607)


def test_values_in_the_keys_are_refused_between_calls_whose_metadata_is_the_same():
    pool, k, slots = zeros(2, 3, 4, 1, 48), zeros(1, 1, 48) + 3, ints([5])
    options = {"k": k, "v": k[..., :32], "k_norm": k[0, 0] / 3}
    for _ in range(3):
        WRITE(None, pool[0], pool[1, ..., :32], slots, **options)
        for method in (WRITE, WRITE.select, WRITE.bind, WRITE.explain):
            with pytest.raises(ValueError, match=r"v_cache: expected memory of its own.* overlaps k_cache"):
                method(None, pool[0], pool[0, ..., :32], slots, **options)
    torch.testing.assert_close(pool[:, 1, 1, 0, 0].tolist(), [1.0, 3.0])


def test_views_that_interleave_without_touching_are_accepted_but_not_once_they_shift():
    pool, x = zeros(3, 4, 1, 41), zeros(1, 1, 16) + 1
    WRITE(None, pool[..., :16], pool[..., 16:32], ints([5]), k=x, v=2 * x)
    assert pool[1, 1, 0].tolist() == [1] * 16 + [2] * 16 + [0] * 9
    with pytest.raises(ValueError, match="overlaps k_cache"):
        WRITE(None, pool[..., :16], pool[..., 15:31], ints([5]), k=x, v=2 * x)


def test_a_merge_is_in_place_only_element_for_element():
    merge, outputs, lses = get_kernel("attention.merge_states"), zeros(2, 4, 4, 8), zeros(2, 4, 4)
    outputs[1] = 2
    assert merge(outputs, lses, output=outputs[1], output_lse=lses[0])[0].unique().tolist() == [1]
    for output in (outputs.flatten(0, 1)[1:5], outputs[0].transpose(0, 1)):
        with pytest.raises(ValueError, match="output: expected memory of its own or exactly that of outputs"):
            merge(outputs, lses, output=output)


def test_what_a_call_only_reads_may_be_shared():
    rope, call = get_kernel("attention.apply_rope"), case("apply_rope")
    call["k"] = call["q"]
    assert torch.equal(*rope(**call | {"inplace": False}))
    with pytest.raises(ValueError, match="k: expected memory of its own"):
        rope(**call | {"inplace": True})


def test_lengths_are_refreshed_in_place_only_if_they_do_not_change():
    refresh, call = get_kernel("attention.normal_decode_set_metadata"), case("normal_decode_set_metadata")
    call["seq_lens"] = call["cache_seqlens_int32"].copy_(call["seq_lens"])
    refresh(**call | {"seq_len_delta": 0})
    assert torch.equal(call["cu_seqlens_k"].diff().int(), call["seq_lens"])
    with pytest.raises(ValueError, match="overlaps seq_lens"):
        refresh(**call | {"seq_len_delta": 1})


def test_a_tensor_inside_an_object_counts():
    kernel, call = get_kernel("attention.seg_la_fwd"), case("seg_la_fwd")
    kernel.select(**call)
    inside = laid_over(call["s"][0, 0, 0].view(torch.uint8), call["meta"].q_lengths)
    call["meta"] = SimpleNamespace(**vars(call["meta"]) | {"q_lengths": inside})
    with pytest.raises(ValueError, match=r"s: expected memory of its own.* overlaps meta\.q_lengths"):
        kernel(**call)
