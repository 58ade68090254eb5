"""Whole models against eager attention."""

import itertools

import pytest
import torch
import transformers

from kernelcat import get_kernel
from tests.huggingface.models import PADDINGS, TOKENS, VISION, assert_close, assert_like_eager, generated, tiny
from tests.support import DEVICE

DECODERS = ["llama", "qwen3", "mistral", "gemma2", "gpt_oss", "llama4_text", "deepseek_v3"]
POSITIONS = torch.tensor([[*range(8), *range(5)], [*range(13)], [0, 0, *range(11)]], device=DEVICE)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", [*DECODERS, "doge", "deepseek_v32", "bert", "modernbert"])
def test_forward(family, padding):
    mask = PADDINGS[padding]
    assert_like_eager(family, lambda model: model(TOKENS, attention_mask=mask)[0][mask.bool()])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "t5", "bart"])
def test_generate(family, padding, cache):
    assert_like_eager(family, lambda model: generated(model, PADDINGS[padding], cache_implementation=cache))


def test_beam_search():
    assert_like_eager("llama", lambda model: generated(model, PADDINGS["left"], num_beams=2))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [None, "left", "holes"])
@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
def test_a_prompt_in_parts(family, padding, static):
    def run(model):
        config, mask, logits = model.config, PADDINGS[padding or "none"], []
        cache = transformers.StaticCache(config, 32) if static else transformers.DynamicCache(config=config)
        for start, end in itertools.pairwise([0, 3, 4, 11, 12, 13]):
            logits.append(model(TOKENS[:, start:end], mask[:, :end] if padding else None, None, cache).logits)
        return torch.cat(logits, 1)[mask.bool()]

    assert_like_eager(family, run)


@pytest.mark.parametrize("family", DECODERS)
def test_sequences_packed_by_their_positions(family):
    assert_like_eager(family, lambda model: model(TOKENS, position_ids=POSITIONS, use_cache=False).logits)


@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, 13, 13, dtype=torch.bool, device=DEVICE).tril()])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_sequences_packed_by_their_offsets(family, mask):
    tokens, offsets = TOKENS[:1], torch.tensor([0, 8, 13], dtype=torch.int32)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 8, "max_length_k": 8}
    ours = tiny(family)(tokens, attention_mask=mask, position_ids=POSITIONS[:1], **packing).logits

    def alone(part):
        own = None if mask is None else torch.where(mask, 0.0, -1e30)[..., : len(part[0]), : len(part[0])]
        return tiny(family, "eager")(part, attention_mask=own).logits

    assert_close(ours, torch.cat([alone(part) for part in tokens.split([8, 5], 1)], 1))


@pytest.mark.parametrize(
    "inputs", [{"use_cache": False}, {"use_cache": True}, {"attention_mask": PADDINGS["none"][:1]}]
)
def test_chunks_count_from_the_offsets_of_packed_sequences(inputs):
    offsets, positions = torch.tensor([0, 2, 13], dtype=torch.int32), POSITIONS[1:2].clone()
    positions[:, 2:] -= 2
    ours = tiny("llama4_text")(
        TOKENS[:1], position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **inputs
    )
    alone = [tiny("llama4_text", "eager")(part).logits for part in TOKENS[:1].split([2, 11], 1)]
    assert_close(ours.logits, torch.cat(alone, 1))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_of_the_users_own(family, heads):
    torch.manual_seed(0)
    seen = ((torch.rand(3, heads, 13, 13) < 0.5) | torch.eye(13).bool()).to(DEVICE)
    additive = torch.where(seen, 0, torch.finfo(torch.float32).min)
    assert_close(tiny(family)(TOKENS, seen).logits, tiny(family, "eager")(TOKENS, additive).logits)
    graded = additive + torch.randn_like(additive)
    assert_like_eager(family, lambda model: model(TOKENS, graded).logits)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("family", ["llama", "mistral", "stablelm"])
def test_a_decoder_as_an_encoder(family, padding):
    mask = PADDINGS[padding]
    assert_like_eager(family, lambda model: model(TOKENS, mask, is_causal=False).logits[mask.bool()])


def test_a_vision_tower():
    pixels = torch.randn(2, 3, 8, 8, device=DEVICE)
    assert_like_eager("vit", lambda model: model(pixels).last_hidden_state)


def test_a_vision_tower_whose_layers_call_themselves_causal():
    from transformers.models.phi4_multimodal.modeling_phi4_multimodal import Phi4MultimodalVisionModel

    torch.manual_seed(0)
    model = Phi4MultimodalVisionModel(transformers.Phi4MultimodalVisionConfig(**VISION)).eval().to(DEVICE)
    pixels, states = torch.randn(2, 3, 8, 8, device=DEVICE), []
    for name in ("kernelcat", "eager"):
        model.set_attn_implementation(name)
        states.append(model(pixels).last_hidden_state)
    assert_close(*states)


