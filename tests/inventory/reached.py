"""Every kernel that a server's batches launch is also launched by a batch that `warm_up` compares. `python -m` this.

Nothing is compiled: the launchers are asked what they would launch on each card.
"""

from unittest import mock

import torch

from kernelcat import warm_up, warming
from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.kernels.triton.runtime import aot, launch
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from kernelcat.serving.warm_up import DryRun
from tests.inventory.warmed import BATCHES, MODELS, serving_calls

_OPS = {
    "llama": ("paged_attention", "attention"),
    "gpt_oss": ("paged_attention", "decode_attention_fwd"),
    "fp8": ("paged_attention",),
    "mla": ("paged_attention",),
}


def launched(calls):
    """Without the kernels that a launcher only compiles, for other lengths."""
    asked, found = [], set()

    def noting(*args, plain=launch._launch_through_triton):
        compiled = plain(*args)
        found.add((asked[-1].kernel.__name__, asked[-1].options.get("num_warps"), asked[-1].key))
        return compiled

    with aot.requesting(asked.append), mock.patch.object(launch, "_launch_through_triton", noting):
        for spec, call in calls:
            CATALOG.launcher(spec)(**call)
    return found


def check(name, card):
    dims, options, _ = MODELS[name]
    given = options | ({"sinks": torch.zeros(dims["heads"])} if "sinks" in options else {})
    with mock.patch.object(warming, "rehearse", lambda rehearsal, *_: rehearsal):
        rehearsal = warm_up(**dims, shared_kv="v_dim" in dims, ops=_OPS[name], packed=True, **given)
    rehearsal(dry := DryRun(card))
    builders = [serving_calls(dims, options, requests, "meta") for requests in BATCHES]
    served = [(CATALOG.op(op), build(op.partition(".")[2])) for op in dry.served for build in builders]
    with aot.standing_in(gpu_like(card)):
        needed = launched((CATALOG.decide(op, (), call, device=card).winner, call) for op, call in served)
        assert len(needed) > 3 and not (missed := needed - launched(dry.calls)), (name, card, missed)


if __name__ == "__main__":
    for model, sm in (("llama", "86"), ("gpt_oss", "90"), ("fp8", "90"), ("mla", "90")):
        check(model, Device.named(sm))
