"""Scenarios for models whose recurrent layers run on kernelcat's ops."""

import json
import random

import torch
import transformers
from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
from sglang.srt.models import nemotron_h, qwen2_moe, qwen3_5, qwen3_next

from benchmarks.serving.models import QWEN3_NEXT
from benchmarks.serving.weights import write_model
from kernelcat.engines.sglang import factory
from kernelcat.engines.sglang.recurrent import hybrid, layers
from tests.engines.mock_cuda import returns
from tests.engines.sglang import server
from tests.engines.sglang.scenarios import (
    FOLDER,
    NO_GRAPHS,
    read_weights,
    rewrite_weights,
    start,
    worst_error,
    write_eagle_head,
)

# The radix cache can keep a state after every 64 tokens, of a prompt or of an answer.
FLAGS = "--max-mamba-cache-size 32 --mamba-track-interval 64 --hybrid-cache-checkpoints-level 3"
FLAGS += " --disable-shared-experts-fusion --disable-flashinfer-autotune"
LIMITS = {"context": 256, "step_tokens": 160, "cache_tokens": 1024}
SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256, "max_position_embeddings": 256}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _in_pytorch():
    """SGLang's kernels around our layers take a program for each token, which is slow to interpret."""

    def gate_attention(out, gate, **_):
        return out * gate.reshape(out.shape).sigmoid()

    def add_shared_expert(hidden, gate_weight, shared, out):
        out += (hidden @ gate_weight).sigmoid()[:, None] * shared

    def gated_norm(norm, x, gate):
        factor = gate.sigmoid() if norm.activation == "sigmoid" else torch.nn.functional.silu(gate)
        return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * factor

    qwen3_next.fused_sigmoid_mul = qwen3_5.fused_sigmoid_mul = gate_attention
    qwen2_moe.fused_gate_sigmoid_mul_add = add_shared_expert
    FusedRMSNormGated.forward = gated_norm
    attention = qwen3_5.Qwen3_5AttentionDecoderLayer
    attention.forward_prepare_cuda_fused = attention.forward_prepare_native  # the fused form rounds to bf16
    nemotron_h.precompile_mamba2_prefill_kernels = nemotron_h.precompile_mamba2_prefill_conv_for_cache = returns(0)


@torch.library.impl("sglang::nemotron_mamba2_with_output", "CPU")
def _as_on_cuda(*args):
    """Nemotron's layers leave a prefill graph through this op, which SGLang registers only for CUDA."""
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    return torch.ops.sglang.nemotron_mamba2_with_output.default.redispatch(cuda, *args)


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
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
    depth = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    oracle = _write_random(transformers.Qwen3_5ForCausalLM, **heads, **depth, linear_value_head_dim=16, head_dim=64)
    _change_config(full_attention_interval=2)
    return oracle


def write_kimi_linear():
    linear = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
    settings = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "linear_attn_config": linear}
    oracle = _write_random(transformers.KimiLinearForCausalLM, **settings)
    _change_config(mla_use_nope=True)
    rewrite_weights({name.replace("block_sparse_moe", "mlp"): x for name, x in read_weights().items()})
    return oracle


def write_nemotron_h():
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 64}
    oracle = _write_random(transformers.NemotronHForCausalLM, **mamba, hybrid_override_pattern="M*", head_dim=64)
    _change_config(mamba_n_groups=2)
    return oracle


WRITERS = {
    "qwen3_next": write_qwen3_next,
    "qwen3_5": write_qwen3_5,
    "kimi_linear": write_kimi_linear,
    "nemotron_h": write_nemotron_h,
}


def _converse(engine, oracle, lengths, new_tokens):
    """Prompts of these lengths, and then a second turn for each. Also returns what the cache had of those turns."""
    words = random.Random(0)
    prompts = [words.choices(range(3, 256), k=length) for length in lengths]
    answers = engine.generate(prompts, new_tokens)
    turns = [[*prompt, *answer.tokens, 7, 8] for prompt, answer in zip(prompts, answers, strict=True)]
    before = engine.cached_tokens
    error = worst_error(oracle, prompts + turns, answers + engine.generate(turns, 2))
    return error, engine.cached_tokens - before


