"""Tiny checkpoints of models beyond the benchmark's four shapes, written by transformers into the working folder."""

import re
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 256
_TEXT = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": VOCABULARY, "num_attention_heads": 4}
_ALTERNATING = ["sliding_attention", "full_attention"]
BEGIN_IMAGE, END_IMAGE, IMAGE = 250, 251, 252
IMAGE_TOKENS = 16


def _saved(model, *companions):
    """With weights under which a few keys take most of each row of attention."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() >= 2 and "embed_positions" not in name:
            weight.data.normal_(0, 1.4 * weight[0].numel() ** -0.5, generator=generator)
    for part in (model, *companions):
        part.save_pretrained("model")
    return Path("model").resolve()


def _tokenizer(special, **names):
    """`special` gives some tokens their numbers."""
    words = {f"w{number}": number for number in range(VOCABULARY) if number not in special.values()}
    core = Tokenizer(models.WordLevel(words | special, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    core.add_special_tokens(list(special))
    roles = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2", "unk_token": "w0"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles, **names)


def bloom():
    """ALiBi."""
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4)
    return _saved(transformers.BloomForCausalLM(config))


def gemma2():
    """Capped scores, and a single KV head, which two ranks can share out by tokens."""
    layers = {"num_hidden_layers": 2, "layer_types": _ALTERNATING, "sliding_window": 16}
    heads = {"num_key_value_heads": 1, "head_dim": 64, "query_pre_attn_scalar": 64, "attn_logit_softcapping": 2.0}
    return _saved(transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**_TEXT, **layers, **heads)))


def gemma4():
    """Two head sizes, and layers that read the cache of earlier ones."""
    layers = {"num_hidden_layers": 4, "layer_types": _ALTERNATING * 2, "sliding_window": 16, "num_kv_shared_layers": 2}
    heads = {"num_key_value_heads": 2, "head_dim": 64, "global_head_dim": 128}
    inputs = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
    model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**_TEXT, **layers, **heads, **inputs))
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):  # its scores have no other scale
            weight.data.fill_(0.25)
    return _saved(model)


def _with_long_memory(model):
    """Its states decay slowly enough for a wrong one to show."""
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.data = torch.linspace(-3, -1.5 if "dt_bias" in name else -1, len(weight))
        elif name.endswith((".D", "conv1d.bias")):
            weight.data = torch.linspace(-1, 1, len(weight))
    return _saved(model)


def nemotron_h():
    """A Mamba-2 layer of two groups, and an attention layer."""
    heads = {"num_key_value_heads": 2, "head_dim": 64, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
    config = transformers.NemotronHConfig(**_TEXT, **heads, ssm_state_size=32, hybrid_override_pattern="M*")
    return _with_long_memory(transformers.NemotronHForCausalLM(config))


def falcon_h1():
    """Mamba-2 beside attention in one layer, with a factor on each part of its projection."""
    heads = {"num_key_value_heads": 2, "head_dim": 64, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1}
    mamba = {"mamba_d_ssm": 128, "mamba_d_state": 32, "ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 0.8]}
    config = transformers.FalconH1Config(**_TEXT, **heads, **mamba, num_hidden_layers=1)
    return _with_long_memory(transformers.FalconH1ForCausalLM(config))


def qwen3_next():
    """Two Gated DeltaNet layers around an attention layer, without experts."""
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    heads = {"num_key_value_heads": 2, "head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    dims = {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
    config = transformers.Qwen3NextConfig(**_TEXT, **layers, **heads, **dims, mlp_only_layers=[0, 1, 2])
    return _with_long_memory(transformers.Qwen3NextForCausalLM(config))


def _sparse(model_class, **changes):
    """Without experts, and with latents that are narrow enough for fp32. A query attends to 16 keys."""
    sizes = {"num_hidden_layers": 2, "first_k_dense_replace": 64, "num_key_value_heads": 4, "rms_norm_eps": 1e-6}
    sizes |= {"q_lora_rank": 64, "kv_lora_rank": 64, "index_topk": 16, "index_n_heads": 16}
    return _saved(model_class(model_class.config_class(**_TEXT, **sizes | changes)))


def deepseek_v32():
    return _sparse(transformers.DeepseekV32ForCausalLM)


def deepseek_v32_that_drops_no_keys():
    """For 16 bits, in which a close choice between two keys could go either way."""
    return _sparse(transformers.DeepseekV32ForCausalLM, num_hidden_layers=1, kv_lora_rank=512, index_topk=128)


def glm5():
    """Its second layer takes the selection of the first, and a second draft token that of the first draft token."""
    sharing = {"indexer_types": ["full", "shared"], "index_share_for_mtp_iteration": True}
    for_vllm = {"indexer_rope_interleave": True, "num_nextn_predict_layers": 1}
    folder = _sparse(transformers.GlmMoeDsaForCausalLM, **sharing, **for_vllm)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    hidden = _TEXT["hidden_size"]
    draft = {key.removeprefix("model.layers.0."): x.clone() for key, x in weights.items() if ".layers.0." in key}
    draft |= {f"{norm}.weight": torch.ones(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")}
    draft["eh_proj.weight"] = torch.eye(hidden, 2 * hidden)
    weights |= {f"model.layers.2.{key}": x for key, x in draft.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def gemma3_with_images():
    """The tokens of an image see each other."""
    text = _TEXT | {"num_hidden_layers": 2, "layer_types": _ALTERNATING, "sliding_window": 20}
    text |= {"num_key_value_heads": 2, "head_dim": 64, "query_pre_attn_scalar": 16}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 16, "patch_size": 4, "vision_use_head": False}
    numbers = {"boi_token_index": BEGIN_IMAGE, "eoi_token_index": END_IMAGE, "image_token_index": IMAGE}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=IMAGE_TOKENS, **numbers
    )
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = dict(zip(names.values(), (BEGIN_IMAGE, END_IMAGE, IMAGE), strict=True))
    special |= {"\n" * count: 245 + count for count in range(1, 5)}
    tokenizer = _tokenizer(special, extra_special_tokens=names)
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS)
    folder = _saved(transformers.Gemma3ForConditionalGeneration(config), processor)
    # vLLM knows the tower's weights only by their names in the published checkpoints.
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    published = {
        re.sub(r"vision_tower\.(?!vision)", "vision_tower.vision_model.", key): x for key, x in weights.items()
    }
    safetensors.torch.save_file(published, folder / "model.safetensors", {"format": "pt"})
    return folder


def whisper():
    """Cross attention, to the 50 positions of a second of sound."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    lengths = {"max_source_positions": 50, "max_target_positions": 128}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY, d_model=128, begin_suppress_tokens=None, **sides, **tokens, **lengths
    )
    vocabulary = {"<|endoftext|>" if n == 2 else f"w{n}": n for n in range(VOCABULARY) if n != 3}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary | {"<|startoftranscript|>": 3}, merges=[])
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    return _saved(transformers.WhisperForConditionalGeneration(config), processor)


def modernbert():
    """An encoder whose windows are two-sided."""
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.ModernBertConfig(
        **_TEXT | {"num_attention_heads": 2}, num_hidden_layers=2, local_attention=16, **tokens
    )
    return _saved(transformers.ModernBertModel(config), _tokenizer({}))
