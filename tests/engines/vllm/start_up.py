"""What vLLM does before it serves. Nothing here imports kernelcat."""

import functools
import os
import pickle
import sys
from pathlib import Path

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

from benchmarks.serving.models import LLAMA
from benchmarks.serving.weights import write_model

_LAYER = {"head_size": 64, "dtype": torch.float16, "kv_cache_dtype": "auto"}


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


def refusals(selections, layers):
    """What is raised for each of `selections`, changes to a layer's description, and of `layers`, their arguments."""
    config = _config("--attention-backend", "KERNELCAT")
    select = functools.partial(_refusal, current_platform.get_attn_backend_cls, config.attention_config.backend)
    found = {name: select(AttentionSelectorConfig(block_size=None, **_LAYER | x)) for name, x in selections.items()}
    with set_current_vllm_config(config):
        return found | {name: _refusal(Attention, 4, 64, 1.0, prefix=name, **more) for name, more in layers.items()}


def on_another_version(version):
    """What is raised for vLLM's own backend, and for ours."""
    vllm.__version__, found = version, []
    for backend in ("TRITON_ATTN", "KERNELCAT"):
        with set_current_vllm_config(_config("--attention-backend", backend)):
            found.append(_refusal(get_attn_backend, **_LAYER))
    return found