def _variant(name, arguments):
    """What Triton compiles a kernel for: the tensors' dtypes, and the alignment of their addresses and strides."""
    tensors = {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
    if "out" in tensors and tensors["out"].is_contiguous() and tensors["out"].data_ptr() % 16 == 0:
        del tensors["out"]  # like the one that the op would make
    return name, *(
        (key, x.dtype, x.data_ptr() % 16, *((stride == 1, stride % 16 == 0) for stride in x.stride()))
        for key, x in tensors.items()
    )


def _watch_ops():
    """The variants of the recurrent ops' calls, in the warm-up and after it."""
    warm, later, warm_up = set(), set(), hybrid.warm_up_recurrent_layers

    def watched(name, op):
        def call(*args, **kwargs):
            later.add(_variant(name, dict(enumerate(args)) | kwargs))
            return op(*args, **kwargs)

        return call

    def watched_warm_up(*args):
        warm_up(*args)
        warm.update(later)
        later.clear()

    for name in ("causal_conv1d", "gated_delta_rule", "mamba2"):
        setattr(layers, name, watched(name, getattr(layers, name)))
    hybrid.warm_up_recurrent_layers = watched_warm_up
    return warm, later


def _start(flags):
    _in_pytorch()
    return start(f"{FLAGS} {flags}", **LIMITS)


def _talk(engine, oracle, batches, new_tokens, calls):
    errors, cached = zip(*(_converse(engine, oracle, lengths, new_tokens) for lengths in batches), strict=True)
    warm, later = calls
    return {
        "error": torch.tensor(errors).max().item(),
        "cached": cached,
        "ops": {name for name, *_ in later},
        "not_warmed_up": later - warm,
        "steps": set(engine.steps),
    }


def serve(model, flags=""):
    """The state after 64 tokens is saved in a lone prompt and in an answer, and that after 159 in a second chunk."""
    oracle, calls = WRITERS[model](), _watch_ops()
    return _talk(_start(flags), oracle, ([70], [3, 62, 165]), 4, calls)


def _favour_two_tokens(oracle):
    """A draft model with the same output layer then guesses about half the tokens."""
    head = oracle.lm_head.weight.data = oracle.lm_head.weight.data.clone()
    head[5], head[6] = 20 * head[5], -20 * head[5]
    rewrite_weights(read_weights() | {"lm_head.weight": head})


def speculate(model, branches, flags=""):
    """EAGLE drafts, and the answers cross 64 tokens. Also returns the numbers of the drafts that were committed."""
    oracle, calls, committed = WRITERS[model](), _watch_ops(), set()
    _favour_two_tokens(oracle)
    write_eagle_head()
    engine = _start(
        f"""--speculative-algorithm EAGLE --speculative-draft-model-path head --speculative-num-steps 2
        --speculative-eagle-topk {branches} --speculative-num-draft-tokens {2 * branches + 1} {flags}"""
    )
    linear = engine.runner.attn_backend.linear_attn_backend
    commit = linear.commit

    def watched(slots, accepted, tracked):
        committed.update(accepted.tolist())
        commit(slots, accepted, tracked)

    linear.commit = watched
    return _talk(engine, oracle, ([59, 60, 61],), 8, calls) | {"committed": committed}


def linear_backend(flags):
    write_qwen3_5()
    factory.warm_up_metadata = factory.warm_up_layers = returns(None)  # a CPU has no batch-invariant kernels
    return type(_start(f"{NO_GRAPHS} {flags}").runner.attn_backend.linear_attn_backend).__name__


def serve_on_two_ranks(model):
    oracle = WRITERS[model]()
    _in_pytorch()
    graphs = {phase: {"backend": "disabled"} for phase in ("decode", "prefill")}  # mocked graphs hold no collectives
    return server.serve(f"{FLAGS} --tp-size 2 --disable-custom-all-reduce", graphs=graphs, oracle=oracle)
