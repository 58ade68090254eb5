"""A probe for each patch of SGLang. It goes round the patch, and returns whether SGLang would do without it."""

from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import load_plugins

from benchmarks.serving.drivers.sglang import drafting
from benchmarks.serving.models import LLAMA
from kernelcat.engines.sglang import NAME, compat
from kernelcat.engines.sglang.chunks import TOO_LARGE
from tests.engines.hooks import calls_after_the_last_wait
from tests.engines.mock_cuda import returns
from tests.engines.sglang.other_models import see_images
from tests.engines.sglang.scenarios import NO_GRAPHS, start, write


def _start(flags):
    write(LLAMA.changed(num_hidden_layers=1))
    return start(flags)


def _runs(scenario, fault):
    try:
        scenario()
    except ValueError as error:
        if fault not in str(error):
            raise
        return False
    return True


def sglang_step_end():
    engine = _start(NO_GRAPHS)
    return bool(calls_after_the_last_wait(lambda: engine.generate([[5, 6]], 1), AttentionBackend))


def sglang_drafts():
    compat.add_draft_backend = returns(None)
    return _runs(lambda: _start(f"{drafting(2, 1, 3)} {NO_GRAPHS}"), NAME)


def sglang_draft_graphs():
    compat.allow_draft_graphs = returns(None)
    engine = _start(f"{drafting(2, 1, 3)} --disable-prefill-cuda-graph")
    worker = engine.scheduler.draft_worker.draft_worker
    assert worker.cuda_graph_runner is not None
    return worker.cuda_graph_runner_for_draft_extend is not None


def sglang_images():
    compat.keep_images_whole = returns(None)
    return _runs(see_images, TOO_LARGE)


def sglang_linear_layers():
    key = current_platform.get_dispatch_key_name()
    attention_registry.register_oot_linear_attention_backend("GDNAttnBackend", print, key)
    return attention_registry.oot_linear_attention_backend_factory("GDNAttnBackend") is print


def sglang_blackwell_hybrids():
    load_plugins()
    assert NAME in attention_registry.ATTENTION_BACKENDS
    return NAME in attention_registry.HYBRID_GDN_SM100_BACKENDS