def test_the_offsets_of_packed_text_do_not_cut_an_image():
    """LLaVA hands them to its vision tower too."""
    tokens = torch.cat([TOKENS[:1, :2], TOKENS.new_full((1, 32), 2)], 1)
    offsets = torch.tensor([0, 2, 34], dtype=torch.int32)
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    positions = torch.tensor([[*range(2), *range(32)]], device=DEVICE)
    ours = tiny("llava")(tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **inputs)
    eager = tiny("llava", "eager")
    assert_close(ours.logits, torch.cat([eager(tokens[:, :2]).logits, eager(tokens[:, 2:], **inputs).logits], 1))


def test_an_encoder_of_text_follows_the_offsets():
    offsets = torch.tensor([0, 8, 13], dtype=torch.int32)
    ours = tiny("bert")(TOKENS[:1], position_ids=POSITIONS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_close(ours[0], torch.cat([tiny("bert", "eager")(part)[0] for part in TOKENS[:1].split([8, 5], 1)], 1))


@pytest.mark.parametrize(("query_rows", "key_rows", "padding"), [(1, 3, None), (1, 3, "right"), (3, 1, None)])
def test_one_row_serves_the_whole_batch(query_rows, key_rows, padding):
    """Granite Speech's projector has one row of learned queries for all its windows of sound."""
    queries, states = torch.randn(query_rows, 5, 64, device=DEVICE), torch.randn(key_rows, 13, 64, device=DEVICE)
    inputs = {"encoder_hidden_states": states, "encoder_attention_mask": PADDINGS.get(padding)}
    assert_like_eager("blip_2_qformer", lambda model: model(queries, **inputs).last_hidden_state)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_canvas_sees_past_the_window_of_its_layers(padding):
    """DiffusionGemma's decoder names a window, but has no mask unless there is padding within it."""
    mask = PADDINGS[padding]
    inputs = {"decoder_input_ids": TOKENS[:, :8], "decoder_attention_mask": torch.cat([mask, mask.new_ones(3, 8)], 1)}
    assert_like_eager("diffusion_gemma", lambda model: model(TOKENS, mask, **inputs).last_hidden_state)


def test_whisper():
    sound = torch.randn(3, 8, 20, device=DEVICE)
    assert_like_eager("whisper", lambda model: model(sound, decoder_input_ids=TOKENS).last_hidden_state)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_prompts_with_images(family, cache):
    tokens = TOKENS.index_fill(1, torch.arange(8, 12, device=DEVICE), 2)
    kinds, grids = (tokens == 2).long(), torch.tensor([[1, 4, 4]] * 3, device=DEVICE)
    if family == "gemma3":
        images = {"pixel_values": torch.randn(3, 3, 8, 8, device=DEVICE), "token_type_ids": kinds}
    else:
        images = {
            "pixel_values": torch.randn(48, 24, device=DEVICE),
            "image_grid_thw": grids,
            "mm_token_type_ids": kinds,
        }
    assert_like_eager(family, lambda m: generated(m, PADDINGS["left"], 2, tokens, cache_implementation=cache, **images))


@pytest.mark.parametrize(("family", "padding"), [("gemma2", "right"), ("gpt_oss", "holes"), ("t5", "left")])
def test_on_the_triton_kernels(family, padding, monkeypatch):
    monkeypatch.setattr("kernelcat.layers.huggingface.forward._attention", get_kernel("attention.attention", "triton"))
    assert_like_eager(family, lambda model: generated(model, PADDINGS[padding][1:2], 2, TOKENS[1:2]))


def test_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, eager = (tiny("llama", name)(TOKENS).logits.float() for name in ("kernelcat", "eager"))
    exact = tiny("llama", "eager")(TOKENS).logits
    assert (ours - exact).norm() < 1.5 * (eager - exact).norm()


def test_the_real_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="float32", attn_implementation="kernelcat"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    batch = tokenizer(
        ["The capital of France is", "One, two, three, four, five, six,"], padding=True, return_tensors="pt"
    )
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    ours = model.to(DEVICE).generate(**batch.to(DEVICE), **options)
    model.set_attn_implementation("eager")
    assert_close(torch.stack(ours.logits), torch.stack(model.generate(**batch, **options).logits))
    assert "Paris" in tokenizer.decode(ours.sequences[0])
