"""The steps of `PagedBatch.draft` on the layers, against the same layer on each branch alone."""

import pytest
import torch

from kernelcat.layers import Attention, PagedBatch
from kernelcat.layers.handover import Handover
from tests.layers.oracle import _poisoned, loaded, random_model
from tests.layers.serving import DEVICE, ON, assert_same, randn
from tests.layers.test_indexed import E4M3, config_of, in_float32  # noqa: F401 (a fixture)
from tests.layers.test_selective_models import KINDS, deepseek_v4, minimax_m3

# The first prefix leaves a whole group and a part of one in its last page, and the second fills its pages.
PREFIXES, PAGE, STEPS, BRANCHES = (22, 16), 8, 3, 3
ROWS = range(len(PREFIXES))
MODELS = {
    "qwen4": lambda: config_of("qwen4_text"),
    "deepseek_v32": lambda: config_of("deepseek_v32"),
    "glm5_next": lambda: config_of("glm5_next_text"),
    "minimax_m3": minimax_m3,
    "deepseek_v4": lambda: deepseek_v4(KINDS[:1]),
}
WIDE = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
QUANTISED = {
    "fp8_index_keys": (MODELS["deepseek_v32"], {}),
    "fp8_pooled_keys": (MODELS["qwen4"], {}),
    "fp8_rows_and_mxfp4": (lambda: config_of("deepseek_v32", **WIDE), {"fp8_rows": True, "index_dtype": torch.uint8}),
    "deepseek_v4_rows": (lambda: deepseek_v4(KINDS[:1], head_dim=512), {}),
}


def drafted(layers, prompts, drafts, **form):
    """Each layer's outputs for the `drafts [requests, branches, steps, hidden]`, in that shape."""
    pages = torch.randperm(len(ROWS) * 64 // PAGE, generator=torch.Generator().manual_seed(0))
    table = (pages[:, None] * PAGE + torch.arange(PAGE)).view(len(ROWS), -1).to(DEVICE)
    batch, branches = PagedBatch(table, PAGE, len(ROWS) * BRANCHES, 64), drafts.shape[1]
    served = [(layer, _poisoned(layer.new_cache(len(pages), PAGE, **form))) for layer in layers]
    step, moves = batch.extend(ROWS, [0] * len(ROWS), PREFIXES), batch.fork_moves(ROWS, PREFIXES, STEPS, branches)
    for layer, cache in served:
        layer(torch.cat(prompts), step, cache)
        layer.fork(moves, cache)
    outputs = []
    for index, hidden in enumerate(drafts.flatten(0, 1).unbind(1)):
        step = batch.draft(ROWS, PREFIXES, index, STEPS, branches)
        outputs.append(torch.stack([layer(hidden, step, cache) for layer, cache in served]))
    return torch.stack(outputs, 2).unflatten(1, drafts.shape[:2])


def inputs():
    return randn(sum(PREFIXES), 32).split(PREFIXES), randn(len(ROWS), BRANCHES, STEPS, 32, seed=1)


def check_against_no_cache(layers):
    prompts, drafts = inputs()
    got = drafted(layers, prompts, drafts)
    for row in ROWS:
        for branch in range(BRANCHES):
            text = torch.cat([prompts[row], drafts[row, branch]])
            assert_same(got[:, row, branch], torch.stack([layer(text)[-STEPS:] for layer in layers]))


@pytest.mark.parametrize("model", ["qwen4", *(pytest.param(name, marks=pytest.mark.long) for name in [*MODELS][1:])])
def test_each_branch_of_a_sparse_layer_equals_a_call_without_a_cache(model):
    check_against_no_cache(loaded(random_model(MODELS[model]())).values())


@pytest.mark.long
def test_a_layer_that_reads_an_earlier_ones_keys_has_nothing_to_fork():
    keys = Handover(0)
    check_against_no_cache([Attention(32, 2, kv_to=keys, **ON), Attention(32, 2, kv_from=keys, **ON)])


@pytest.mark.long
@pytest.mark.parametrize("case", QUANTISED)
def test_on_quantised_caches_the_last_branch_equals_the_first(case, monkeypatch):
    """The first branch reads the prefix's own page, and the last its copy."""
    monkeypatch.setitem(ON, "dtype", torch.bfloat16)
    (config, form), (prompts, drafts) = QUANTISED[case], inputs()
    drafts[:, -1] = drafts[:, 0]
    got = drafted(loaded(random_model(config())).values(), prompts, drafts, dtype=E4M3, **form).float()
    # bf16 rounds by 0.4%, and a GPU may split the two branches' keys differently.
    assert ((got[:, :, -1] - got[:, :, 0]).norm(dim=-1) < 0.02 * got[:, :, 0].norm(dim=-1)).all()


def test_a_layer_with_states_refuses_a_draft():
    layer = loaded(random_model(deepseek_v4(KINDS[1:2])))[0]
    batch, cache = PagedBatch(torch.arange(32, device=DEVICE)[None], PAGE, 2, 2), layer.new_cache(4, PAGE)
    with pytest.raises(ValueError, match="has states"):
        layer.fork(batch.fork_moves([0], [3], 2, 2), cache)
    with pytest.raises(ValueError, match="draft gives none"):
        layer(randn(2, 32), batch.draft([0], [3], 0, 2, 2), cache)
