"""What every rank of a group checks: each scheme against the answer of one process."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from kernelcat.layers import Attention, DataParallel, Helix, QKNorm, TensorParallel, Ulysses
from tests.layers.graphs import compiles_once
from tests.layers.serving import (
    DEVICE,
    DIM,
    HEADS,
    HIDDEN,
    ON,
    PAGE,
    adapter,
    assert_same,
    checkpoint,
    latent,
    paged,
    prompts,
    randn,
    rope,
    serve,
    standard,
)


@functools.cache
def grid():
    """This rank's row and column, of two ranks each, in a grid of four."""
    return [dist.new_subgroups_by_enumeration(groups)[0] for groups in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]


SCHEMES = {
    "tensor": TensorParallel,
    "helix": Helix,
    "helix_data": lambda: Helix(data_parallel=True),
    "ulysses": Ulysses,
}
GRID_SCHEMES = {
    "helix_tensor": lambda: Helix(*grid()),
    "helix_data_tensor": lambda: Helix(*grid(), data_parallel=True),
    "ulysses_tensor": lambda: Ulysses(*grid()),
}


def loaded(parallel=None, kv_heads=2):
    """With sinks, biases and adapters, all of which must count once."""
    parts = {"rope": rope(), "qk_norm": QKNorm(), "output_gate": True, "sinks": True}
    layer, weights = standard(kv_heads, biased=True, parallel=parallel, **parts)
    layer.reserve_adapters(2, 4)
    layer.load_adapter(1, adapter(weights, ["q_proj", "k_proj", "v_proj", "o_proj"], 4, seed=40), scaling=0.5)
    return layer


def normed_across_heads(parallel=None):
    """With two KV heads, four ranks keep copies of them. The gate has a projection of its own."""
    shapes = {"q_proj": (HEADS * DIM, HIDDEN), "k_proj": (2 * DIM, HIDDEN), "v_proj": (2 * DIM, HIDDEN)}
    shapes |= {"o_proj": (HIDDEN, HEADS * DIM), "g_proj": (HEADS, HIDDEN)}
    norm = QKNorm(across_heads=True)
    layer = Attention(HIDDEN, HEADS, 2, DIM, qk_norm=norm, output_gate="head", parallel=parallel, **ON)
    layer.load_weights(checkpoint(shapes, vectors={"q_norm.weight": HEADS * DIM, "k_norm.weight": 2 * DIM}))
    return layer


class Fp8Linear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, stored):
        assert stored.dtype == torch.float8_e4m3fn
        return stored.to(self.weight.dtype) @ self.weight.T


def quantised(parallel=None):
    layer = standard(parallel=parallel)[0]
    layer.o_proj = Fp8Linear(layer.o_proj.weight)
    layer.quantize_output(torch.float8_e4m3fn)
    return layer


DISTANCES = torch.tensor([0, -1, 3, 4], device=DEVICE)


def strided_keys(call):
    return call.run_on(call.step.positions[:, None] - DISTANCES)


ADAPTERS = {"adapters": torch.tensor([1, -1, 1, -1], device=DEVICE), "padding": 1}
LAYERS = {
    "two_kv_heads": (loaded, ADAPTERS),
    "one_kv_head": (functools.partial(loaded, kv_heads=1), ADAPTERS),
    "eight_kv_heads": (lambda parallel: standard(HEADS, parallel=parallel)[0], {}),
    "latent": (lambda parallel: latent(parallel=parallel, sinks=randn(HEADS))[0], {}),
    "normed_across_heads": (normed_across_heads, {}),
    "fp8_output": (quantised, {}),
    "full_mask": (lambda parallel: standard(causal=False, parallel=parallel)[0], {}),
    "listed_keys": (lambda parallel: standard(hook=strided_keys, sinks=True, parallel=parallel)[0], {}),
}


def on_all_tokens(layer):
    def call(hidden, step, cache, **arguments):
        return layer.parallel.gather(layer(layer.parallel.split(hidden), step, cache, **arguments), len(hidden))

    return call


@functools.cache
def alone(kind):
    make, arguments = LAYERS[kind]
    return serve(make(None), prompts(), **arguments)


def matches_one_process(scheme, kind):
    make, arguments = LAYERS[kind]
    layer = make(scheme())
    assert_same(serve(layer, prompts(), call=on_all_tokens(layer), **arguments), alone(kind))


def options_by_head(scheme):
    """Each rank must find its own heads' rows."""
    options = {"alibi_slopes": randn(HEADS).abs(), "relative_bias": randn(HEADS, 8), "relative_max_distance": 9}
    layer, whole = (standard(window_left=4, parallel=p, **options)[0] for p in (scheme(), None))
    mask = randn(1, HEADS, 7, 14) > -0.5
    got = serve(layer, prompts(), call=on_all_tokens(layer), custom_mask=mask)
    assert_same(got, serve(whole, prompts(), custom_mask=mask))


def sum_left_to_the_caller(scheme):
    layer = loaded(scheme())

    def call(hidden, step, cache, **arguments):
        term = layer(layer.parallel.split(hidden), step, cache, reduce=False, **arguments)
        dist.all_reduce(term)
        return term

    assert_same(serve(layer, prompts(), call=call, **ADAPTERS), alone("two_kv_heads"))


def data_parallel(groups):
    """Replicas serve different requests, one of them none, and share an MLP that is sharded over them."""
    scheme, rank, size = DataParallel(*groups), dist.get_rank(groups[0]), dist.get_world_size(groups[0])
    counts = [[7, 3, 0, 5], [1, 0, 1, 1]]
    schedule, inputs = [[each[rank]] for each in counts], prompts([8], seed=rank)
    [got] = serve(loaded(scheme), inputs, schedule)
    assert_same([got], serve(loaded(), inputs, schedule))

    totals, mlp = [sum(each) for each in zip(*counts, strict=True)][:size], randn(HIDDEN, HIDDEN)
    everyone = scheme.all_gather(got, totals)
    assert_same(scheme.reduce_scatter(everyone[:, rank::size] @ mlp[rank::size], totals), got @ mlp)


