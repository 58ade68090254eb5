"""Trees of drafts in the layers that group their tokens, against transformers' own modules along each path."""

import copy
from dataclasses import replace

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from kernelcat.layers import PagedBatch
from kernelcat.layers.sparse import trees
from tests.layers.oracle import _poisoned, loaded, observe, random_model
from tests.layers.serving import DEVICE, ON, assert_same
from tests.layers.test_indexed import config_of, in_float32  # noqa: F401 (a fixture)
from tests.layers.test_selective_models import deepseek_v4, minimax_m3
from tests.support import capture

# Three interleaved branches that each complete several groups, one that forks late, and a second root. The last
# tokens are in the mask's second word.
PARENTS = [-1, 0, 1, 0, 1, *range(2, 26), 20, 29, -1, 31, 32, 30]
PREFIXES, AFTER, PAGE = (13, 2, 8), 9, 8
MODELS = {
    "qwen4": lambda: config_of("qwen4_text"),
    "glm5_next": lambda: config_of("glm5_next_text"),
    "minimax_m3": minimax_m3,
    "minimax_m3_without_local_blocks": lambda: minimax_m3(index_local_blocks=0),
    "deepseek_v4": deepseek_v4,
}


def path_to(token):
    return [] if token < 0 else [*path_to(PARENTS[token]), token]


PATHS = [path_to(token) for token in range(len(PARENTS)) if token not in PARENTS]


