"""bfloat16 at a real head size and over many tiles, where the fastest kernels run."""

import copy

import pytest
import torch
import transformers

from tests.huggingface.models import TEXT
from tests.support import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::kernelcat.FallbackWarning")]
PROMPT, STEPS = 700, 3


def assert_as_precise_as_eager(run):
    torch.manual_seed(0)
    sizes = TEXT | {"head_dim": 128, "num_attention_heads": 8, "sliding_window": 200, "initializer_range": 0.1}
    config = transformers.Qwen3Config(**sizes, use_sliding_window=True, max_window_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE).eval()
    tokens = torch.randint(64, (3, PROMPT + STEPS), device=DEVICE)
    half = copy.deepcopy(model).bfloat16()
    exact, eager = run(model, tokens), run(half, tokens)
    half.set_attn_implementation("kernelcat")
    worst = [(logits - exact).norm(dim=-1).max() for logits in (run(half, tokens), eager)]
    assert worst[0] < 2 * worst[1]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("spans", [[(0, 700)] * 3, [(0, 700), (333, 700), (699, 700)], [(0, 700), (0, 650), (9, 555)]])
def test_prefill_and_decode(spans, static):
    places = torch.arange(PROMPT + STEPS, device=DEVICE)
    mask = torch.stack([(places >= start) & (places < end) | (places >= PROMPT) for start, end in spans])

    def run(model, tokens):
        cache = (
            transformers.StaticCache(model.config, 900) if static else transformers.DynamicCache(config=model.config)
        )
        parts = [(0, PROMPT), *((end, end + 1) for end in range(PROMPT, PROMPT + STEPS))]
        logits = [model(tokens[:, start:end], mask[:, :end], None, cache).logits for start, end in parts]
        return torch.cat(logits, 1)[mask.cumsum(1) > 0]

    assert_as_precise_as_eager(run)


def test_packed_sequences():
    positions = torch.arange(PROMPT + STEPS, device=DEVICE) % torch.tensor([[999], [301], [7]], device=DEVICE)
    assert_as_precise_as_eager(lambda model, tokens: model(tokens, position_ids=positions, use_cache=False).logits)
