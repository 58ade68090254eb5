"""What the tests run inside SGLang. The oracle is transformers, on the same checkpoint."""

import dataclasses
import re
import unittest.mock
from pathlib import Path

import numpy
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.serving.driver import Launch, Setup
from benchmarks.serving.drivers import sglang as driver
from benchmarks.serving.judgement import distance
from benchmarks.serving.models import LLAMA
from benchmarks.serving.weights import write_model
from benchmarks.serving.workload import TINY_PROBE

FOLDER = Path("model")
NO_GRAPHS = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"


def start(flags="", dtype="float32", **limits):
    """On the checkpoint in FOLDER. In float32, a wrong key shows far above the rounding."""
    setup = Setup("kernelcat", LLAMA, {"flags": f"--dtype {dtype} {flags}"})
    limits = dataclasses.replace(TINY_PROBE.limits, **limits)
    return driver.start(Launch(setup, FOLDER.absolute(), Path.cwd(), limits, timed=False, tiny=True))


def write(model, dtype="float32"):
    write_model(model.changed(torch_dtype=dtype), FOLDER, tiny=True)
    return load_oracle()


def load_oracle(kind=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.from_pretrained(FOLDER)
    vars(config).pop("quantization_config", None)
    oracle = kind.from_pretrained(FOLDER, config=config, dtype=torch.float32, attn_implementation="eager")
    for name, weight in oracle.named_parameters():
        if name.endswith("sinks"):
            weight.data = weight.data.bfloat16().float()  # as SGLang holds them
    return oracle


def read_weights():
    return load_file(FOLDER / "model.safetensors")


def rewrite_weights(weights):
    """Into a new file, since an oracle may have the old one mapped."""
    save_file(weights, "new")
    Path("new").replace(FOLDER / "model.safetensors")


def write_random(kind, config):
    """A model of transformers, with weights under which a few keys take most of a row."""
    torch.manual_seed(0)
    model = kind(config)
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1.4 * weight[0].numel() ** -0.5)
    model.save_pretrained(FOLDER)
    return load_oracle(kind)


@torch.no_grad()
def worst_error(oracle, prompts, generations):
    """`oracle` gives the logits of a list of tokens, if it is no model."""
    errors = []
    for prompt, (tokens, logits) in zip(prompts, generations, strict=True):
        whole = prompt + tokens[:-1]
        expected = oracle(torch.tensor([whole])).logits[0] if isinstance(oracle, torch.nn.Module) else oracle(whole)
        errors.append(distance(logits, expected[len(prompt) - 1 :]).worst_row)
    return torch.tensor(errors).max().item()


def probe(engine, oracle, new_tokens=TINY_PROBE.new_tokens):
    """A batch of uneven prompts in chunks, and one whose prefix is cached."""
    prompts, generations = [], []
    for batch in TINY_PROBE.batches(engine.runner.model_config.vocab_size):
        prompts += batch
        generations += engine.generate(batch, new_tokens)
    pools = engine.backend.pools
    return {
        "error": worst_error(oracle, prompts, generations),
        "maps": [list(pools.maps(pool)) for pool in pools.sub_pools],
        "cache_dims": pools.router.read(pools.router.layer_ids()[0]).key().dim(),
        **engine.facts(),
    }


def serve(model, flags="", dtype="float32"):
    oracle = write(model, dtype)
    return probe(start(flags, dtype), oracle)


def report_in_the_last_step():
    """Without the overlap, no later step calls an op that would raise."""
    from tests.engines.mock_graphs import error_after_a_report

    write(LLAMA.changed(num_hidden_layers=1))
    engine = start("--disable-overlap-schedule --disable-prefill-cuda-graph")
    return error_after_a_report(lambda: engine.generate([[5, 6]], 2))


