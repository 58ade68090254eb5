"""What vLLM does before it serves. Nothing here imports kernelcat."""

import contextlib
import functools
import os
import pickle
import sys
from pathlib import Path

import torch
import vllm
from torch import nn
from vllm.compilation.backends import set_model_tag
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

from benchmarks.serving.models import LLAMA
from benchmarks.serving.weights import write_model

_LAYER = {"head_size": 64, "dtype": torch.float16, "kv_cache_dtype": "auto"}
_SPARSE = {"use_mla": True, "use_sparse": True, "head_size": 576}


def _config(*flags):
    """From the command line of `vllm serve`."""
    model = str(write_model(LLAMA, Path("model").resolve(), tiny=True))
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args([model, "--skip-tokenizer-init", *flags])
    arguments.model = arguments.model_tag
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


def chosen(flag):
    """The backends of a plain and an MLA layer, the pickled choice, and whether kernelcat has left any trace."""
    config = _config("--attention-backend", flag)
    with set_current_vllm_config(config):
        kinds = (
            [_LAYER, _LAYER | {"head_size": 576, "use_mla": True}, _LAYER] if flag.lower() == "kernelcat" else [_LAYER]
        )
        names = [get_attn_backend(**kind).__name__ for kind in kinds]
    traces = [name for name in (*sys.modules, *os.environ) if name.lower().split(".")[0].startswith("kernelcat")]
    return names, pickle.dumps(config.attention_config.backend), traces


def _refusal(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (ValueError, RuntimeError) as error:
        return str(error)


def refusals(selections, layers, sparse):
    """What is raised for `selections` and `sparse`, changes to a layer's description, and for `layers`, arguments."""
    config = _config("--attention-backend", "KERNELCAT")
    select = functools.partial(_refusal, current_platform.get_attn_backend_cls, config.attention_config.backend)

    def refusal(changes, model_type="llama"):
        config.model_config.hf_text_config.model_type = model_type
        return select(AttentionSelectorConfig(block_size=None, **_LAYER | changes))

    with set_current_vllm_config(config):
        found = {name: refusal(changes) for name, changes in selections.items()}
        found |= {name: _refusal(Attention, 4, 64, 1.0, prefix=name, **more) for name, more in layers.items()}
        return found | {name: refusal(_SPARSE | changes, "deepseek_v32") for name, changes in sparse.items()}


def refusals_without_the_selector(cache_dtypes):
    """MiMo-V2 hands its layers the class behind the flag, so vLLM does not validate them."""
    config, found = _config("--attention-backend", "KERNELCAT"), {}
    layer = {"cache_config": config.cache_config, "attn_backend": config.attention_config.backend.get_class()}
    with set_current_vllm_config(config):
        for name in cache_dtypes:
            config.cache_config.cache_dtype = name
            found[name] = _refusal(Attention, 4, 64, 1.0, prefix=name, head_size_v=32, **layer)
    return found


def taken_over(cases):
    """The recurrent layers that are ours once weights are loaded. A case is a backend, a draft's tag and flags."""
    found = {}
    for name, (backend, tag, *flags) in cases.items():
        config = _config("--attention-backend", backend, *flags)
        layers = {"delta": nn.Module.__new__(QwenGatedDeltaNetAttention), "mamba": nn.Module.__new__(MambaMixer2)}
        for layer in layers.values():
            vars(layer).update(activation="silu", conv_kernel_size=4, ssm_state_size=128, ssm_state_quantized=False)
        config.compilation_config.static_forward_context.update(layers)
        with set_current_vllm_config(config), set_model_tag(tag) if tag else contextlib.nullcontext():
            Attention(4, 64, 1.0, prefix=name).process_weights_after_loading()
        found[name] = [kind for kind, layer in layers.items() if type(layer).__module__.startswith("kernelcat.")]
    return found


def on_another_version(version):
    """What is raised for vLLM's own backend, and for ours."""
    vllm.__version__, found = version, []
    for backend in ("TRITON_ATTN", "KERNELCAT"):
        with set_current_vllm_config(_config("--attention-backend", backend)):
            found.append(_refusal(get_attn_backend, **_LAYER))
    return found