def chosen_token_counts(scheme):
    layer, x = loaded(scheme()), prompts([9])[0]
    counts = [9, 0] if dist.get_world_size() == 2 else [1, 0, 6, 2]
    batch, cache = paged(layer)
    own = layer.parallel.split(x, counts)
    out = layer(own, batch.extend([0], [0], [9]), cache, token_counts=counts)
    assert len(out) == counts[dist.get_rank()]
    assert_same(layer.parallel.gather(out, counts), loaded()(x))
    if isinstance(layer.parallel, Ulysses):
        assert_same(layer(own, token_counts=counts), out)


def branches_of_a_draft(scheme):
    layer = standard(rope=rope(), parallel=scheme())[0]
    (batch, cache), call = paged(layer), on_all_tokens(layer)
    prompt, drafts = prompts([7, 3])
    call(prompt, batch.extend([1], [0], [7]), cache)
    layer.fork(batch.fork_moves([1], [7], 2, 3), cache)
    whole = standard(rope=rope())[0]
    wanted = torch.stack([whole(torch.cat([prompt, token[None]]))[-1] for token in drafts])
    assert_same(call(drafts, batch.draft([1], [7], 0, 2, 3), cache), wanted)


def known_means(sinks):
    """q = 0 and V[j] = j, one token a step: the mean of the positions so far, with one more zero for a sink."""
    rank, size = dist.get_rank(), dist.get_world_size()
    layer = Attention(HIDDEN, HEADS, 1, DIM, sinks=sinks, parallel=Helix(), **ON)
    shapes = {"q_proj": (HEADS * DIM, HIDDEN), "k_proj": (DIM, HIDDEN), "v_proj": (DIM, HIDDEN)}
    weights = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    weights["v_proj.weight"][:, 0] = 1
    layer.load_weights(weights | {"o_proj.weight": torch.full((HIDDEN, HEADS * DIM), 1 / (HEADS * DIM))})
    batch, cache = paged(layer)
    assert cache.v.shape[1] == PAGE // size
    for p in range(5):
        out = layer(torch.full((1, HIDDEN), p, **ON), batch.decode([0], [p]), cache)
        assert_same(out, torch.full_like(out, sum(range(p + 1)) / (p + 1 + (sinks is not None))))
    held = cache.v[..., 0, 0].flatten()
    assert sorted(held[~held.isnan()].tolist()) == list(range(rank, 5, size))


def refusals():
    x, layer, ulysses = prompts([3])[0], standard(parallel=Helix())[0], standard(parallel=Ulysses())[0]
    batch, cache = paged(layer)
    step, mask = batch.extend([0], [0], [3]), torch.ones(1, 1, 3, 3, dtype=torch.bool, device=DEVICE)
    for message, call in {
        "window_left: cannot be honoured under Helix": lambda: standard(parallel=Helix(), window_left=0),
        "chunk_size: cannot": lambda: standard(parallel=Helix(), chunk_size=4),
        "alibi_slopes: cannot": lambda: standard(parallel=Helix(), alibi_slopes=randn(HEADS)),
        "custom_mask: cannot": lambda: layer(x, step, cache, custom_mask=mask),
        "tree_mask: cannot": lambda: layer(x, batch.verify([0], [0], 3, [-1, 0, 0]), cache),
        "expected both under Helix": lambda: layer(x),
        "page_size: expected a positive multiple": lambda: layer.new_cache(4, 5),
        "num_heads: expected a multiple of": lambda: Attention(HIDDEN, 3, parallel=TensorParallel()),
        "num_kv_heads: expected a multiple or a divisor": lambda: Attention(HIDDEN, 12, 3, parallel=Ulysses()),
        "head_step of 0": lambda: standard(parallel=TensorParallel(), block_sparse=(2, 1, 3, 1)),
        "only this rank in common": lambda: Helix(None, dist.group.WORLD),
        "expected its share": lambda: ulysses(x, step, paged(ulysses)[1]),
        "since there is no step": lambda: ulysses(x),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.k.isnan().all()


def scenarios(size):
    schemes = SCHEMES | (GRID_SCHEMES if size == 4 else {})
    found = {
        f"{name}-{kind}": functools.partial(matches_one_process, scheme, kind)
        for (name, scheme), kind in itertools.product(schemes.items(), LAYERS)
        if name in SCHEMES or kind in ("two_kv_heads", "eight_kv_heads", "latent")
    }
    for check, names in {
        options_by_head: ("tensor", "ulysses", "ulysses_tensor"),
        sum_left_to_the_caller: ("tensor", "helix", "helix_data", "helix_tensor"),
        branches_of_a_draft: ("helix", "ulysses"),
        chosen_token_counts: ("helix_data", "ulysses"),
    }.items():
        found |= {f"{n}-{check.__name__}": functools.partial(check, schemes[n]) for n in names if n in schemes}
    found["data"] = lambda: data_parallel([None])
    if size == 4:
        found["data_tensor"] = lambda: data_parallel(grid())
    found["helix-ranks_without_keys"] = lambda: known_means(None)
    found["helix-a_sink_counts_once"] = lambda: known_means(torch.zeros(HEADS))
    if size == 2:
        names, backend = (SCHEMES, "aot_eager") if DEVICE == "cuda" else (["helix_data"], "eager")
        for name in names:
            found[f"{name}-compiled"] = lambda name=name: compiles_once(loaded(SCHEMES[name]()), backend)
    return found | {"refusals": refusals}
