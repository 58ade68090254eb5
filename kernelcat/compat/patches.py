"""Every change that kernelcat makes to another library, and every private name of one that it uses.

The patches of Triton and Inductor read their versions from here. `kernelcat doctor` and docs/patches.md print these
records, and a test fails when a library no longer has the fault that a patch is for.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

TESTED_TRITON = ">=3.6,<3.10"
"""With any other Triton, every launch takes Triton's own path, and none is recorded."""


def is_within(version: str, versions: str) -> bool:
    """A development build counts as the release that it leads to."""
    return Version(version).base_version in SpecifierSet(versions)


@dataclass(frozen=True)
class Patch:
    """A change to another library.

    Attributes:
        library: the name of its package.
        versions: those that need it. The range stays open until a release is known to have mended the fault.
        changes: what is replaced or added.
        acts: where and from when.
        fault: what would go wrong without it.
        home: the module that makes the change.
    """

    name: str
    library: str
    versions: str
    changes: str
    acts: str
    fault: str
    home: str

    def applies_to(self, version: str) -> bool:
        return is_within(version, self.versions)


@dataclass(frozen=True)
class PrivateUse:
    """Private `names` of a library that the module or package `home` uses, but leaves as they are."""

    library: str
    names: str
    purpose: str
    home: str


_COMPILED = "In the whole process, from the first use of one of our Triton kernels"
_INTERPRETED = "In the whole process, only under `TRITON_INTERPRET=1`"
_TRACED = "In the whole process, once `torch.compile` has traced an op that writes"
_CHOSEN = "Only if the engine is started with kernelcat's backend"
_AHEAD = "In the calling thread, during `warm_up`, `kernelcat compile` and `kernelcat verify`"

