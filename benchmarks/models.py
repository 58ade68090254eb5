"""Time a Llama-3-8B-shaped model with random weights in transformers, with each attention implementation."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config
import transformers
from torch import Tensor

from kernelcat.layers import register_transformers

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
PROMPTS = ["16384", "4096,3000,1900,1100,500,200"]
# PyTorch may give `sdpa` to cuDNN, which plans anew for each key length.
IMPLEMENTATIONS = ["sdpa", "sdpa-no-cudnn", "flex_attention", "kernelcat"]
WARM_STEPS = 3


class Batch:
    """Prompts padded on the left, and calls of the model on them as `generate` makes them."""

    def __init__(self, model: Any, lengths: Sequence[int], room: int) -> None:
        self.model, self.lengths, self.width = model, lengths, max(lengths)
        places = torch.arange(self.width + room, device=model.device)
        positions = places - self.width + torch.tensor(lengths, device=model.device)[:, None]
        self.mask, self.positions = (positions >= 0).long(), positions.clamp_min(0)
        self.tokens = torch.randint_like(positions, model.config.vocab_size)

    def prefill(self, implementation: str) -> float:
        self.cache = transformers.DynamicCache(config=self.model.config)
        torch.cuda.reset_peak_memory_stats()
        return self.extend(implementation, self.width)

    @torch.no_grad()
    def extend(self, implementation: str, count: int = 1) -> float:
        """Run the next tokens, and return the seconds that it took."""
        self.model.set_attn_implementation(implementation.removesuffix("-no-cudnn"))
        torch.backends.cuda.enable_cudnn_sdp(not implementation.endswith("-no-cudnn"))
        end = self.cache.get_seq_length() + count
        mask = self.mask[:, :end].clone() if min(self.lengths) < self.width else None
        tokens, positions = self.tokens[:, end - count : end], self.positions[:, end - count : end]
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.logits = self.model(tokens, mask, positions, self.cache, logits_to_keep=1).logits
        torch.cuda.synchronize()
        return time.perf_counter() - start


@dataclass
class Solo:
    """A prefill and a few decode steps, with one implementation."""

    prefill_seconds: float
    peak_bytes: int
    logits: Tensor


def solo(batch: Batch, implementation: str) -> Solo:
    seconds = batch.prefill(implementation)
    for _ in range(WARM_STEPS):
        batch.extend(implementation)
    return Solo(seconds, torch.cuda.max_memory_allocated(), batch.logits.float().cpu())


def decode_in_turns(batch: Batch, implementations: Sequence[str], steps: int) -> dict[str, float]:
    """The median time of a step. It is mostly the host's, so all share one cache and take turns, under equal noise."""
    times = [[batch.extend(name) for name in implementations] for _ in range(steps)]
    batch.cache.crop(-steps * len(implementations))
    return dict(zip(implementations, map(statistics.median, zip(*times, strict=True)), strict=True))


def compare(model: Any, implementations: Sequence[str], lengths: Sequence[int], steps: int) -> None:
    batch = Batch(model, lengths, WARM_STEPS + steps * len(implementations))
    warm, *timed = [{name: solo(batch, name) for name in implementations} for _ in range(3)]
    fresh, repeated = (decode_in_turns(batch, implementations, steps) for _ in range(2))

    print(f"\nPrompts of {', '.join(map(str, lengths))} tokens\n")
    print("| Attention | Prefill, tokens/s | Decode, tokens/s | Repeated decode | Peak, GiB | Logits differ by |")
    print("|---|--:|--:|--:|--:|--:|")
    expected = warm[implementations[0]].logits
    for name in implementations:
        prefill = sum(lengths) / min(runs[name].prefill_seconds for runs in timed)
        decode = f"{len(lengths) / fresh[name]:.1f} | {len(lengths) / repeated[name]:.1f}"
        peak, distance = timed[-1][name].peak_bytes / 2**30, (warm[name].logits - expected).norm() / expected.norm()
        print(f"| `{name}` | {prefill:,.0f} | {decode} | {peak:.3f} | {distance:.1%} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="LENGTHS", help="a batch, as its prompts' lengths with commas")
    add("--attention", action="append", choices=IMPLEMENTATIONS, help="only this one; may be repeated")
    add("--steps", type=int, default=12, help="timed decode steps for each implementation")
    add("--layers", type=int, default=32)
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA device")

    register_transformers()
    # Otherwise Inductor spends minutes compiling the sort in `flex_attention`'s block mask; PyTorch's own serves.
    torch._inductor.config.triton.persistent_reductions = False
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **LLAMA_3_8B, num_hidden_layers=options.layers)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    for batch in options.prompts:
        compare(
            model, options.attention or IMPLEMENTATIONS, [int(length) for length in batch.split(",")], options.steps
        )


if __name__ == "__main__":
    main()