def serve_mixed():
    """Prompts of two sizes that arrive while another request decodes."""
    oracle = write(LLAMA)
    engine, prompts = start("--enable-mixed-chunk"), [[5, 6], list(range(3, 113))]
    error = worst_error(oracle, prompts, engine.generate(prompts, 4))
    result = probe(engine, oracle)
    return result | {"error": torch.tensor([error, result["error"]]).max().item()}


def serve_random(kind, settings, flags="", dtype="float32"):
    kind = getattr(transformers, kind)
    oracle = write_random(kind, kind.config_class(**settings))
    return probe(start(flags, dtype), oracle)


def serve_fp8(model):
    """Also the largest magnitude in the first layer's keys, which shows whether they were divided by their scale."""
    oracle = write(model, "float16")
    if model.shape == "deepseek-v3":  # its loader wants the scales where ModelOpt puts them
        rewrite_weights({re.sub(r"(.)_scale$", r"\1_proj.\1_scale", name): x for name, x in read_weights().items()})
    engine = start("--kv-cache-dtype fp8_e4m3", "float16")
    result = probe(engine, oracle)
    keys = engine.runner.attn_backend.pools.router.read(0).key()
    return result | {"largest_key": keys.float().abs().max().item()}


def serve_latent(model):
    """Also the forms that attention took."""
    from kernelcat.engines.sglang import latent

    oracle, forms, offsets_of = write(model), set(), latent.expanded_offsets

    def watched(batch, step):
        has_prefix = any(batch.extend_prefix_lens_cpu)
        forms.add(f"chunk {batch.prefix_chunk_idx}" if batch.attn_attend_prefix_cache else f"{has_prefix=}")
        return offsets_of(batch, step)

    latent.expanded_offsets = watched
    engine = start(step_tokens=32)
    prompt = list(range(3, 100))
    error = worst_error(oracle, [prompt], engine.generate([prompt], 2))
    result = probe(engine, oracle)
    return result | {"error": torch.tensor([error, result["error"]]).max().item(), "forms": forms}


def _paths(tree, row, node=0):
    """Each node of a request's draft tree, as the list of nodes from the root to it."""
    yield [node]
    child = int(tree.retrieve_next_token[row, node])
    while child >= 0:
        yield from ([node, *path] for path in _paths(tree, row, child))
        child = int(tree.retrieve_next_sibling[row, child])


@torch.no_grad()
def _probe_trees(engine, oracle, new_tokens):
    """Check every node's logits, accepted or not. Also returns each draft's rank among the tokens after its parent."""
    nodes, keep = [], engine.keep

    def keep_nodes(batch, output):
        keep(batch, output)
        if batch.forward_mode.is_target_verify():
            tree, count = batch.spec_info, batch.spec_info.draft_token_num
            logits, drafts = output.next_token_logits.float().cpu().clone(), tree.draft_token.view(-1, count).tolist()
            for row, (name, length) in enumerate(zip(batch.rids, batch.seq_lens.tolist(), strict=True)):
                for path in _paths(tree, row):
                    tokens = [drafts[row][node] for node in path]
                    nodes.append((engine.running[name], length, tokens, logits[row * count + path[-1]]))

    engine.keep = keep_nodes
    result, ranks = probe(engine, oracle, new_tokens), set()
    errors = [result["error"]]
    for request, length, path, logits in nodes:
        cached = [*request.origin_input_ids, *request.output_ids][:length]
        if len(cached) == length:  # the overlap runs a step past a request's end
            errors.append(distance(logits[None], oracle(torch.tensor([cached + path])).logits[0, -1:]).worst_row)
            # SGLang shifts the draft model's tokens by one. So it never sees the first, and a cached prefix ends in a
            # token of the request that left it.
            if len(path) > 1 and not request.cached_tokens:
                scores = oracle(torch.tensor([cached[1:] + path[:-1]])).logits[0, -1]
                ranks.add(int((scores > scores[path[-1]]).sum()))
    return result | {"error": torch.tensor(errors).max().item(), "ranks": ranks, "nodes": len(errors) - 1}