_PATCHES = (
    Patch(
        "cache-key-order",
        "triton",
        ">=3.6,<3.8",
        "`DependenciesFinder._update_hash`",
        _COMPILED,
        "A kernel's key in the disk cache depends on which kernels ran before it.",
        "kernelcat.kernels.triton.compat.cache_keys",
    ),
    Patch(
        "cache-key-addresses",
        "triton",
        ">=3.6,<3.8",
        "`DependenciesFinder.record_reference`",
        _COMPILED,
        "A kernel's key in the disk cache depends on where modules lie in memory.",
        "kernelcat.kernels.triton.compat.cache_keys",
    ),
    Patch(
        "gluon-leak",
        "triton",
        ">=3.9",
        "One more attribute of Gluon's `BlockedLayout`",
        "In the whole process, from the first use of a Hopper kernel",
        'A process that has compiled Gluon prints "nanobind: leaked" when it ends.',
        "kernelcat.kernels.triton.compat.gluon",
    ),
    Patch(
        "launch-interception",
        "triton",
        ">=3.6",
        "`JITFunction.run` and `_do_compile`, and `ASTSource.make_ir`",
        _AHEAD,
        "`jit_cache_hook` cannot hold back a kernel that is already compiled, and raises on some constants. No hook "
        "tells beforehand whether the disk cache has a kernel.",
        "kernelcat.kernels.triton.compat.interception",
    ),
    Patch(
        "older-cards",
        "triton",
        ">=3.6",
        "`CUDABackend.make_cubin` and `hash`, and the driver's target and limit on shared memory",
        "In the whole process, only under `verify --as` and the serving grid's `--as`",
        "With `TRITON_OVERRIDE_ARCH`, the PTX is still made for this card, and not for the older one.",
        "kernelcat.kernels.triton.compat.posing",
    ),
    Patch(
        "interpreter-floats",
        "triton",
        ">=3.6",
        "`InterpreterBuilder.binary_op`, `cast_impl`, `create_dot`, `create_fp_to_fp` and `get_bf16`",
        _INTERPRETED,
        "The interpreter computes with the bits of bf16 values, and converts to bf16 and fp8 otherwise than a GPU.",
        "kernelcat.kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-maximum",
        "triton",
        ">=3.6,<3.8",
        "`InterpreterBuilder.create_maxnumf` and `create_minnumf`",
        _INTERPRETED,
        "`tl.maximum` and `tl.minimum` return NaN where a GPU returns the other operand.",
        "kernelcat.kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-constants",
        "triton",
        ">=3.6",
        "The binary operators of `tl.constexpr`",
        _INTERPRETED,
        "A constant combined with a tensor gives no tensor, and some operators refuse a number on their left.",
        "kernelcat.kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-integers",
        "triton",
        ">=3.6",
        "`interpreter._implicit_cvt`",
        _INTERPRETED,
        "Arithmetic on an argument between 2^31 and 2^32 wraps round.",
        "kernelcat.kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-loops",
        "triton",
        ">=3.6,<3.7",
        "`interpreter._patch_lang_tensor`",
        _INTERPRETED,
        "With NumPy 2.4 a kernel cannot loop to a bound that is known only at run time.",
        "kernelcat.kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-calls",
        "triton",
        ">=3.6",
        "`interpreter._patch_lang` and `GridExecutor.__call__`",
        _INTERPRETED,
        "NumPy warns about lanes that are masked off, and every nested call sets the language up again.",
        "kernelcat.kernels.triton.compat.interpreter",
    ),
    Patch(
        "dynamo-views",
        "torch",
        ">=2.10",
        "`OutputGraph.compiler_fn`",
        "In each graph with an op that writes, or whose inputs require gradients",
        "A graph that was compiled for one layer's views of a pool writes to that layer when given another's.",
        "kernelcat.compat.dynamo",
    ),
    Patch(
        "inductor-slices",
        "torch",
        ">=2.10",
        "`auto_functionalize.try_use_slice`",
        _TRACED,
        "An op writes to the wrong slice of a tensor that does not begin its storage.",
        "kernelcat.compat.inductor",
    ),
    Patch(
        "inductor-symbolic-offsets",
        "torch",
        ">=2.10",
        "A lowering of `sym_storage_offset`",
        _TRACED,
        "With dynamic sizes, a view's offset is taken for 0.",
        "kernelcat.compat.inductor",
    ),
    Patch(
        "inductor-input-offsets",
        "torch",
        ">=2.10,<2.13",
        "The lowering of `as_strided`",
        _TRACED,
        "An input's own offset is counted twice.",
        "kernelcat.compat.inductor",
    ),
    Patch(
        "continuous-batching",
        "transformers",
        ">=5.17",
        "`ContinuousBatchingManager.switch_to_cb_friendly_attn`",
        "In the whole process, from `register_transformers()`",
        "`generate_batch` refuses an attention implementation that it does not know, or replaces it.",
        "kernelcat.compat.huggingface",
    ),
    Patch(
        "minimax-m3-padding",
        "transformers",
        ">=5.27",
        "`MiniMaxM3VLAttention.forward`",
        "In the whole process, from `register_transformers()`",
        "A sparse layer hands over its blocks without a mask, so padding within a block would be attended to.",
        "kernelcat.compat.huggingface",
    ),
    Patch(
        "deepseek-v4-window",
        "transformers",
        ">=5.17",
        "`DeepseekV4Attention.forward`",
        "In the whole process, from `register_transformers()`",
        "A layer hands over no indices, but one dense mask of its tokens and its compressed entries.",
        "kernelcat.compat.huggingface",
    ),
    Patch(
        "dropped-offsets",
        "transformers",
        ">=5.17",
        "`forward` of the models of Falcon, Nemotron and StableLM",
        "In the whole process, from `register_transformers()`",
        "They take `cu_seq_lens_q` and drop it, so packed sequences would attend to each other.",
        "kernelcat.compat.huggingface",
    ),
    Patch(
        "vllm-name",
        "vllm",
        "==0.36.*",
        "`__reduce_ex__` of our own member of `AttentionBackendEnum`",
        "In every process that loads vLLM's plug-ins",
        "A spawned worker cannot unpickle its config, since it loads the plug-ins later.",
        "kernelcat_entry_points.vllm",
    ),
    Patch(
        "vllm-step-end",
        "vllm",
        "==0.36.*",
        "`get_output` of `AsyncOutput` and `AsyncPoolingOutput`",
        _CHOSEN,
        "A backend is not told when a step ends, so tokens that follow from a bad index would reach a client.",
        "kernelcat.engines.vllm.compat",
    ),
    Patch(
        "vllm-layers",
        "vllm",
        "==0.36.*",
        "The class of each `QwenGatedDeltaNetAttention`, `MambaMixer2`, `DeepseekV32Attention` and "
        "`DeepseekV32IndexerCache`, which becomes our subclass",
        f"{_CHOSEN}, once the weights are loaded",
        "These layers call their own kernels, and a plug-in can replace them only before it knows the chosen backend.",
        "kernelcat.engines.vllm.compat",
    ),
    Patch(
        "sglang-step-end",
        "sglang",
        "==1.0.*",
        "`SchedulerOutputStreamer.stream_output`",
        _CHOSEN,
        "A backend is not told when a step ends, so tokens that follow from a bad index would reach a client.",
        "kernelcat.engines.sglang.compat",
    ),
    Patch(
        "sglang-drafts",
        "sglang",
        "==1.0.*",
        "`DraftBackendFactory._create_backend`",
        f"{_CHOSEN}, in a draft worker",
        "The table of backends for draft models is closed.",
        "kernelcat.engines.sglang.compat",
    ),
    Patch(
        "sglang-draft-graphs",
        "sglang",
        "==1.0.*",
        "`TritonAttnBackend`, which gets one of our classes as a virtual subclass",
        f"{_CHOSEN}, in a draft worker",
        "A draft model extends by the accepted tokens without a CUDA graph.",
        "kernelcat.engines.sglang.compat",
    ),
    Patch(
        "sglang-blackwell-hybrids",
        "sglang",
        "==1.0.*",
        "`HYBRID_GDN_SM100_BACKENDS`, which gets our name",
        _CHOSEN,
        "On sm100, SGLang refuses a plug-in's backend for Gated DeltaNet models.",
        "kernelcat.engines.sglang.compat",
    ),
    Patch(
        "sglang-images",
        "sglang",
        "==1.0.*",
        "`PrefillAdder._check_prefill_budget` and `_add_chunked_req`, `validate_input_length`, and the model's "
        "`prepare_attn_masks`",
        f"{_CHOSEN}, for models whose image tokens see each other",
        "A chunk of a prompt may end inside an image, whose first tokens then miss its last.",
        "kernelcat.engines.sglang.compat",
    ),
    Patch(
        "sglang-linear-layers",
        "sglang",
        "==1.0.*",
        "`attention_backend_setup.attn_backend_wrapper`",
        f"{_CHOSEN}, for hybrid models",
        "On CUDA, a plug-in cannot choose the backend of a model's linear layers.",
        "kernelcat.engines.sglang.compat",
    ),
)

