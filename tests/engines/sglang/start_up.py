"""Scenarios that end before a model is loaded, or at its first call."""

import json
import sys
import tempfile
from pathlib import Path

import sglang
import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.plugins import load_plugins

from benchmarks.serving.drivers.sglang_engine import resolve
from benchmarks.serving.models import LLAMA


def settle(config, flags):
    """What the launcher settles on, or its refusal."""
    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "config.json").write_text(json.dumps(config))
    flags += f" --speculative-draft-model-path {folder}" * ("STANDALONE" in flags)
    try:
        settings = resolving_view(resolve(["--model-path", str(folder), *flags.split()]))
    except (ValueError, RuntimeError) as error:
        return str(error)
    return settings.attention_backend, settings.speculative_draft_attention_backend


def settle_each(cases):
    return {name: settle(config, f"--attention-backend kernelcat {flags}") for name, (config, flags) in cases.items()}


def settle_on_version(version):
    sglang.__version__ = version
    return [settle(LLAMA.config(), f"--attention-backend {name}") for name in ("triton", "kernelcat")]


def start_without_asking():
    """What a scheduler's process, which resolves no flags, knows of the backend. And what a launcher then imports."""
    load_plugins()
    registered = "kernelcat" in ATTENTION_BACKENDS
    return registered, settle(LLAMA.config(), ""), [name for name in sys.modules if name.split(".")[0] == "kernelcat"]


def pass_keywords():
    """How the backend takes keywords that Llama never passes: MLA's split queries and keys, and an unknown one."""
    from tests.engines.sglang.scenarios import NO_GRAPHS, start, worst_error, write

    oracle = write(LLAMA)
    engine = start(NO_GRAPHS)
    backend, prompts = engine.runner.attn_backend, [list(range(3, 20))]
    forward, more = backend.forward, {"score_mod": None}

    def split(q, k, v, layer, batch, save):
        q, q_rope = q.unflatten(1, (layer.tp_q_head_num, -1)).chunk(2, -1)
        k, k_rope = (2 * k).chunk(2, -1)
        layer.scaling = 0.5 * layer.head_dim**-0.5  # as late as SGLang's wrapper of transformers sets it
        out, lse = forward(q, k, v, layer, batch, save, q_rope=q_rope, k_rope=k_rope, return_lse=True, **more)
        assert lse.shape == q.shape[:2]
        return out

    backend.forward = split
    error = worst_error(oracle, prompts, engine.generate(prompts, 3))
    more["rel_bias"] = torch.zeros(1)
    try:
        engine.generate(prompts, 1)
    except ValueError as refusal:
        return error, str(refusal)
    return error, None
