"""Starting the backend, in a scheduler's process."""

from __future__ import annotations

import logging
import os
import time
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_exec

from kernelcat.engines.sglang import compat, drafts, latent
from kernelcat.engines.sglang.backend import KernelcatBackend
from kernelcat.engines.sglang.warming import warm_up_layers, warm_up_metadata

logger = logging.getLogger(__name__)


def create_backend(runner: Any) -> KernelcatBackend:
    """SGLang calls this once the weights are loaded and the cache is allocated, and before it captures any graph."""
    if get_exec().deterministic.enable_deterministic_inference:
        os.environ["KERNELCAT_BATCH_INVARIANT"] = "1"
    if runner.use_mla_backend:
        latent.register_forms()
    if runner.is_draft_worker:
        drafts.register()
    elif mambaish_config(runner.model_config):
        from kernelcat.engines.sglang.recurrent.hybrid import with_our_recurrent_layers

        compat.rewrap_backends(with_our_recurrent_layers)
    compat.allow_hybrids_on_blackwell()
    compat.check_each_step()
    backend = KernelcatBackend(runner)
    logger.info("kernelcat is compiling its kernels, or loading them from Triton's cache.")
    begun = time.perf_counter()
    warm_up_metadata(backend, runner)
    warm_up_layers(backend, runner)
    logger.info("kernelcat is warmed up after %.1f s.", time.perf_counter() - begun)
    return backend
