"""Tiny random models, their inputs, and the comparison with eager attention."""

import copy
import functools

import torch
import transformers

from tests.support import DEVICE

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15, "pad_token_id": 0}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
LATENT = SIZES | LATENT | {"num_key_value_heads": 4, "initializer_range": 0.15, "first_k_dense_replace": 2}
CHUNKED = {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32, "moe_layers": []}
BLOCKS = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3, "index_topk_blocks": 2}
BLOCKS |= {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32}
RATES = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
COMPRESSED = {"layer_types": ["sliding_attention", *RATES], "compress_rates": RATES, "num_hidden_layers": 3}
COMPRESSED |= {"sliding_window": 5, "index_topk": 2, "index_n_heads": 16, "index_head_dim": 16, "qk_rope_head_dim": 8}
COMPRESSED |= {"num_key_value_heads": 1, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16, "hc_mult": 2}
COMPRESSED |= {"mlp_layer_types": ["moe"] * 3, "n_routed_experts": 2, "num_experts_per_tok": 2, "hc_sinkhorn_iters": 1}
BART = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 1), ("attention_heads", 4)]}
BART |= {"vocab_size": 64, "d_model": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.15}
VISION = SIZES | {"initializer_range": 0.15, "image_size": 8, "patch_size": 2}
GEMMA3 = {"text_config": TEXT | MIXED, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 2}
GEMMA2 = TEXT | MIXED | {"model_type": "gemma2"}
PALIGEMMA = {
    "vision_config": VISION | {"patch_size": 4},
    "image_token_index": 2,
    "projection_dim": 64,
    "hidden_size": 64,
}
LLAVA = {"text_config": TEXT, "vision_config": VISION, "image_token_index": 2, "vision_feature_layer": -1}
QWEN_VL = {
    "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "vision_config": {"depth": 2, "hidden_size": 64, "intermediate_size": 32, "num_heads": 4, "out_hidden_size": 64}
    | {"patch_size": 2, "window_size": 4, "fullatt_block_indexes": [1], "initializer_range": 0.15},
    "image_token_id": 2,
}
CANVAS = {"global_head_dim": 16, "num_global_key_value_heads": 2, "num_experts": 2, "top_k_experts": 1}
DIFFUSION = {
    "text_config": TEXT | MIXED | CANVAS | {"moe_intermediate_size": 16},
    "vision_config": TEXT | {"position_embedding_size": 16},
    "canvas_length": 8,
}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0}

CAUSAL, SEQ2SEQ, BARE = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM, transformers.AutoModel
FAMILIES = {
    "llama": (CAUSAL, TEXT),
    "qwen3": (CAUSAL, TEXT),
    "mistral": (CAUSAL, TEXT | {"sliding_window": 5}),
    "gemma2": (CAUSAL, TEXT | MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9}),
    "gpt_oss": (CAUSAL, TEXT | MIXED | EXPERTS),
    "llama4_text": (CAUSAL, TEXT | CHUNKED | EXPERTS),
    "deepseek_v3": (CAUSAL, LATENT),
    "deepseek_v32": (CAUSAL, LATENT | {"index_topk": 4, "index_head_dim": 32, "index_n_heads": 8}),
    "deepseek_v4": (CAUSAL, TEXT | COMPRESSED),
    "minimax_m3_vl_text": (CAUSAL, TEXT | BLOCKS),
    "doge": (CAUSAL, TEXT),  # computes with its mask
    # These three hand no keywords on.
    "stablelm": (CAUSAL, TEXT),
    "nemotron": (CAUSAL, TEXT),
    "falcon": (CAUSAL, SIZES),
    "t5": (SEQ2SEQ, {"vocab_size": 64, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 4}),
    "bart": (SEQ2SEQ, BART),
    "bert": (BARE, SIZES | {"initializer_range": 0.15}),
    "modernbert": (BARE, SIZES | {"initializer_range": 0.5, "local_attention": 4, "pad_token_id": 0}),
    "embedding_gemma": (BARE, TEXT | MIXED | {"use_bidirectional_attention": True}),
    "vit": (BARE, VISION),
    "gemma3": (transformers.AutoModelForImageTextToText, GEMMA3),
    "paligemma": (transformers.AutoModelForImageTextToText, PALIGEMMA | {"text_config": TEXT}),
    "paligemma2": (transformers.AutoModelForImageTextToText, PALIGEMMA | {"text_config": GEMMA2}),
    "qwen2_5_vl": (transformers.AutoModelForImageTextToText, QWEN_VL),
    "llava": (transformers.AutoModelForImageTextToText, LLAVA),
    "blip_2_qformer": (BARE, SIZES | {"initializer_range": 0.15, "encoder_hidden_size": 64}),
    "diffusion_gemma": (BARE, DIFFUSION),
    "whisper": (BARE, WHISPER),
}
_MODEL_TYPES = {"embedding_gemma": "gemma3_text", "paligemma2": "paligemma"}

TOKENS = torch.randint(3, 64, (3, 13), generator=torch.Generator().manual_seed(0)).to(DEVICE)
_ROWS = {
    "none": "1111111111111 1111111111111 1111111111111",
    "left": "1111111111111 0000000111111 0011111111111",
    "right": "1111111111111 1111111110000 1111111111100",
    "both": "0111111111111 0001111111000 1111111111100",
    "holes": "1101111011111 0011100111111 1111111110101",
}
PADDINGS = {
    name: torch.tensor([[int(bit) for bit in row] for row in rows.split()], device=DEVICE)
    for name, rows in _ROWS.items()
}


@functools.cache
def tiny(family, implementation="kernelcat"):
    """The same weights for each implementation. Tests share the model, so none may change it."""
    auto, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(_MODEL_TYPES.get(family, family), **copy.deepcopy(sizes))
    experts = {"experts_implementation": "eager"} if "num_local_experts" in sizes else {}
    if family == "deepseek_v4":
        experts = {"experts_implementation": "batched_mm"}  # which compiles whole
    model = auto.from_config(config, attn_implementation=implementation, **experts).eval().to(DEVICE)
    if family == "deepseek_v4":
        for layer in model.model.layers:
            torch.nn.init.normal_(layer.self_attn.sinks)  # They start as 0.
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig(pad_token_id=0, decoder_start_token_id=0)
    return model


def image_prompt(family):
    """Tokens, of which 8 to 11 are an image, and its inputs. PaliGemma's prefix, labelled 0, is all but the last."""
    tokens = TOKENS.index_fill(1, torch.arange(8, 12, device=DEVICE), 2)
    kinds = tokens == 2 if family == "gemma3" else torch.arange(13, device=DEVICE).expand(3, -1) == 12
    pixels = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return tokens, {"pixel_values": pixels, "token_type_ids": kinds.long()}


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=2e-4)


def assert_like_eager(family, run):
    assert_close(run(tiny(family)), run(tiny(family, "eager")))


def generated(model, padding, steps=4, tokens=TOKENS, **options):
    """The logits of each greedy step."""
    options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True} | options
    return torch.stack(model.generate(tokens, attention_mask=padding, max_new_tokens=steps, **options).logits)