def speculate(model, steps, branches, tokens, flags="", dtype="float32"):
    """The model drafts for itself, so the ranks of its drafts must be below `branches`."""
    oracle = write(model, dtype)
    engine = start(f"{driver.drafting(steps, branches, tokens)} {flags}", dtype)
    result = _probe_trees(engine, oracle, steps + 2)
    # This request's last drafts lie past the end of the context.
    longest = [list(range(3, TINY_PROBE.limits.context - 5))]
    return result | {"error_at_the_end": worst_error(oracle, longest, engine.generate(longest, 6))}


def write_eagle_head():
    """Into the folder "head", for a model of width 128."""
    head = LLAMA.changed(torch_dtype="float32", num_hidden_layers=1, architectures=["LlamaForCausalLMEagle"])
    file = write_model(head, Path("head"), tiny=True) / "model.safetensors"
    weights = {name.removeprefix("model."): x.clone() for name, x in load_file(file).items() if "layers" in name}
    del weights["layers.0.input_layernorm.weight"]
    torch.manual_seed(0)
    save_file(weights | {"fc.weight": torch.randn(128, 256) / 16, "fc.bias": torch.zeros(128)}, file)


def draft_with_eagle(backend):
    """The error of the answers, and the trees that an EAGLE head drafted through a window, without graphs."""
    oracle, trees = write(LLAMA), []
    write_eagle_head()
    engine = start(
        f"""--attention-backend {backend} --speculative-algorithm EAGLE --speculative-draft-model-path head {NO_GRAPHS}
        --speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6
        --speculative-draft-window-size 6 --speculative-draft-sink-size 2"""
    )
    keep, prompts = engine.keep, [[5, 6, 7], list(range(3, 26))]

    def keep_trees(batch, output):
        keep(batch, output)
        if batch.forward_mode.is_target_verify():
            trees.append(batch.spec_info.draft_token.tolist())

    engine.keep = keep_trees
    return worst_error(oracle, prompts, engine.generate(prompts, 3)), trees


def speculate_from_ngrams(dtype="float32"):
    """SGLang's corpus of n-grams is in C++. This one offers the same tree after any text."""
    from sglang.srt.speculative import ngram_worker

    tree = numpy.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])

    def batch_get(names, texts, *_):
        return numpy.array([[text[-1], 7, 8, 9] for text in texts]).flatten(), numpy.tile(tree.flatten(), len(texts))

    ngram_worker.NgramCorpus = lambda **_: unittest.mock.Mock(batch_get=batch_get)
    oracle = write(LLAMA, dtype)
    return _probe_trees(start("--speculative-algorithm NGRAM --speculative-num-draft-tokens 4", dtype), oracle, 3)


def pin_to_triton():
    """The backend's handles, on kernelcat's real kernels in Triton's interpreter."""
    from kernelcat import get_kernel
    from kernelcat.engines.sglang import factory, layers, steps

    for module in (layers, steps):
        for name in ("attention", "paged_attention", "write_paged_kv", "fill_block_tables", "pack_tree_mask"):
            if hasattr(module, name):
                setattr(module, name, get_kernel(f"attention.{name}", "triton"))
    factory.warm_up_metadata = factory.warm_up_layers = lambda *args: None  # the interpreter compiles nothing


def serve_deterministically():
    import kernelcat

    pin_to_triton()
    oracle = write(LLAMA.changed(num_hidden_layers=1), "float16")
    with kernelcat.trace() as calls:
        engine = start("--enable-deterministic-inference --disable-prefill-cuda-graph", "float16")
        prompts = TINY_PROBE.batches(256)[0]
        error = worst_error(oracle, prompts, engine.generate(prompts, 2))
    specs = {spec.label for spec, _, _ in calls.served if spec.op == "attention.paged_attention"}
    return {"error": error, "specs": specs, "radix_cache": not engine.scheduler.tree_cache.disable}
