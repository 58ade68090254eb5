"""Run one attention layer under each parallel scheme, and compare it with the same layer in one process.

    torchrun --standalone --nproc-per-node 2 examples/multi_gpu.py

With a GPU for every process it uses NCCL, and otherwise gloo on the CPU.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers import Attention, DataParallel, Helix, PagedBatch, Rope, TensorParallel, Ulysses

HIDDEN, HEADS, KV_HEADS, DIM = 256, 8, 2, 64
PAGE, LONGEST, PROMPT_LENGTHS, DECODE_STEPS = 16, 64, (37, 2, 20), 3


def serve(weights: dict[str, Tensor], requests: list[Tensor], parallel: Any = None) -> tuple[Tensor, int]:
    """Prefill, then decode. Return every step's output, and the bytes of this rank's cache."""
    device, dtype, count = requests[0].device, requests[0].dtype, len(requests)
    table = get_kernel("attention.build_rope_table")({"head_dim": DIM, "rope_theta": 1e4}, length=LONGEST)
    layer = Attention(HIDDEN, HEADS, KV_HEADS, DIM, rope=Rope(table), parallel=parallel, device=device, dtype=dtype)
    layer.load_weights(weights)  # each rank keeps its own share

    # The ranks that serve the same requests build the same steps.
    slots = torch.arange(count * LONGEST, device=device).view(count, LONGEST)
    batch, cache = PagedBatch(slots, PAGE, count, count * LONGEST), layer.new_cache(slots.numel() // PAGE, PAGE)
    cached, outputs = [0] * count, []
    for counts in [[len(x) - DECODE_STEPS for x in requests], *[[1] * count] * DECODE_STEPS]:
        step = batch.extend(range(count), cached, counts)
        hidden = torch.cat([x[start : start + n] for x, start, n in zip(requests, cached, counts, strict=True)])
        # A whole model splits once before its first layer, and gathers once after its last.
        outputs.append(layer.parallel.gather(layer(layer.parallel.split(hidden), step, cache), len(hidden)))
        cached = [start + n for start, n in zip(cached, counts, strict=True)]
    return torch.cat(outputs), 2 * cache.k.nbytes


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(__doc__)
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dtype, tolerance = (torch.bfloat16, 2e-2) if on_gpus else (torch.float32, 1e-5)
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

    def prompts(seed: int) -> list[Tensor]:
        torch.manual_seed(seed)
        return [torch.randn(length + DECODE_STEPS, HIDDEN).to(device, dtype) for length in PROMPT_LENGTHS]

    torch.manual_seed(0)
    kv = KV_HEADS * DIM, HIDDEN
    shapes = {"q_proj": (HEADS * DIM, HIDDEN), "k_proj": kv, "v_proj": kv, "o_proj": (HIDDEN, HEADS * DIM)}
    weights = {f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    schemes = {
        "tensor parallel": TensorParallel(),
        "data parallel": DataParallel(),
        "Helix": Helix(),
        "Helix, data parallel": Helix(data_parallel=True),
        "Ulysses": Ulysses(),
    }
    errors = []
    for name, scheme in schemes.items():
        requests = prompts(1 + dist.get_rank() if isinstance(scheme, DataParallel) else 1)
        (got, size), (want, whole) = serve(weights, requests, scheme), serve(weights, requests)
        error = ((got - want).norm() / want.norm()).float().nan_to_num(torch.inf)
        dist.all_reduce(error, dist.ReduceOp.MAX)
        errors.append(float(error))
        if dist.get_rank() == 0:
            print(f"{name:22} relative error {errors[-1]:.1e}, {size / whole:4.0%} of a request's cache on a rank")
    dist.destroy_process_group()
    return int(max(errors) > tolerance)


if __name__ == "__main__":
    sys.exit(main())
