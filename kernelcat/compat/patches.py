"""Every change that kernelcat makes to another library, and every private name of one that it uses.

The code that makes a change reads its versions from here. `kernelcat doctor` and docs/patches.md print these records,
and tests/compat fails when a library no longer has the fault that a patch is for.
"""

from __future__ import annotations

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
    """A change to another library, or a way round one of its faults.

    Attributes:
        library: the name of its package.
        versions: those that need it. The range stays open until a release is known to have mended the fault.
        changes: what is replaced or added.
        acts: where and from when.
        fault: what would go wrong without it.
        home: the module that makes the change, within `kernelcat`.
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


_COMPILED = "In the whole process, from the first use of a Triton kernel"
_INTERPRETED = "In the whole process, only under `TRITON_INTERPRET=1`"
_AHEAD = "In the calling thread, during `warm_up` and `kernelcat compile`"

_PATCHES = (
    Patch(
        "cache-key-order",
        "triton",
        ">=3.6,<3.8",
        "`DependenciesFinder._update_hash`",
        _COMPILED,
        "A kernel's key in the disk cache depends on which kernels ran before it.",
        "kernels.triton.compat.cache_keys",
    ),
    Patch(
        "cache-key-addresses",
        "triton",
        ">=3.6,<3.8",
        "`DependenciesFinder.record_reference`",
        _COMPILED,
        "A kernel's key in the disk cache depends on where modules lie in memory.",
        "kernels.triton.compat.cache_keys",
    ),
    Patch(
        "gluon-leak",
        "triton",
        ">=3.9",
        "One more attribute of Gluon's `BlockedLayout`",
        "In the whole process, from the first use of a Hopper kernel",
        'A process that has compiled Gluon prints "nanobind: leaked" when it ends.',
        "kernels.triton.compat.gluon",
    ),
    Patch(
        "launch-interception",
        "triton",
        ">=3.6",
        "`JITFunction.run` and `_do_compile`",
        _AHEAD,
        "`jit_cache_hook` cannot hold back a kernel that is already compiled, and raises on some constants.",
        "kernels.triton.compat.interception",
    ),
    Patch(
        "interpreter-floats",
        "triton",
        ">=3.6",
        "`InterpreterBuilder.binary_op`, `cast_impl`, `create_dot`, `create_fp_to_fp` and `get_bf16`",
        _INTERPRETED,
        "It computes with the bits of bf16 values, and converts to bf16 and fp8 otherwise than a GPU.",
        "kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-maximum",
        "triton",
        ">=3.6,<3.8",
        "`InterpreterBuilder.create_maxnumf` and `create_minnumf`",
        _INTERPRETED,
        "`tl.maximum` and `tl.minimum` return NaN where a GPU returns the other operand.",
        "kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-constants",
        "triton",
        ">=3.6",
        "The binary operators of `tl.constexpr`",
        _INTERPRETED,
        "A constant combined with a tensor gives no tensor, and some operators refuse a number on their left.",
        "kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-integers",
        "triton",
        ">=3.6",
        "`interpreter._implicit_cvt`",
        _INTERPRETED,
        "Arithmetic on an argument between 2^31 and 2^32 wraps round.",
        "kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-loops",
        "triton",
        ">=3.6,<3.7",
        "`interpreter._patch_lang_tensor`",
        _INTERPRETED,
        "With NumPy 2.4 it cannot loop to a bound that is known only at run time.",
        "kernels.triton.compat.interpreter",
    ),
    Patch(
        "interpreter-calls",
        "triton",
        ">=3.6",
        "`interpreter._patch_lang` and `GridExecutor.__call__`",
        _INTERPRETED,
        "NumPy warns about lanes that are masked off, and every nested call sets the language up again.",
        "kernels.triton.compat.interpreter",
    ),
)

PATCHES = {patch.name: patch for patch in _PATCHES}
