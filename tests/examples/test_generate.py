"""examples/generate.py, on a tiny random model."""

import importlib
import re
import shutil

import pytest
import torch

from tests.support import DEVICE, ROOT

PROMPTS = ["0", "1 2 3 4 5 6 7 8 9 1 2 3 4 5 6 7 8 9", "9 8 7"]


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("generate")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    path = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(100)}, unk_token="99"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@pytest.fixture
def run(generate, folder, capsys):
    def main(options, model=folder):
        generate.main([*PROMPTS, "--model", str(model), "--max-new-tokens", "3", "--chunk", "20", *options.split()])
        return capsys.readouterr().out

    return main


@pytest.mark.parametrize(("backend", "dtype"), [("reference", "float32"), ("triton", "bfloat16")])
def test_the_logits_match_eager_attention(run, backend, dtype):
    if backend == "triton" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the Triton kernels need sm80+")
    out = run(f"--compare --backend {backend} --dtype {dtype}")
    assert "Prompts of 36, 53, 38 tokens, the first 32 shared" in out
    assert f"attention.extend_attention_fwd: 8 calls on {backend}" in out
    assert f"attention.decode_attention_fwd: 4 calls on {backend}" in out
    assert re.search(r"allowed \S+ match", out)


@pytest.mark.parametrize(("backend", "dtype"), [("reference", "float32"), ("triton", "bfloat16")])
def test_the_logits_match_on_pages(run, backend, dtype):
    if backend == "triton" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the Triton kernels need sm80+")
    # The interpreter is slow, so there the model has one layer.
    layers = 1 if backend == "triton" and DEVICE == "cpu" else 2
    out = run(f"--paged --compare --backend {backend} --dtype {dtype} --layers {layers}")
    assert "the first 32 shared" in out
    assert re.findall(r"attention\.(\w+): \d+ calls on (\w+)", out)[:2] == [
        ("write_paged_kv", backend),
        ("paged_attention", backend),
    ]
    assert f"write_paged_kv: {6 * layers} calls" in out
    assert re.search(r"allowed \S+ match", out)


# One wrong key among 40 can stay within the rounding of bfloat16, so there a page is wrong.
@pytest.mark.parametrize(("dtype", "wrong"), [("float32", [32]), ("bfloat16", range(16, 32))])
def test_the_comparison_catches_misplaced_keys(run, generate, monkeypatch, capsys, dtype, wrong):
    def slots(request, positions, right=generate.Request.slots):
        return right(request, [0 if p in wrong and positions.start == 0 else p for p in positions])

    monkeypatch.setattr(generate.Request, "slots", slots)
    with pytest.raises(SystemExit) as stop:
        run(f"--compare --backend reference --dtype {dtype}")
    assert stop.value.code == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_random_weights_need_no_weight_file(run, folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "1-layer model with random" in run("--random-weights --layers 1 --backend reference --compare", bare)
    with pytest.raises(SystemExit, match=r"^Cannot load [^\n]*$"):
        run("", bare)


@pytest.mark.parametrize("engine", ["Engine", "PagedEngine"])
def test_requests_that_stop_early_or_share_nothing(generate, folder, engine):
    model, _ = generate.load(generate.parse(["--model", str(folder), "--dtype", "float32"]))
    prompts = [[1], list(range(2, 40)), [5, 6]]
    full = generate.Engine(model, 7, "reference").generate(prompts, 6)
    stop = full[0].answer[1]
    cut = getattr(generate, engine)(model, 64, "reference").generate(prompts, 6, [stop])
    assert [r.answer for r in cut] == [r.answer[: [*r.answer, stop].index(stop) + 1] for r in full]
    assert generate.compare(model, cut)
