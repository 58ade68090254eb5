"""The backend classes, from which vLLM learns what we serve and which classes do it."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from kernelcat.engines.vllm import refusals
from kernelcat.engines.vllm.attention import KernelcatImpl
from kernelcat.engines.vllm.metadata import KernelcatBuilder
from kernelcat.engines.vllm.mla import KernelcatMLABuilder, KernelcatMLAImpl
from kernelcat.engines.vllm.sparse import KernelcatSparseImpl
from kernelcat.engines.vllm.sparse_metadata import KernelcatSparseBuilder

_YES: Any = classmethod(lambda cls, *_: True)


class _Backend(AttentionBackend):
    """What all kinds of attention layer have in common."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(refusals.WIDEST_HEADS)
    supports_batch_invariance = supports_non_causal = _YES

    @staticmethod
    def get_name() -> str:
        return "KERNELCAT"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """Any size works. Those that vLLM chooses by itself are multiples of 16, which are the fastest."""
        return [MultipleOf(1)]

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        """vLLM's own checks come after ours, which also say what to use instead."""
        reason = refusals.of_layer(cls.supported_kv_cache_dtypes, **layer)
        return [reason] if reason else super().validate_configuration(**layer)


class KernelcatBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(refusals.PLAIN_CACHES)
    forward_includes_kv_cache_update = False
    supports_attn_type = supports_sliding_window = supports_sink = _YES
    supports_mm_prefix = supports_per_head_quant_scales = _YES
    # The option then reaches `KernelcatImpl`, whose refusal names a backend that has it.
    supports_alibi_sqrt = _YES

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= refusals.WIDEST_HEADS[torch.bfloat16]

    @staticmethod
    def get_impl_cls() -> type[KernelcatImpl]:
        return KernelcatImpl

    @staticmethod
    def get_builder_cls() -> type[KernelcatBuilder]:
        return KernelcatBuilder


class KernelcatMLABackend(_Backend, MLACommonBackend):
    # vLLM's MLA layer takes every fp8 cache for e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[KernelcatMLAImpl]:
        return KernelcatMLAImpl

    @staticmethod
    def get_builder_cls() -> type[KernelcatMLABuilder]:
        return KernelcatMLABuilder


class KernelcatSparseBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*KernelcatMLABackend.supported_kv_cache_dtypes, "fp8_ds_mla"]
    is_mla = is_sparse = _YES

    @staticmethod
    def get_impl_cls() -> type[KernelcatSparseImpl]:
        return KernelcatSparseImpl

    @staticmethod
    def get_builder_cls() -> type[KernelcatSparseBuilder]:
        return KernelcatSparseBuilder


class BackendForLayer(KernelcatBackend):
    """The class behind the name KERNELCAT, which hands each layer to the plain, the MLA or the sparse backend.

    A vLLM backend is only one of these, and a model may have several kinds of layer, as an MLA model with an EAGLE
    draft does. For each kind, vLLM validates the named class, and then at once asks it for the class to import.
    """

    _validated: ClassVar[type[_Backend]] = KernelcatBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        dense = KernelcatMLABackend if layer["use_mla"] else KernelcatBackend
        cls._validated = KernelcatSparseBackend if layer["use_sparse"] else dense
        return cls._validated.validate_configuration(**layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._validated.full_cls_name()
