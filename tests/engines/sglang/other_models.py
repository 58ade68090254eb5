"""Scenarios for models that attend in other ways than a causal decoder does."""

import hashlib
import itertools
import json
import re
from array import array

import torch
import transformers
from sglang.srt.managers.io_struct import TokenizedEmbeddingReqInput
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.multimodal.modality import Modality
from sglang.srt.sampling.sampling_params import SamplingParams

from benchmarks.serving.drivers.sglang import SCALED_LLAMA
from benchmarks.serving.judgement import distance
from benchmarks.serving.models import GEMMA3, LLAMA
from tests.engines.sglang.scenarios import (
    FOLDER,
    NO_GRAPHS,
    probe,
    read_weights,
    rewrite_weights,
    serve_random,
    start,
    worst_error,
    write,
    write_random,
)

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "vocab_size": 256, "max_position_embeddings": 256}
GEMMA2 = DECODER | {"sliding_window": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64}
GEMMA2 |= {"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": None}


def _item(modality, feature, offsets):
    item = MultimodalDataItem(modality=modality, feature=feature, offsets=offsets)
    item.set_identity(hashlib.sha256(feature.numpy().tobytes()).digest())  # SGLang's own hash is slow to interpret
    return item


@torch.no_grad()
def see_images(dtype="float32", scarce=False):
    """Gemma 3 with two images in one prompt, beside a prompt of text. Returns also the error of a causal oracle.

    Full chunks would end inside both images. If `scarce`, the cache mostly has room for less than an image.
    """
    begin, end, image, patches = 250, 251, 252, 9
    text = GEMMA3.changed(torch_dtype="float32").config(tiny=True)
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 12, "patch_size": 4, "vision_use_head": False}
    tokens = {"boi_token_index": begin, "eoi_token_index": end, "image_token_index": image}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=patches, **tokens)
    oracle = write_random(transformers.Gemma3ForConditionalGeneration, config)
    # As the published checkpoints name them.
    rewrite_weights(
        {
            re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): x
            for name, x in read_weights().items()
        }
    )
    pixels, span = torch.randn(2, 3, 12, 12), [begin, *[image] * patches, end]
    prompts = [[5, 6, 7], [9, 8, *span, 7, *span, 6, 5]]
    features = oracle.model.get_image_features(pixels).pooler_output.to(getattr(torch, dtype))
    items = [
        _item(Modality.IMAGE, features[i, None], [(first, first + patches - 1)]) for i, first in enumerate((3, 15))
    ]
    inputs = MultimodalProcessorOutput(mm_items=items, im_start_id=begin, im_end_id=end, im_token_id=image)

    engine = start("--enable-multimodal --mm-attention-backend sdpa", dtype, cache_tokens=1024, step_tokens=10)
    if scarce:
        room, add = itertools.cycle([4, 4, 10]), PrefillAdder.add_chunked_req

        def add_in_little_room(adder, *args, **kwargs):
            adder.memory_budget.available_chunk_tokens = lambda most: min(most, next(room))
            return add(adder, *args, **kwargs)

        PrefillAdder.add_chunked_req = add_in_little_room
    generations = engine.generate(prompts, 3, [{}, {"mm_inputs": inputs}])

    def logits(tokens, spans=True):
        ids = torch.tensor([tokens])
        shown = {"pixel_values": pixels, "token_type_ids": (ids == image).long() * spans} if len(tokens) > 9 else {}
        return oracle(ids, **shown).logits[0]

    control = worst_error(lambda tokens: logits(tokens, spans=False), prompts, generations)
    result = {"error": worst_error(logits, prompts, generations), "control": control, "compiled": engine.compiled}

    wide = _item(Modality.IMAGE, features.flatten(0, 1)[None], [(1, 2 * patches)])
    try:
        too_large = MultimodalProcessorOutput(mm_items=[wide], im_start_id=begin, im_end_id=end, im_token_id=image)
        engine.generate([[begin, *[image] * 2 * patches, end]], 1, [{"mm_inputs": too_large}])
    except RuntimeError as error:
        result["too_large"] = str(error)
    return result


