"""Random workloads of real models, to show whether the tile rules hold beyond the shapes that they were tuned on."""

from __future__ import annotations

import math
import random
from typing import Any

COUNT = 20

# Query heads, KV heads and head dim on one card.
_MODELS = {
    "llama_8b": (32, 8, 128),
    "llama_70b_tp8": (8, 1, 128),
    "llama_1b": (32, 8, 64),
    "qwen2_7b": (28, 4, 128),
    "qwen2_7b_tp4": (7, 1, 128),
    "qwen2_14b": (40, 8, 128),
    "qwen2_05b": (14, 2, 64),
    "qwen3_235b_tp4": (16, 1, 128),
    "smollm2_360m": (15, 5, 64),
    "llama2_7b": (32, 32, 128),
}
_LATENT_MODELS = {"deepseek_tp8": 16, "deepseek_tp4": 32, "deepseek": 128}


def drawn(seed: int) -> dict[str, dict[str, dict[str, Any]]]:
    """Case parameters by op and name. A name ends in the batch and its tokens: cached, then new."""
    source = random.Random(seed)

    def spread(least: int, most: int) -> int:
        return round(math.exp(source.uniform(math.log(least), math.log(most))))

    def around(length: int, batch: int) -> list[int]:
        return [max(round(length * source.uniform(0.4, 1.6)), 1) for _ in range(batch)]

    decodes, extends = {}, {}
    for number in range(COUNT):
        model = source.choice(sorted(_MODELS))
        dims: dict[str, Any] = dict(zip(("heads", "kv_heads", "head_dim"), _MODELS[model], strict=True))
        if number < COUNT // 2:
            if number < 2:
                model = source.choice(sorted(_LATENT_MODELS))
                dims = {"heads": _LATENT_MODELS[model], "kv_heads": 1, "head_dim": 576, "v_dim": 512, "shared": True}
            lengths = around(spread(300, 12000), spread(1, 96))
            decodes[f"{model}_{len(lengths)}x{sum(lengths) // len(lengths)}"] = dims | {"lengths": lengths}
        else:
            # In turn: fresh prompts, short turns of a conversation, and chunks or drafts on a long prefix.
            least, most, prefix = ((200, 5000, 0), (15, 300, spread(500, 8000)), (3, 1500, spread(2000, 16000)))[
                number % 3
            ]
            batch = spread(1, 12)
            new, cached = around(spread(least, most), batch), around(prefix, batch) if prefix else [0] * batch
            name = f"{model}_{batch}x{sum(cached) // batch}+{sum(new) // batch}"
            extends[name] = dims | {"requests": list(zip(cached, new, strict=True))}
    return {"attention.decode_attention_fwd": decodes, "attention.extend_attention_fwd": extends}