PATCHES = {patch.name: patch for patch in _PATCHES}

PRIVATE_USES = (
    PrivateUse(
        "triton",
        "The order of the arguments of `CompiledKernel.run`, and `packed_metadata`",
        f"Repeats a launch in less host time. Used only with Triton {TESTED_TRITON}.",
        "kernelcat.kernels.triton",
    ),
    PrivateUse(
        "triton",
        "`driver._active`, `_get_np_dtype` and Gluon's `_reinterpret`",
        "See and restore the driver, serve the patches above, and stand for a name that Triton 3.9 made public.",
        "kernelcat.kernels.triton.compat",
    ),
    PrivateUse(
        "torch",
        "`_C._cuda_getDevice`, `_cuda_getCurrentRawStream`, `_any_requires_grad`, `_DisableAutocast` and "
        "`forward_ad._current_level`",
        "The public forms take much of a call's host time.",
        "kernelcat.compat.pytorch",
    ),
    PrivateUse(
        "torch",
        "`_C._set_deterministic_algorithms`, `_disable_dynamo` and `_dynamo_marked_constant`",
        "The public forms import the compiler. `verify` turns deterministic mode on in the process while it runs.",
        "kernelcat.compat.pytorch",
    ),
    PrivateUse(
        "torch",
        "`_base`, `_version`, `_backward_cls`, `_backward_hooks`, `_unsafe_preserve_version_counter`, and "
        "`_autograd._get_creation_meta` and `_set_creation_meta`",
        "Make a backward pass through a written view raise, and find the inputs that a graph changes.",
        "kernelcat.compat.pytorch",
    ),
    PrivateUse(
        "torch",
        "`_dynamo.graph_break` and `maybe_mark_dynamic`, `DynamicInt`, `Library._destroy`, `_forward_pre_hooks`, "
        "`_construct_storage_from_data_pointer`, `utils._pytree` and `utils._python_dispatch`",
        "They have no public form.",
        "kernelcat.compat.pytorch",
    ),
    PrivateUse(
        "torch",
        "`_dynamo`, `_dynamo_source`, `_guards`, `_subclasses`, `_inductor` and `_higher_order_ops`",
        "Serve the patches above.",
        "kernelcat.compat",
    ),
    PrivateUse(
        "torch",
        "`Module._apply`",
        "Our layers override it, to keep their tables' precision.",
        "kernelcat.layers.attention",
    ),
    PrivateUse("transformers", "`_attn_implementation`", "Serves the patches above.", "kernelcat.compat.huggingface"),
    PrivateUse(
        "vllm",
        "`_q_scale`, `_k_scale`, `_v_scale`, `_prefill_backend` and `_prefill_metadata`",
        "They are how vLLM gives every backend its scales and its prefill step.",
        "kernelcat.engines.vllm",
    ),
    PrivateUse(
        "vllm",
        "`_forward_core`",
        "Our subclass of the Gated DeltaNet layer overrides it.",
        "kernelcat.engines.vllm.delta_net",
    ),
    PrivateUse(
        "sglang",
        "`_attn_output`",
        "It is how SGLang gives every backend a graph's output buffer.",
        "kernelcat.engines.sglang",
    ),
    PrivateUse(
        "Python",
        "`os.environ._data`, `__spec__._initializing`, `_at_fork_reinit` and `sys._getframe`",
        "Read settings quickly, notice an import in progress, renew locks after a fork, and find a warning's caller.",
        "kernelcat.registry",
    ),
)


def active() -> list[Patch]:
    """The patches that the installed packages need. It reads their metadata, and imports none of them."""
    versions = {}
    for library in {patch.library for patch in _PATCHES}:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return [patch for patch in _PATCHES if patch.library in versions and patch.applies_to(versions[patch.library])]
