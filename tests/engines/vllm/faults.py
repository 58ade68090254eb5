"""A probe for each patch of vLLM. It goes round the patch, and returns whether vLLM would do without it."""

import pickle

from vllm import SamplingParams, plugins
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import PluggableLayer
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from benchmarks.serving.models import LLAMA
from kernelcat_entry_points import vllm as entry_point
from tests.engines.hooks import calls_after_the_last_wait
from tests.engines.vllm import serving


def _start():
    return serving.start(serving._folder(LLAMA.changed(num_hidden_layers=1)), "NONE")


def vllm_name():
    """Unpickles a registered member where it is not registered yet, as in a spawned worker."""
    member = AttentionBackendEnum.register("PROBE", "probe.Backend")
    pickled = pickle.dumps(member)
    del AttentionBackendEnum._member_map_["PROBE"], AttentionBackendEnum._value2member_map_[member.value]
    delattr(AttentionBackendEnum, "PROBE")
    try:
        pickle.loads(pickled)
    except (ValueError, AttributeError):
        return False
    return True


def vllm_step_end():
    llm, one_token = _start(), SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    backend = AttentionBackend, AttentionImpl, AttentionMetadataBuilder
    return bool(calls_after_the_last_wait(lambda: llm.generate({"prompt_token_ids": [5, 6]}, one_token), *backend))


def vllm_layers():
    """The public way needs layers that are pluggable, and a plug-in that knows the chosen backend when it runs."""
    from kernelcat.engines.vllm import delta_net, mamba2, sparse_layer

    configs, register = [], entry_point.register
    entry_point.register = lambda: (configs.append(get_current_vllm_config_or_none()), register())
    plugins.plugins_loaded = False
    _start()
    assert configs
    ours = delta_net.KernelcatDeltaNet, mamba2.KernelcatMamba2, sparse_layer.KernelcatSparseAttention
    return any(configs) and all(issubclass(kind, PluggableLayer) for kind in (*ours, sparse_layer.KernelcatIndexCache))
