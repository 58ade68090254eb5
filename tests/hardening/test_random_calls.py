"""Random shapes, strides, index dtypes and mixes of options, against the float64 reference."""

import itertools

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from kernelcat import get_kernel
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.verification.compare import TOLERANCES, difference
from kernelcat.verification.verify import tensors_of
from tests.hardening.calls import accepts, declared, mapped, specs_for, verified
from tests.hardening.seeded import seeded
from tests.support import DEVICE, case

# Around the edges of pages and tiles.
LENGTHS = st.one_of(st.integers(0, 70), st.sampled_from([1, 15, 16, 17, 63, 64, 65, 129]))
NEW = st.one_of(st.integers(0, 4), st.integers(1, 35))
FLOATS = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
TOKENS = st.integers(0, 40)


def one(*values):
    return st.sampled_from(values)


def batch(request):
    return st.lists(request, min_size=1, max_size=3)


def some(**options):
    return st.fixed_dictionaries({}, optional=options)


def every(**options):
    return st.fixed_dictionaries(options)


HEADS = st.builds(lambda kv, group: {"kv_heads": kv, "heads": kv * group}, one(1, 2), one(1, 2, 3, 7, 20))
DIMS = st.one_of(every(head_dim=one(64, 128)), every(head_dim=one(8, 24, 72, 96, 192), v_dim=one(16, 40, 128)))
FORMATS = st.one_of(every(dtype=FLOATS), every(kv_dtype=one(torch.float8_e4m3fn, torch.float8_e5m2)))
SCALES = {"k_scale": one(0.5, 1.3), "v_scale": one(0.25, 3.0), "logit_cap": one(1.5, 30.0), "sm_scale": one(0.1, -0.2)}
SCORES = some(**SCALES, xai_temperature_len=one(8, 50), sinks=one(True), bias=one(True))
PAGED_OPTIONS = some(
    **SCALES,
    causal=one(False),
    window_left=st.integers(0, 70),
    chunk_size=st.integers(1, 70),
    logn_length=one(8),
    return_lse=one(True),
    spare_rows=one(2),
    uses=st.sets(one("sinks", "alibi", "relative_buckets", "custom_mask", "tree_mask", "out"), max_size=3).map(sorted),
)
WITH_NEW = every(requests=batch(st.builds(lambda cached, new: (cached + new, new), LENGTHS, NEW)))
LAYOUTS = one("NHD", "HND")

PARAMETERS = {
    "decode_attention_fwd": (HEADS, DIMS, FORMATS, SCORES, every(lengths=batch(LENGTHS), splits=one(1, 3, 8))),
    "extend_attention_fwd": (
        *(HEADS, DIMS, FORMATS, SCORES),
        every(requests=batch(st.tuples(LENGTHS, NEW))),
        some(is_causal=one(False), sliding_window_size=st.integers(1, 70), mask=one(True), lse=one(True)),
    ),
    "context_attention_fwd": (
        *(HEADS, DIMS),
        every(lengths=batch(NEW), dtype=FLOATS, gap=one(0, 3), is_causal=st.booleans()),
    ),
    "paged_attention": (HEADS, DIMS, FORMATS, PAGED_OPTIONS, WITH_NEW, every(page=one(1, 5, 16), kv_layout=LAYOUTS)),
    "attention": (HEADS, DIMS, FORMATS, PAGED_OPTIONS, WITH_NEW, every(form=one("packed", "padded"), layout=LAYOUTS)),
    "write_paged_kv": (
        *(HEADS, DIMS, FORMATS),
        every(tokens=TOKENS, page_size=one(1, 5, 16), kv_layout=LAYOUTS, packed=st.booleans()),
    ),
    "move_paged_kv": (
        DIMS,
        every(moves=st.integers(1, 20).map(lambda pairs: 2 * pairs), overlapping=st.booleans(), dtype=FLOATS),
        every(page_size=one(1, 5, 16), kv_layout=LAYOUTS, whole_pages=st.booleans(), layers=one((), (2,))),
    ),
    "apply_rope": (HEADS, every(tokens=TOKENS, head_dim=one(2, 24, 64, 80), dtype=FLOATS, inplace=st.booleans())),
    "merge_states": (every(parts=st.integers(1, 9), tokens=TOKENS, heads=one(1, 3), head_dim=st.integers(1, 600)),),
}


def with_other_index_dtypes(spec, flips):
    """For `verify`: give some of the index tensors that the call only reads the other width."""
    op = declared(spec)[0]

    def run(kernel, call):
        indices = {path: t for path, t in tensors_of(op, call).items() if t.dtype in INDICES and path not in op.writes}
        others = {path: t.to(INDICES[t.dtype == torch.int32]) for path, t in indices.items()}
        for path, flip in zip(others, itertools.cycle(flips), strict=False):
            if flip and accepts(spec, call, {path: others[path]}):
                call = mapped(op, call, {path: others[path]}.get)
        return kernel(**call)

    return run


def runnable(op):
    """On the CPU, kernels for one generation of GPUs can never run."""
    specs = specs_for(op)
    return specs if DEVICE == "cuda" else [s for s in specs if any(c.max_sm is None for c in s.capabilities)]


@pytest.mark.long
@pytest.mark.parametrize("op", PARAMETERS)
@seeded(8)
@given(data=st.data())
def test_a_random_call_matches_the_reference(op, data):
    spec = data.draw(st.sampled_from([spec.label for spec in runnable(op)]).map({s.label: s for s in runnable(op)}.get))
    parts = data.draw(st.tuples(*PARAMETERS[op], every(strided=st.booleans())))
    flips = data.draw(st.lists(st.booleans(), min_size=4, max_size=4))
    parameters = {name: value for part in parts for name, value in part.items()}
    outcome = verified(spec, parameters, with_other_index_dtypes(spec, flips))
    assume(not isinstance(outcome, str))
    assert outcome == []


@pytest.mark.long
@seeded(8)
@given(
    heads=HEADS,
    queries=st.integers(1, 9),
    pieces=st.lists(LENGTHS, min_size=2, max_size=4),
    options=some(logit_cap=one(1.5), uses=one(["sinks"])),
    pairwise=st.booleans(),
)
def test_splitting_the_keys_and_merging_equals_one_pass(heads, queries, pieces, options, pairwise):
    attention, merge_two, merge_all = (
        get_kernel(f"attention.{op}", "triton") for op in ("attention", "merge_state_triton", "merge_states")
    )
    call = case("attention", "single", requests=[(sum(pieces), queries)], dtype=torch.float32, **heads, **options)
    call |= {"causal": False, "return_lse": True}
    keys, values = (call[name].split(pieces, dim=1) for name in "kv")
    # A sink counts once, so it goes with the first part.
    sinks = [call.get("sinks")] + [None] * (len(pieces) - 1)
    parts = [attention(**call | {"k": k, "v": v, "sinks": s}) for k, v, s in zip(keys, values, sinks, strict=True)]
    merged = parts[0]
    if pairwise:
        for part in parts[1:]:
            merged = merge_two(*merged, *part)
    else:
        merged = merge_all(*map(torch.stack, zip(*parts, strict=True)))
    for got, want in zip(merged, attention(**call), strict=True):
        assert difference(got, want, TOLERANCES[torch.float32]) is None
