"""What the generated tests of `gated_delta_rule` do not reach: bad prompts, long lists and real dims."""

import itertools
import math

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.kernels.triton.recurrent.batch import batch_alarm, batch_of
from kernelcat.kernels.triton.recurrent.chunks import list_chunks, new_chunk_list
from kernelcat.kernels.triton.runtime.launch import launch
from kernelcat.verification.compare import TOLERANCES, bits, relative_error
from tests.indices.reports import blaming
from tests.support import DEVICE, case, faults_of, ints

OP = "gated_delta_rule"
MODELS = ("qwen3_next", "kimi_linear")
kernel = get_kernel(f"attention.{OP}", "triton")


def listed_chunks(offsets, rows, save_at=None):
    """The (first row, rows) of each chunk of 8, for the requests of 3 rows or more."""
    count, device = len(offsets) - 1, torch.empty(0, device=DEVICE).device
    zeros = ints([0] * count)
    saves = (None, None) if save_at is None else (ints(save_at), zeros)
    batch = batch_of(batch_alarm(OP), rows, zeros, zeros, ints(offsets), zeros, rows, None, None, *saves)
    work = new_chunk_list(device, count, rows, 3, 8, save_at is not None)
    launch(list_chunks, (1,), device, batch, work, 3, 8)
    assert work.counts[0] <= len(work.requests) and work.counts[1] <= len(work.chunks)
    return work.chunks[: work.counts[1]].tolist()


def test_chunks_cover_the_long_requests_and_end_where_a_state_is_saved():
    lengths = [(1, 19, 0, 8, 2, 3)[b % 6] for b in range(300)]
    cuts = [b % length + 1 if length else 0 for b, length in enumerate(lengths)]
    offsets, expected = list(itertools.accumulate(lengths, initial=0)), []
    for first, length, cut in zip(offsets, lengths, cuts, strict=False):
        for begin, end in ((0, cut), (cut, length)) if length >= 3 else ():
            expected += [[first + done, min(end - done, 8)] for done in range(begin, end, 8)]
    assert listed_chunks(offsets, offsets[-1], cuts) == expected


def test_requests_that_share_rows_do_not_overflow_the_list():
    assert listed_chunks([0, 16, -1] * 4 + [0], 16) == [[0, 8], [8, 8]]


@pytest.mark.parametrize("argument,value", [("state_slots", 99), ("save_at", 21), ("save_slots", 99), ("seq_lens", 19)])
def test_a_prompt_with_a_bad_index_gets_nan_and_keeps_its_state(argument, value):
    shape = {"new": (20, 17), "saves": (5, 0), "fresh": (), "padding": (), "heads": 1, "spare_rows": 0}
    call, padded = case(OP, "mixed", **shape), case(OP, "mixed", **shape)
    slot = int(call["state_slots"][0])
    before = bits(call["states"][slot])
    call[argument][0], padded["state_slots"][0] = value, -1
    out = blaming(argument, OP, **call)
    assert out[:20].isnan().all() and torch.equal(bits(call["states"][slot]), before)
    out[:20] = 0
    assert faults_of(OP, call, out, padded) == []


@pytest.mark.parametrize("total", [190, 210, 280])
def test_kda_on_either_side_of_a_mild_decay(total):
    """One channel is halved `total` times in a chunk, and the others hardly decay. 280 would overflow one split."""

    def make():
        call = case(OP, "kda_model_dims", bias=(-8.0, 0.0))
        call["A_log"].zero_()
        call["a"][..., 5], call["dt_bias"][..., 5] = 0, math.log(2 ** (total / 64) - 1)
        return call

    call = make()
    assert faults_of(OP, call, kernel(**call), make()) == []


def with_similar_keys(name, dtype, cosine, max_beta=1.0):
    """A fresh prompt that hardly decays, so that its tokens' updates mostly cancel."""
    shape = {"new": (150,), "fresh": (0,), "bias": (-8.0, 0.5), "key_mean": math.sqrt(cosine / (1 - cosine))}
    return case(OP, name, dtype=dtype, max_beta=max_beta, **shape)


@pytest.mark.parametrize(
    "name,dtype", [("model_dims", torch.bfloat16), ("model_dims", torch.float16), ("kda_model_dims", torch.bfloat16)]
)
def test_similar_keys_keep_every_row_precise(name, dtype):
    call, fresh = (with_similar_keys(name, dtype, 0.95) for _ in range(2))
    assert faults_of(OP, call, kernel(**call), fresh) == []


@pytest.mark.parametrize("cosine,max_beta", [(0.9999, 1.0), (0.99, 2.0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["model_dims", "kda_model_dims"])
def test_nearly_equal_keys_keep_the_state_precise(name, dtype, cosine, max_beta):
    """The state is then nearly of rank one, and some of its rows nearly zero, so it is judged as a whole."""
    call, fresh = (with_similar_keys(name, dtype, cosine, max_beta) for _ in range(2))
    kernel(**call)
    get_kernel(f"attention.{OP}", "reference")(**fresh)
    got, want = (done["states"][int(call["state_slots"][0])].flatten() for done in (call, fresh))
    assert relative_error(got, want) < TOLERANCES[dtype]


@pytest.mark.parametrize("scale,b", [(1e-5, 0.0), (1.0, -12.0)])
@pytest.mark.parametrize("name", ["model_dims", "kda_model_dims"])
def test_a_small_scale_or_beta_costs_fp16_no_precision(name, scale, b):
    def make():
        call = case(OP, name, dtype=torch.float16, fresh=(0, 1), scale=scale)
        call["v"] *= 2000
        call["b"] += b
        return call

    call = make()
    assert faults_of(OP, call, kernel(**call), make()) == []


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "step",
    [
        {"new": (1,) * 70},
        {"new": (1, 700, 16, 1, 17, 64), "fresh": (1,), "spare_rows": 3},
        {"new": (1, 700), "speed": 16.0, "bias": (-2.0, 4.0)},
        # More prompts than the scan has teams, and enough for its wide programs.
        {"new": (300,) + (20, 1, 70) * 30},
        {"new": (300, 5, 130, 200), "saves": (128, 2, 130, 77)},
        {"new": (6, 6, 40), "drafts": True, "parents": (-1, 0, 0, 1, -1, 3), "dropped": (7, *range(12, 51))},
    ],
    ids=["decode", "mixed", "strong_decay", "many_prompts", "saves", "tree"],
)
def test_real_dims(model, step):
    call, fresh = (case(OP, f"{model}_mixed", **step) for _ in range(2))
    assert faults_of(OP, call, kernel(**call), fresh) == []
