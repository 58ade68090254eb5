"""Answer several prompts with a Llama-style model whose attention runs on kernelcat."""

from __future__ import annotations

import argparse
import copy
import os
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import Any

import torch
from engine import Engine, Request, shared_length
from paged_engine import PagedEngine
from rich.console import Console
from torch import Tensor

from kernelcat import KernelBackend, NoKernelError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are a helpful assistant. Answer each question in one or two short sentences, in plain English, "
    "and say so if you do not know the answer."
)
PROMPTS = (
    "What is the capital of France?",
    "Why is the sky blue during the day?",
    "I am packing for a week of walking in the mountains in late autumn, and the forecast says that it will be cold "
    "and wet on most days. What is the most important piece of clothing to bring?",
    "Name three planets of the solar system, starting with the one that is closest to the Sun.",
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT", help="by default, four of different lengths")
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--layers", type=positive, metavar="N", help="keep only the first N layers")
    add("--random-weights", action="store_true", help="load only the model's config and tokenizer")
    add("--backend", choices=list(map(str, KernelBackend)), help="pin one; without a GPU, triton is interpreted")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--max-new-tokens", type=positive, default=40, metavar="N", help="default: %(default)s")
    add("--chunk", type=positive, default=32, metavar="N", help="tokens in a prefill step (default: %(default)s)")
    add("--paged", action="store_true", help="run on page tables and paged_attention, not on slot lists")
    add("--compare", action="store_true", help="check the logits against eager attention; sharpest in float32")
    return parser.parse_args(arguments)


def load(options: argparse.Namespace) -> tuple[Any, Any]:
    """The model, on the GPU if there is one, and its tokenizer."""
    on_gpu = torch.cuda.is_available()
    if options.backend == "triton" and not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    import transformers  # it may import Triton, which reads that variable once

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(options.model)
    if config.model_type != "llama":
        raise ValueError(f"it is a {config.model_type} model, and this example runs llama models")
    config.num_hidden_layers = min(options.layers or config.num_hidden_layers, config.num_hidden_layers)
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    settings, device = {"dtype": dtype, "attn_implementation": "eager"}, torch.device("cuda" if on_gpu else "cpu")
    factory: Any = transformers.AutoModelForCausalLM
    if options.random_weights:
        torch.manual_seed(0)
        with device:
            model = factory.from_config(config, **settings)
    else:
        model = factory.from_pretrained(options.model, config=config, **settings).to(device)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(options.model)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{SYSTEM}\n\nQuestion: {prompt}\nAnswer:")
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


@torch.inference_mode()
def eager_logits(model: Any, requests: Sequence[Request]) -> Tensor:
    """transformers' logits for every generated token, given the same tokens before it."""
    passes = (
        model(torch.tensor([r.tokens[:-1]], device=model.device), logits_to_keep=len(r.logits), use_cache=False)
        for r in requests
    )
    return torch.cat([output.logits[0] for output in passes])


def compare(model: Any, requests: Sequence[Request]) -> bool:
    """Whether our logits are about as close to float32 eager attention as eager attention in our dtype is."""
    eager = eager_logits(model, requests)
    precise = eager if model.dtype == torch.float32 else eager_logits(copy.deepcopy(model).float(), requests)

    def error(logits: Tensor) -> float:
        return float(((logits - precise).norm(dim=-1) / precise.norm(dim=-1).clamp_min(1e-30)).max())

    ours = error(torch.stack([row for request in requests for row in request.logits]))
    allowed = max(3 * error(eager), 1e-4)
    print(f"\nLargest relative error in the logits of {len(eager)} tokens, against float32 eager attention:")
    print(f"  kernelcat {ours:.1e}, allowed {allowed:.1e}: {'match' if ours <= allowed else 'MISMATCH'}")
    if precise is not eager:
        print(f"  eager attention in {str(model.dtype).removeprefix('torch.')} {error(eager):.1e}")
    return ours <= allowed


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    print(f"Loading {options.model}", file=sys.stderr)
    try:
        model, tokenizer = load(options)
    except ModuleNotFoundError as error:
        sys.exit(f'{error}; in the checkout, run: pip install ".[examples]"')
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {str(error).splitlines()[0]}")
    prompts = [encode(tokenizer, prompt) for prompt in options.prompts]
    if (longest := max(map(len, prompts)) + options.max_new_tokens) > model.config.max_position_embeddings:
        sys.exit(f"A prompt and its answer take {longest} tokens; the model has {model.config.max_position_embeddings}")

    engine = (PagedEngine if options.paged else Engine)(model, options.chunk, options.backend)
    start = time.perf_counter()
    try:
        with Console(stderr=True).status("Prefilling") as status:
            requests = engine.generate(
                prompts, options.max_new_tokens, [tokenizer.eos_token_id], lambda n: status.update(f"Token {n}")
            )
    except NoKernelError as error:
        sys.exit(str(error))
    seconds = time.perf_counter() - start

    for prompt, request in zip(options.prompts, requests, strict=True):
        print(textwrap.fill(prompt, 80, initial_indent="> ", subsequent_indent="> "))
        print(textwrap.fill(tokenizer.decode(request.answer, skip_special_tokens=True), 80), end="\n\n")
    weights = f"{'random ' if options.random_weights else ''}{str(model.dtype).removeprefix('torch.')} weights"
    print(f"A {model.config.num_hidden_layers}-layer model with {weights}, on {model.device}")
    print(f"Prompts of {', '.join(str(len(p)) for p in prompts)} tokens, the first {shared_length(prompts)} shared")
    print(f"{sum(len(r.answer) for r in requests)} new tokens in {seconds:.1f} s, any compilation included")
    for (op, kernel), count in engine.calls.items():
        print(f"  {op}: {count} calls on {kernel}")
    if options.compare and not compare(model, requests):
        sys.exit(1)


if __name__ == "__main__":
    main()
