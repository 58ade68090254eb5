"""What the tests run inside SGLang. The oracle is transformers, on the same checkpoint."""

from pathlib import Path

import torch
import transformers

from benchmarks.serving.driver import Launch, Setup
from benchmarks.serving.drivers import sglang as driver
from benchmarks.serving.judgement import distance
from benchmarks.serving.weights import write_model
from benchmarks.serving.workload import TINY_PROBE


def start(model, flags="", dtype="float32", folder=None):
    """In float32, where a wrong key shows far above the rounding."""
    model = model.changed(torch_dtype=dtype)
    folder = folder or write_model(model, Path("model").absolute(), tiny=True)
    setup = Setup("kernelcat", model, {"flags": f"--dtype {dtype} {flags}"})
    return driver.start(Launch(setup, folder, Path.cwd(), TINY_PROBE.limits, timed=False, tiny=True))


def load_oracle(kind=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.from_pretrained("model")
    vars(config).pop("quantization_config", None)
    return kind.from_pretrained("model", config=config, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def worst_error(oracle, prompts, generations):
    errors = []
    for prompt, (tokens, logits) in zip(prompts, generations, strict=True):
        expected = oracle(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        errors.append(distance(logits, expected).worst_row)
    return torch.tensor(errors).max().item()


def probe(engine, new_tokens=TINY_PROBE.new_tokens):
    """A batch of uneven prompts in chunks, and one whose prefix is cached."""
    oracle, batches = load_oracle(), TINY_PROBE.batches(engine.runner.model_config.vocab_size)
    generations = [generation for batch in batches for generation in engine.generate(batch, new_tokens)]
    return {
        "error": worst_error(oracle, [prompt for batch in batches for prompt in batch], generations),
        **engine.facts(),
    }


def serve(model, flags="", dtype="float32"):
    return probe(start(model, flags, dtype))


def pin_to_triton():
    """The backend's handles, on kernelcat's real kernels in Triton's interpreter."""
    from kernelcat import get_kernel
    from kernelcat.engines.sglang import layers, steps, warming

    for module in (layers, steps, warming):
        for name in ("attention", "paged_attention", "write_paged_kv", "fill_block_tables", "pack_tree_mask"):
            if hasattr(module, name):
                setattr(module, name, get_kernel(f"attention.{name}", "triton"))
    # It chooses kernels for a GPU, and the interpreter has nothing to compile.
    warming.warm_up = lambda *args, **kwargs: None
