"""Routes SGLang's attention ops to kernelcat. Once this is installed, SGLang calls `route` in each of its processes.

SGLang's registry refuses a second spec of one backend, and its server imports kernels from their modules without
asking the registry. So this replaces the function that each spec points at, which serves both ways of reaching it.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import os
import sys
from typing import Any, NamedTuple

import kernelcat

_logger = logging.getLogger(__name__)

# SGLang 0.5.20 declares these with `**kwargs` alone, which they pass on to a function whose name ends in "_fast".
_FORWARDERS = ("attention.transform_index_page_table_decode", "attention.transform_index_page_table_prefill")
# The processes that run a model. The others start new engines, which must not inherit this one's mode.
_MODEL_ROLES = ("scheduler", "encoder")
_INVARIANT = "KERNELCAT_BATCH_INVARIANT"


class _Route(NamedTuple):
    op: str
    theirs: Any
    ours: Any


_routes: list[_Route] = []


def _their_signature(op: str, theirs: Any) -> inspect.Signature:
    signature = inspect.signature(getattr(theirs, "fn", theirs))  # a bare Triton kernel keeps its function in `fn`
    if op in _FORWARDERS and list(signature.parameters) == ["kwargs"]:
        return inspect.signature(getattr(sys.modules[theirs.__module__], f"{theirs.__name__}_fast"))
    return signature


def _misfit(theirs: inspect.Signature, ours: inspect.Signature) -> str | None:
    """Why some call that is valid for SGLang's function would fail, or mean something else, with kernelcat's."""
    if unknown := [name for name in theirs.parameters if name not in ours.parameters]:
        return f"kernelcat does not take {', '.join(unknown)}"
    positional = [p.name for p in ours.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for place, p in enumerate(theirs.parameters.values()):
        if p.kind is p.POSITIONAL_OR_KEYWORD and positional[place : place + 1] != [p.name]:
            return f"kernelcat takes {p.name} in another place"
        if p.default is not p.empty and p.default != ours.parameters[p.name].default:
            return f"kernelcat has another default for {p.name}"
    # A function that takes `**kwargs` may be given any of our further arguments.
    if not any(p.kind is p.VAR_KEYWORD for p in theirs.parameters.values()):
        for p in ours.parameters.values():
            if p.name not in theirs.parameters and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
                return f"kernelcat also needs {p.name}"
    return None


def _rebind(replacements: dict[int, Any]) -> None:
    """Replace the objects with these ids, in the functions' own modules and in those that have imported them."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and module is not None:
            names = vars(module)
            names.update({key: replacements[id(old)] for key, old in list(names.items()) if id(old) in replacements})
    importlib.import_module("sglang.kernels.selector")._resolve.cache_clear()  # 1.0.1 has no public way


def _say_left(reasons: dict[str, str]) -> None:
    # A warning, since plug-ins run before SGLang sets up its logging.
    if reasons:
        lines = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
        _logger.warning("kernelcat leaves these ops to SGLang:%s", lines)


def _keep_deterministic() -> None:
    """Use only batch-invariant kernels in this process, and give back the ops that have none."""
    os.environ[_INVARIANT] = "1"
    returned = [r for r in _routes if not any(spec.batch_invariant for spec in kernelcat.list_kernels(r.op))]
    _routes[:] = [r for r in _routes if r not in returned]
    _rebind({id(r.ours): r.theirs for r in returned})
    _say_left({r.op: "kernelcat has no batch-invariant kernel" for r in returned})


def _after_publish(context: Any, server_args: Any, *, role: str, **_: Any) -> None:
    """Plug-ins run before a process knows its settings. SGLang's `publish` is what tells it."""
    settings = importlib.import_module("sglang.srt.runtime_context").get_exec
    if role in _MODEL_ROLES and settings().deterministic.enable_deterministic_inference:
        _keep_deterministic()


def route(pattern: str | None = None) -> list[str]:
    """Route the ops that both libraries have, or those of them that `pattern` names, and return their names.

    An op stays SGLang's unless kernelcat takes all of its arguments, and a warning says so.
    """
    importlib.import_module("sglang.kernels.ops.attention")  # fills the registry
    registry = importlib.import_module("sglang.kernels.registry").registry
    ops = dict.fromkeys(spec.op for spec in kernelcat.list_kernels(pattern))
    left = {}
    for op in [op for op in ops if op not in {r.op for r in _routes}]:
        kernel = kernelcat.get_kernel(op)
        for spec in registry.get(op):
            try:
                theirs = spec.load()
            except Exception as error:  # its module is for another platform, and the server cannot import it either
                left[op] = f"{spec.target} cannot be imported: {error!r}"
                continue
            if misfit := _misfit(_their_signature(op, theirs), inspect.signature(kernel)):
                left[op] = misfit
                continue
            # SGLang's layers share one RoPE table because its builder remembers what it returned.
            remembers = getattr(theirs, "cache_parameters", None)
            _routes.append(_Route(op, theirs, functools.lru_cache(**remembers())(kernel) if remembers else kernel))
    _rebind({id(r.theirs): r.ours for r in _routes})
    _say_left(left)

    # A deterministic server sets this for the processes that it starts, so they know before they publish.
    deterministic = importlib.import_module("sglang.srt.environ").envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get()
    if deterministic or os.environ.get(_INVARIANT) == "1":
        _keep_deterministic()
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry").HookRegistry
    hooks.register("sglang.srt.runtime_context.publish", _after_publish)

    routed = [r.op for r in _routes if r.op in ops]
    _logger.info("Routed %d attention ops to kernelcat", len(routed))
    return routed
