"""`sparse_attention` on blocks that are whole tiles of keys, both query by query and block by block."""

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from kernelcat.kernels.triton.attention.plan.plan import plan_for
from kernelcat.kernels.triton.sparse import by_block, large_blocks, paged
from tests.support import DEVICE, case, faults_of

STEP = {"batch": ((5, 258), (0, 9), (1, 130), (1, 0)), "spare_rows": 1, "entries": 3}


def new_call(**changes):
    return case("sparse_attention", "m3_decode_64", **STEP | changes)


@pytest.fixture(params=["by query", "by block"])
def attend(request, monkeypatch):
    """By block, even these few tokens then take several passes and several sorting programs."""
    launched, launch = [], by_block.launch
    monkeypatch.setattr(by_block, "launch", lambda *args, **options: launched.append(1) or launch(*args, **options))
    if request.param == "by block":
        monkeypatch.setattr(large_blocks, "_LISTS_PER_SM", 0)
        sizes = {"_LEAST_PROMPT": 1, "_LEAST_LISTS": 1, "_TOKENS_PER_REQUEST": 1, "_SORTED_PAIRS": 40}
        for name, size in (sizes | {"SCRATCH_BYTES": 80 * 4096}).items():
            monkeypatch.setattr(by_block, name, size)
    plan_for.cache_clear()
    yield paged.sparse_attention
    plan_for.cache_clear()
    if request.param == "by block" and not launched:
        pytest.skip("only Hopper takes a prompt block by block")


def test_fillers_repeats_and_poison_in_unseen_keys(attend):
    call = new_call(real=False)
    assert faults_of("sparse_attention", call, attend(**call), new_call(real=False)) == []


@pytest.mark.long
def test_every_option_on_an_odd_group_and_padded_dims(attend):
    sizes = {"heads": 6, "kv_heads": 2, "dims": (24, 16), "block_size": 64, "dtype": torch.float16, "real": False}
    options = {"entries": 37, "return_lse": True, "given": ["sinks", "counts", "k_scale", "v_scale", "out"]}
    changes = sizes | options | {"batch": ((2, 200), (1, 0))}
    call = new_call(**changes)
    assert faults_of("sparse_attention", call, attend(**call), new_call(**changes)) == []


def test_lists_too_long_to_leave_unsplit(monkeypatch):
    monkeypatch.setattr(large_blocks, "_SHORT_LIST", 0)
    changes = {"batch": ((1, 300),) * (60 if DEVICE == "cuda" else 2)}
    call = new_call(**changes)
    assert faults_of("sparse_attention", call, paged.sparse_attention(**call), new_call(**changes)) == []


def test_nan_in_a_later_value_reaches_only_the_queries_that_see_it(attend):
    call = new_call(batch=((5, 250),), spare_rows=0)
    clean = attend(**call)
    call["v_cache"][call["block_tables"][0, 1], 248 - 128] = torch.nan
    out = attend(**call)
    assert torch.equal(out[:3], clean[:3]) and out[3:].isnan().all()


@pytest.mark.parametrize(
    ("name", "place", "value", "spoilt"),
    [("indices", 5, 2, [5]), ("block_tables", (2, 0), -1, [5]), ("seq_lens", 0, 9999, range(5))],
)
def test_a_bad_index_gives_nan_in_its_rows_alone(attend, name, place, value, spoilt):
    call = new_call()
    want = attend(**call)
    call[name][place], want[list(spoilt)] = value, torch.nan
    out = attend(**call)
    with pytest.raises(BadIndexError, match=name):
        check_indices(wait=True)
    torch.testing.assert_close(out, want, rtol=0, atol=0, equal_nan=True)