def new_batch(page=PAGE):
    pages = torch.randperm(len(PREFIXES) * 48 // page, generator=torch.Generator().manual_seed(0))
    table = (pages[:, None] * page + torch.arange(page)).view(len(PREFIXES), -1).to(DEVICE, torch.int32)
    return PagedBatch(table, page, len(PREFIXES) + 1, 4 * len(PARENTS)), len(pages)


def check_every_path(config, page=PAGE):
    model, rows, count = random_model(config), range(len(PREFIXES)), len(PARENTS)
    prompts, drafts, later = ([torch.randn(n or p, 32) for p in PREFIXES] for n in (0, count, AFTER))
    runs = []
    for path in PATHS:
        texts = [torch.cat([prompts[b], drafts[b][path], later[b]]) for b in rows]
        runs.append(observe(model, [len(text) for text in texts], embeddings=texts))

    def of_drafts(side, index):
        found = torch.empty(len(rows), count, 32, **ON)
        for path, run in zip(PATHS, runs, strict=True):
            found[:, path] = torch.stack([run[side][index][b][PREFIXES[b] :][: len(path)] for b in rows])
        return found.flatten(0, 1)

    layers, (batch, pages) = loaded(model), new_batch(page)
    caches = {i: _poisoned(layer.new_cache(pages, page, state_slots=4 * count)) for i, layer in layers.items()}
    step = batch.extend(rows, [0] * len(rows), PREFIXES)
    for i, layer in layers.items():
        layer(torch.cat([runs[0][0][i][b][: PREFIXES[b]] for b in rows]), step, caches[i])
    step = batch.verify(rows, PREFIXES, count, PARENTS, pad_requests=len(rows) + 1)
    for i, layer in layers.items():
        out = layer(torch.nn.functional.pad(of_drafts(0, i), (0, 0, 0, count)), step, caches[i])
        assert_same(out[:-count], of_drafts(1, i))
        assert out.isfinite().all()

    for path, (inputs, outputs) in zip(PATHS, runs, strict=True):
        outcome, kept = step.accept([path] * len(rows)), copy.deepcopy(caches)
        after = new_batch(page)[0].extend(rows, [prefix + len(path) for prefix in PREFIXES], [AFTER] * len(rows))
        for i, layer in layers.items():
            layer.commit(outcome, kept[i])
            out = layer(torch.cat([x[-AFTER:] for x in inputs[i]]), after, kept[i])
            assert_same(out, torch.cat([x[-AFTER:] for x in outputs[i]]))


@pytest.mark.parametrize("model", ["qwen4", *(pytest.param(name, marks=pytest.mark.long) for name in [*MODELS][1:])])
def test_every_path_matches_transformers_and_can_be_accepted(model):
    check_every_path(MODELS[model]())


@pytest.mark.long
def test_deepseek_v4_with_groups_that_span_pages():
    check_every_path(deepseek_v4(), page=2)


def test_the_scores_may_take_several_passes(monkeypatch):
    monkeypatch.setattr(trees, "_SCORES_AT_ONCE", 600)
    check_every_path(MODELS["qwen4"]())


@pytest.mark.long
@pytest.mark.parametrize("model", ["qwen4", "deepseek_v4"])
def test_on_quantised_caches_a_branch_equals_a_chain(model):
    config = deepseek_v4(head_dim=512) if model == "deepseek_v4" else MODELS[model]()
    path, prefix, (batch, pages) = PATHS[1], PREFIXES[0], new_batch()
    hidden = torch.randn(prefix + len(PARENTS) + AFTER, 32, generator=torch.Generator().manual_seed(0))
    prompt, drafts, later = hidden.to(DEVICE, torch.bfloat16).split([prefix, len(PARENTS), AFTER])
    for layer in loaded(random_model(config), dtype=torch.bfloat16).values():
        results = []
        for parents, tokens, accepted in ((PARENTS, drafts, path), (None, drafts[path], [*range(len(path))])):
            cache = _poisoned(layer.new_cache(pages, PAGE, torch.float8_e4m3fn, state_slots=64))
            layer(prompt, batch.extend([0], [0], [prefix]), cache)
            out = layer(tokens, step := batch.verify([0], [prefix], len(tokens), parents), cache)[accepted]
            layer.commit(step.accept([accepted]), cache)
            results.append(torch.cat([out, layer(later, batch.extend([0], [prefix + len(path)], [AFTER]), cache)]))
        # bf16 rounds by 0.4%, and the branch's attention is merged from more parts.
        assert ((results[0] - results[1]).norm(dim=1) < 0.02 * results[1].norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(("model", "index"), [("qwen4", 0), ("minimax_m3", 1), ("deepseek_v4", 1)])
def test_a_graph_follows_another_tree_and_prefix(model, index):
    layer, (batch, pages) = loaded(random_model(MODELS[model]()))[index], new_batch()
    cache, hidden = layer.new_cache(pages, PAGE, state_slots=64), torch.randn(len(PARENTS), 32).to(**ON)
    for row, prefix in enumerate(PREFIXES[:2]):
        layer(hidden[:prefix], batch.extend([row], [0], [prefix]), cache)
    step = batch.verify([0], PREFIXES[:1], len(PARENTS), [-1] * len(PARENTS))
    graph, out = capture(lambda: layer(hidden, step, cache))
    step = batch.verify([1], PREFIXES[1:2], len(PARENTS), PARENTS)
    graph.replay()
    assert torch.equal(out, layer(hidden, step, cache))


@pytest.mark.long
def test_an_accepted_entry_without_a_draft_slot_is_reported():
    layer, (batch, pages) = loaded(random_model(deepseek_v4()), indices=[1])[1], new_batch()
    cache = layer.new_cache(pages, PAGE, state_slots=16)
    step = batch.verify([0], [0], 6, [-1, 0, 1, 2, 2, 4])
    step = replace(step, draft_slots=step.draft_slots.masked_fill(torch.arange(6, device=DEVICE) == 4, -1))
    layer(torch.ones(6, 32, **ON), step, cache)
    layer.commit(step.accept([[0, 1, 2, 3]]), cache)
    check_indices(wait=True)
    with pytest.raises((ValueError, BadIndexError), match="draft_slots"):
        layer.commit(step.accept([[0, 1, 2, 4, 5]]), cache)
        check_indices(wait=True)


def test_a_long_prompt_beside_a_tree_is_refused():
    step = new_batch()[0].verify([0], [0], len(PARENTS), PARENTS)
    with pytest.raises(ValueError, match="at most 1024 new tokens"):
        trees.Paths.of(replace(step, max_seqlen_q=1025))
