"""`kernelcat explain --model`."""

import json

import pytest
import torch

from kernelcat import trace
from kernelcat.inventory.models import report_layers
from kernelcat.layers import PagedBatch, attention_layers
from kernelcat.layers.models.reading import read_config
from kernelcat.registry.device import Device

# Its weights would take terabytes.
HUGE = {"model_type": "qwen3", "hidden_size": 2**24, "num_attention_heads": 64, "num_key_value_heads": 8}
HUGE |= {"head_dim": 128, "num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 64}
HUGE |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


@pytest.fixture
def explain(kernelcat, tmp_path):
    def run(options="", **changes):
        (tmp_path / "config.json").write_text(json.dumps(HUGE | changes))
        return kernelcat(f"explain --model {tmp_path} {options}")

    return run


def test_each_kind_of_layer_and_step_gets_the_cards_kernel(explain):
    run = explain("--sm 90")
    assert run.status == 0 and run.prose.endswith("Nothing is missing.")
    assert "sliding_attention in 2 layers (0, 2): Attention write_paged_kv triton/portable" in run.prose
    assert "full_attention in layer 1: Attention" in run.prose
    assert run.prose.count("paged_attention triton/hopper prefill, decode, verify") == 2
    for options in ("--sm 86", "--sm 90 --kv-dtype int8"):
        assert explain(options).prose.count("paged_attention triton/portable prefill, decode, verify, tree") == 2


def test_the_ops_are_those_that_the_layers_really_call():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 8}
    config = read_config({"model_type": "kimi_k2", "num_hidden_layers": 1, "max_position_embeddings": 8} | sizes)
    (report,) = report_layers(config, Device.named("90"), torch.bfloat16, None, 16)
    layer, step = attention_layers(config)[0], PagedBatch(torch.arange(16)[None], 16, 1, 8).extend([0], [0], [5])
    with trace() as traced:
        layer(torch.randn(5, 32), step, layer.new_cache(1, 16))
    called = {row.spec.op.removeprefix("attention.") for row in traced.served}
    assert {op for (op, _), steps in report.served.items() if "prefill" in steps} == called


def test_an_op_that_only_the_reference_runs_is_named_with_the_reason(explain):
    run = explain("--sm 90 --dtype fp64")
    assert run.status == 0 and "only the slow PyTorch reference runs paged_attention" in run.prose
    assert "not float64" in run.prose and "Nothing is missing" not in run.prose


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "olmo2"}, "unknown model_type 'olmo2'"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "absent.Config"}}, "unknown model_type 'novel'"),
        ({"clip_qkv": 8}, "clip_qkv is set"),
        ({"layer_types": ["full_attention", *["chunked_attention"] * 2]}, "in 2 layers (1-2) cannot run"),
    ],
)
def test_what_cannot_be_built_is_missing(explain, changes, message):
    run = explain("--sm 90", **changes)
    assert run.status == 1 and message in run.prose.partition("Missing:")[2]


def test_mistakes_in_the_command(explain, kernelcat, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    for run, message in [
        (kernelcat(f"explain --model {tmp_path / 'broken.json'}"), "not a valid JSON"),
        (kernelcat(f"explain --model {tmp_path}"), "expected a config.json"),
        (kernelcat(f"explain --model {tmp_path / 'absent'}"), "does not exist"),
        (explain(text_config=3), "text_config: expected a dict"),
        (explain(num_hidden_layers="many"), "num_hidden_layers"),
        (explain("paged_attention"), "takes no op"),
        (explain("--dtype e4m3"), "--dtype"),
        (explain("--kv-dtype bool"), "--kv-dtype"),
        (kernelcat("explain"), "expected an OP"),
    ]:
        assert run.status == 2 and message in run.err
