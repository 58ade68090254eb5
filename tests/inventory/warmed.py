"""After a warm-up, batches of any size and lengths ask for no other kernel. `python -m` this with a model's name.

Without a GPU nothing is compiled: the kernels that the launchers ask for on an sm90 card are compared.
"""

import contextlib
import sys
from unittest import mock

import torch
import triton

from kernelcat import get_kernel, warm_up
from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.kernels.triton.runtime import aot
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from kernelcat.serving.warm_up import DryRun
from tests.support import DEVICE, case

_PAGED = ("paged_attention", "write_paged_kv")
_ALL = (*_PAGED, "attention", "decode_attention_fwd", "extend_attention_fwd", "context_attention_fwd")
MODELS = {
    "llama": ({"heads": 32, "kv_heads": 8, "head_dim": 128}, {}, _ALL),
    "gpt_oss": ({"heads": 16, "kv_heads": 2, "head_dim": 64}, {"window_left": 127, "sinks": True}, _ALL),
    "fp8": (
        {"heads": 8, "kv_heads": 2, "head_dim": 128, "kv_dtype": torch.float8_e4m3fn},
        {"k_scale": 0.5, "v_scale": 2.0},
        (*_PAGED, "decode_attention_fwd", "extend_attention_fwd"),
    ),
    "mla": (
        {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_dim": 512},
        {},
        ("paged_attention", "decode_attention_fwd"),
    ),
}
BATCHES = [
    [(1, 1)],
    [(16, 1)] * 16,
    [(17, 1)] * 3,
    [(1000, 1), (0, 0), (5, 5)],
    [(40000, 1)],
    [(3, 1)] * 1001,
    [(700, 1)] * 256,
    [(4100, 4)] * 32,
    [(32, 16)] * 16,
    [(2048, 2048)],
    [(9000, 64)],
    [(300, 1)] * 7 + [(1500, 513)],
]
"""Each request's length and new tokens."""


def serving_calls(dims, options, requests, device):
    """Built by the ops' own cases, which share no code with the warm-up."""
    shared, lengths, new = "v_dim" in dims, [length for length, _ in requests], [n for _, n in requests]
    scales = {name: value for name, value in options.items() if name.endswith("_scale")}
    plain = {name: value for name, value in dims.items() if name != "kv_dtype"}
    paged = {**options, "sinks": None, "uses": ["sinks"] * ("sinks" in options)}
    slotted = {**dims, **scales, "shared": shared, "sinks": "sinks" in options}
    window = {"sliding_window_size": options.get("window_left", -1)}
    parameters = {
        "paged_attention": {**dims, **paged, "shared": shared, "requests": requests, "spare_rows": 0},
        "write_paged_kv": {**dims, **scales, "tokens": sum(new), "rotary_dim": 0},
        "attention": {**plain, **paged, "requests": requests, "spare_rows": 0},
        "decode_attention_fwd": {**slotted, "lengths": lengths},
        "extend_attention_fwd": {**slotted, **window, "requests": [(length - n, n) for length, n in requests]},
        "context_attention_fwd": {**plain, "lengths": new},
    }

    def build(op):
        call = case(op, device=device, **parameters[op])
        return call | {name: call[name].long() for name in ("kv_indices", "slots") if name in call}

    return build


def dry_run(op, call):
    card, keys = Device.named("90"), set()
    spec = CATALOG.decide(CATALOG.op(op), (), call, device=card).winner
    if spec.backend == "triton":
        with aot.requesting(lambda request: keys.add((request.key, request.kernel.__name__))):
            CATALOG.launcher(spec)(**call)
    return keys


def check(name):
    dims, options, ops = MODELS[name]
    given = options | ({"sinks": torch.zeros(dims["heads"])} if "sinks" in options else {})
    compiled, calls = [], []
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)

    def noting(stage, op, call, plain=DryRun.check):
        calls.append((op, call))
        plain(stage, op, call)

    with mock.patch.object(DryRun, "check", noting):
        served = warm_up(**dims, shared_kv="v_dim" in dims, ops=ops, **given)
    with aot.standing_in(gpu_like(Device.named("90"))) if DEVICE == "cpu" else contextlib.nullcontext():
        warm = set().union(*(dry_run(op.name, call) for op, call in calls)) if DEVICE == "cpu" else set(compiled)
        assert warm
        compiled.clear()
        for requests in BATCHES:
            build = serving_calls(dims, options, requests, "meta" if DEVICE == "cpu" else DEVICE)
            for op in served:
                call = build(op.partition(".")[2])
                if DEVICE == "cpu":
                    compiled += dry_run(op, call) - warm
                else:
                    get_kernel(op)(**call)
                assert not compiled, (name, op, requests[0], len(requests), compiled)


if __name__ == "__main__":
    for model in sys.argv[1:]:
        check(model)
