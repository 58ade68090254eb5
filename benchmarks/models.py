"""Time a Llama-3-8B-shaped model with random weights in transformers, with each attention implementation."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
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


@dataclass
class Pass:
    """One prefill and the decode steps after it. Times are in seconds."""

    prefill: float
    steps: list[float]
    peak_bytes: int
    logits: Tensor

    @property
    def step(self) -> float:
        return statistics.median(self.steps[WARM_STEPS:])


def _timed(run: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = run(*args)
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


@torch.no_grad()
def run_pass(model: Any, implementation: str, lengths: Sequence[int], steps: int) -> Pass:
    """Call the model as `generate` does, on prompts padded on the left. The tokens are the same in every pass."""
    model.set_attn_implementation(implementation.removesuffix("-no-cudnn"))
    torch.backends.cuda.enable_cudnn_sdp(not implementation.endswith("-no-cudnn"))
    width, random = max(lengths), torch.Generator(model.device).manual_seed(0)
    places = torch.arange(width + steps, device=model.device)
    positions = places - width + torch.tensor(lengths, device=model.device)[:, None]
    mask, positions = (positions >= 0).long(), positions.clamp_min(0)
    tokens = torch.randint(model.config.vocab_size, (len(lengths), width), generator=random, device=model.device)
    cache = transformers.DynamicCache(config=model.config)

    def forward(start: int, end: int) -> Tensor:
        padding = mask[:, :end] if min(lengths) < width else None
        new = tokens[:, : end - start]
        return model(new, padding, positions[:, start:end], cache, logits_to_keep=1).logits

    torch.cuda.reset_peak_memory_stats()
    prefill, logits = _timed(forward, 0, width)
    times = [_timed(forward, place, place + 1)[0] for place in range(width, width + steps)]
    return Pass(prefill, times, torch.cuda.max_memory_allocated(), logits.float().cpu())


def compare(model: Any, implementations: Sequence[str], lengths: Sequence[int], steps: int) -> None:
    """The implementations take turns: a pass to compile, one at key lengths that are new, and one that repeats it."""
    passes: dict[str, list[Pass]] = {name: [] for name in implementations}
    for count in (WARM_STEPS, WARM_STEPS + steps, WARM_STEPS + steps):
        for name in implementations:
            passes[name].append(run_pass(model, name, lengths, count))

    print(f"\nPrompts of {', '.join(map(str, lengths))} tokens\n")
    print("| Attention | Prefill, tokens/s | Decode, tokens/s | Repeated decode | Peak, GiB | Logits differ by |")
    print("|---|--:|--:|--:|--:|--:|")
    expected = passes[implementations[0]][0].logits
    for name, (_, fresh, repeated) in passes.items():
        prefill = sum(lengths) / min(fresh.prefill, repeated.prefill)
        decode = " | ".join(f"{len(lengths) / each.step:.1f}" for each in (fresh, repeated))
        peak, distance = repeated.peak_bytes / 2**30, (fresh.logits - expected).norm() / expected.norm()
        print(f"| `{name}` | {prefill:,.0f} | {decode} | {peak:.3f} | {distance:.1%} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="LENGTHS", help="a batch, as its prompts' lengths with commas")
    add("--attention", action="append", choices=IMPLEMENTATIONS, help="only this one; may be repeated")
    add("--steps", type=int, default=12, help="timed decode steps in a pass")
    add("--layers", type=int, default=32)
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA device")

    register_transformers()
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