@torch.no_grad()
def transcribe(dtype="float32"):
    """Whisper, whose decoder reads its encoder's tokens from the cache."""
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    settings |= {"begin_suppress_tokens": None, "max_source_positions": 21, "max_target_positions": 128}
    config = transformers.WhisperConfig(vocab_size=256, d_model=128, num_mel_bins=8, **settings)
    oracle = write_random(transformers.WhisperForConditionalGeneration, config)
    sounds, prompts = torch.randn(3, 1, 8, 42), [[5, 6, 7], list(range(9, 30)), [8]]
    fields = [{"mm_inputs": MultimodalProcessorOutput(mm_items=[_item(Modality.AUDIO, x, None)])} for x in sounds]

    engine = start("", dtype, step_tokens=128)
    generations, errors = engine.generate(prompts, 4, fields), []
    for sound, prompt, (tokens, logits) in zip(sounds, prompts, generations, strict=True):
        expected = oracle(sound, decoder_input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        errors.append(distance(logits, expected).worst_row)
    return {"error": torch.tensor(errors).max().item(), "steps": dict(engine.steps), "compiled": engine.compiled}


@torch.no_grad()
def encode(windowed, dtype="float32"):
    """EmbeddingGemma, one of whose layers has a window to both sides, or BERT."""
    if windowed:
        settings = GEMMA3.changed(torch_dtype="float32", use_bidirectional_attention=True).config(tiny=True)
        oracle = write_random(transformers.Gemma3TextModel, transformers.Gemma3TextConfig(**settings))
    else:
        oracle = write_random(
            transformers.BertModel, transformers.BertConfig(**SIZES, vocab_size=256, position_embedding_type="absolute")
        )
    prompts, states = [list(range(3, 40)), [7, 8, 9]], []
    engine = start("--is-embedding", dtype)
    engine.keep = lambda batch, output: None
    engine.runner.model.pooler.register_forward_pre_hook(lambda module, args: states.append(args[0].float().cpu()))
    for number, prompt in enumerate(prompts):
        unused = dict.fromkeys(("input_text", "mm_inputs", "token_type_ids"))
        sampling = SamplingParams(max_new_tokens=0)
        sampling.normalize(None)
        request = TokenizedEmbeddingReqInput(
            rid=str(number), input_ids=array("q", prompt), sampling_params=sampling, **unused
        )
        engine.scheduler.process_input_requests([request])
    engine.forget()

    def encoded(prompt):
        masks = None
        if windowed:  # as SGLang's model reads the config, on which versions of transformers disagree
            far = (torch.arange(len(prompt)) - torch.arange(len(prompt))[:, None]).abs() >= oracle.config.sliding_window
            band = torch.zeros(1, 1, *far.shape).masked_fill(far, -torch.inf)
            masks = {"full_attention": torch.zeros_like(band), "sliding_attention": band}
        return oracle(torch.tensor([prompt]), attention_mask=masks).last_hidden_state[0]

    expected = torch.cat([encoded(prompt) for prompt in prompts])
    return {"error": distance(torch.cat(states), expected).worst_row, "compiled": engine.compiled}


def serve_with_alibi(dtype="float32"):
    """Baichuan-13B is a Llama with one QKV matrix, and with ALiBi in place of RoPE."""
    llama = write(LLAMA.changed(num_key_value_heads=4, head_dim=32))
    llama.model.rotary_emb.inv_freq.zero_()
    weights, config = read_weights(), json.loads((FOLDER / "config.json").read_text())
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.self_attn"
        weights[f"{name}.W_pack.weight"] = torch.cat([weights.pop(f"{name}.{part}_proj.weight") for part in "qkv"])
    rewrite_weights(weights)
    config |= {"architectures": ["BaichuanForCausalLM"], "model_max_length": 4096}
    (FOLDER / "config.json").write_text(json.dumps(config))

    def logits(tokens):
        ahead = torch.arange(len(tokens)) - torch.arange(len(tokens))[:, None]
        bias = (0.25 ** torch.arange(1, 5))[:, None, None] * ahead
        return llama(torch.tensor([tokens]), attention_mask=bias.masked_fill(ahead > 0, -torch.inf)[None]).logits[0]

    return probe(start(dtype=dtype), logits)


def serve_gemma2():
    return serve_random("Gemma2ForCausalLM", GEMMA2, "--page-size 4")


def serve_llama4():
    """Three of its four layers attend within chunks of 16."""
    dense = {"moe_layers": [], "interleave_moe_layer_step": 8, "intermediate_size_mlp": 128}
    config = transformers.Llama4TextConfig(**DECODER | dense | {"num_hidden_layers": 4, "attention_chunk_size": 16})
    oracle = write_random(transformers.Llama4ForCausalLM, config)
    # This model counts on a RoPE that works in place, and SGLang's PyTorch form does not. So neither side has one.
    oracle.model.rotary_emb.inv_freq.zero_()
    return probe(start(), oracle)


def _write_gemma4():
    """Its heads have two widths, and its last layer reads the cache of its second."""
    layers = {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "num_hidden_layers": 3}
    settings = {
        "num_kv_shared_layers": 1,
        "sliding_window": 16,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    }
    return write_random(transformers.Gemma4ForCausalLM, transformers.Gemma4TextConfig(**DECODER | layers | settings))


def serve_gemma4(dtype="float32"):
    oracle, prompts = _write_gemma4(), [list(range(3, 22))]
    engine = start(NO_GRAPHS, dtype)
    return {"error": worst_error(oracle, prompts, engine.generate(prompts, 2)), "compiled": engine.compiled}


def serve_gemma4_in_fp8(scaled_layers):
    """The logits, and the largest magnitude in the shared keys. So many of the first layers have scales of 1/8."""
    _write_gemma4()
    names = [f"model.layers.{layer}.self_attn.{part}_scale" for layer in range(scaled_layers) for part in "kv"]
    rewrite_weights(read_weights() | {name: torch.tensor(1 / 8) for name in names})
    config = json.loads((FOLDER / "config.json").read_text())
    config["quantization_config"] = SCALED_LLAMA.changes["quantization_config"]
    (FOLDER / "config.json").write_text(json.dumps(config))
    engine = start(f"{NO_GRAPHS} --kv-cache-dtype fp8_e4m3", "float16")
    [generation] = engine.generate([list(range(3, 22))], 2)
    return generation.logits, engine.backend.pools.router.read(1).key().float().abs().max().item()


def serve_hybrid():
    """SGLang wraps the backend, beside one for LFM2's layers that keep a state."""
    from sglang.srt.layers.attention.mamba import causal_conv1d

    causal_conv1d._HAS_CONV1D_KERNEL = False  # so that it runs in Triton
    settings = DECODER | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    return serve_wrapped(write_random(transformers.Lfm2ForCausalLM, transformers.Lfm2Config(**settings)))


def serve_wrapped(oracle):
    engine, prompts = start("--max-mamba-cache-size 24", "float16"), [[5, 6, 7], list(range(3, 60))]
    error = worst_error(oracle, prompts, engine.generate(prompts, 3))
    return {"error": error, "wrapper": type(engine.runner.attn_backend).__name__, "compiled": engine.compiled}
