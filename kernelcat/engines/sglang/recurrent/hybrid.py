"""Choosing whose kernels run a hybrid model's recurrent layers, and joining ours to the attention backend."""

from __future__ import annotations

import logging
import time
from typing import Any

from sglang.srt.arg_groups.overrides import caller_supplied
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from kernelcat.engines.sglang.backend import KernelcatBackend
from kernelcat.engines.sglang.recurrent.mixers import GatedDeltaBackend, KimiDeltaBackend, Mamba2Backend
from kernelcat.engines.sglang.recurrent.warming import warm_up_recurrent_layers

logger = logging.getLogger(__name__)

# By the start of an architecture's name. Other models share SGLang's backends with these, but change their arithmetic
# or reach into their metadata.
_BACKENDS = {
    "Qwen3Next": GatedDeltaBackend,
    "Qwen3_5": GatedDeltaBackend,
    "KimiLinear": KimiDeltaBackend,
    "NemotronHForCausalLM": Mamba2Backend,
}
_PHASES = ("decode", "prefill", "verify")


class HybridBackend(HybridLinearAttnBackend):
    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: Tensor,
        mamba_track_indices: Tensor | None,
        mamba_steps_to_track: Tensor | None,
        model: Any,
        req_pool_indices: Tensor | None = None,
        state_slots: Any = None,
    ) -> None:
        requests = len(last_correct_step_indices)
        slots = state_slots or self.forward_state_slots(requests, mamba_track_indices)
        tracked = None if mamba_track_indices is None else (mamba_steps_to_track, slots.track[:requests])
        self.linear_attn_backend.commit(slots.working[:requests], last_correct_step_indices, tracked)


def _obstacles(runner: Any, attention: Any) -> list[str]:
    """The settings that ask for SGLang's own kernels, or for something that only they do."""
    mamba, speculates = get_exec().mamba, not runner.spec_algorithm.is_none()
    # SGLang fills in some of these itself, so the resolved settings do not say what was asked for.
    settings = {
        f"--linear-attn-{phase}-backend": caller_supplied(runner.server_args, f"linear_attn_{phase}_backend")
        for phase in _PHASES
    }
    settings |= {
        "--linear-attn-backend": mamba.linear_attn_backend != "triton",
        "--mamba-backend": mamba.mamba_backend != "triton",
        "--enable-linear-replayssm": mamba.enable_linear_replayssm,
        "--enable-linear-replayssm-spec": mamba.enable_linear_replayssm_spec,
        "--enable-mamba-cache-stochastic-rounding": mamba.enable_mamba_cache_stochastic_rounding,
        # Our recurrent kernels have no batch-invariant form.
        "--enable-deterministic-inference": get_exec().deterministic.enable_deterministic_inference,
        # Other batches are verified there before this one is committed.
        "speculation in a pipeline": speculates and get_parallel().pp_size > 1,
        "a second attention backend": not isinstance(attention, KernelcatBackend),
    }
    return [setting for setting, used in settings.items() if used]


def with_our_recurrent_layers(runner: Any, wrapped: Any) -> Any:
    """`wrapped` is what SGLang has built around the attention backend. A draft model runs no recurrent layers."""
    if not isinstance(wrapped, HybridLinearAttnBackend) or runner.is_draft_worker:
        return wrapped
    attention, architecture = wrapped.full_attn_backend, runner.model_config.hf_config.architectures[0]
    kind = next((kind for start, kind in _BACKENDS.items() if architecture.startswith(start)), None)
    obstacles = _obstacles(runner, attention) if kind else [f"the architecture {architecture}"]
    if kind is None or obstacles:
        logger.warning("kernelcat leaves the linear layers on SGLang's kernels, because of %s.", ", ".join(obstacles))
        return wrapped
    begun, backend = time.perf_counter(), kind(runner, attention)
    warm_up_recurrent_layers(backend, runner.dtype)
    logger.info(
        "kernelcat runs the linear layers in place of SGLang's kernels, and has warmed them up in %.1f s.",
        time.perf_counter() - begun,
    )
    return HybridBackend(attention, backend, wrapped.full_attn_layers)
