"""Scenarios for models whose recurrent layers run on kernelcat's ops."""

import json
import random

import torch
import transformers

import kernelcat
from benchmarks.serving.models import QWEN3_NEXT
from benchmarks.serving.weights import write_model
from tests.engines.sglang.scenarios import FOLDER, start, worst_error

# The radix cache can keep a state after every 64 tokens, of a prompt or of an answer.
FLAGS = "--max-mamba-cache-size 32 --mamba-track-interval 64 --hybrid-cache-checkpoints-level 3"
LIMITS = {"context": 256, "step_tokens": 160, "cache_tokens": 1024}
SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256, "max_position_embeddings": 256}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _load(kind):
    """SGLang has put its own classes in `AutoConfig`."""
    config = kind.config_class.from_pretrained(FOLDER)
    return kind.from_pretrained(FOLDER, config=config, dtype=torch.float32, attn_implementation="eager")


def write_qwen3_next():
    write_model(QWEN3_NEXT.changed(torch_dtype="float32"), FOLDER, tiny=True)
    return _load(transformers.Qwen3NextForCausalLM)


def _write_random(kind, **settings):
    """With heads that remember from a few tokens to hundreds, so that a wrong state shows."""
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | settings))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-6, -1, weight.numel()).view_as(weight)
        elif weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        elif name.endswith(("bias", ".D")):
            torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(FOLDER)
    return model.eval()


def _change_config(**changes):
    file = FOLDER / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_qwen3_5():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    oracle = _write_random(transformers.Qwen3_5ForCausalLM, **heads, **layers, linear_value_head_dim=16, head_dim=64)
    _change_config(full_attention_interval=2)
    return oracle


def write_kimi_linear():
    linear = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
    settings = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "linear_attn_config": linear}
    oracle = _write_random(transformers.KimiLinearForCausalLM, **settings)
    _change_config(mla_use_nope=True)
    return oracle


def write_nemotron_h():
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 64}
    return _write_random(transformers.NemotronHForCausalLM, **mamba, hybrid_override_pattern="M*", head_dim=64)


def _converse(engine, oracle, lengths, new_tokens):
    """Prompts of these lengths, and then a second turn for each. Also returns what the cache had of those turns."""
    words = random.Random(0)
    prompts = [words.choices(range(3, 256), k=length) for length in lengths]
    answers = engine.generate(prompts, new_tokens)
    turns = [[*prompt, *answer.tokens, 7, 8] for prompt, answer in zip(prompts, answers, strict=True)]
    before = engine.cached_tokens
    error = worst_error(oracle, prompts + turns, answers + engine.generate(turns, 2))
    return error, engine.cached_tokens - before


def serve(model, flags=""):
    oracle = globals()[f"write_{model}"]()
    engine = start(f"{FLAGS} {flags}", **LIMITS)
    with kernelcat.trace() as calls:
        results = [_converse(engine, oracle, lengths, 4) for lengths in ([70], [3, 62, 165])]
    return {
        "error": torch.tensor([error for error, _ in results]).max().item(),
        "cached": [cached for _, cached in results],
        "ops": {spec.op.removeprefix("attention.") for spec, _, _ in calls.served},
        "steps": dict(engine.steps),
    }
