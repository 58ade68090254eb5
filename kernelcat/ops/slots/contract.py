"""The options, checks and limits that the attention ops share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, KERNEL_FLOATS
from kernelcat.ops.common.specs import Dtypes, register_triton
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.spec import Rule

KV_SCALES = Feature("kv_scales", lambda a: a.k_scale != 1 or a.v_scale != 1, {"k_scale": 1.0, "v_scale": 1.0})
LOGIT_CAP = Feature("logit_cap", lambda a: a.logit_cap > 0, {"logit_cap": 0.0})
XAI_TEMPERATURE = Feature("xai_temperature", lambda a: a.xai_temperature_len > 0, {"xai_temperature_len": -1})
SCORE_MOD = Feature("score_mod", lambda a: a.score_mod is not None, {"score_mod": None})
SINKS = Feature("sinks", lambda a: a.sinks is not None, {"sinks": None})
SCORE_FEATURES = (KV_SCALES, LOGIT_CAP, XAI_TEMPERATURE, SCORE_MOD, SINKS)

HAS_TWIN = Rule(
    "a score_mod with a `torch_twin` attribute",
    lambda a: a.score_mod is None or callable(getattr(a.score_mod, "torch_twin", None)),
)


def addressable(v: str) -> Rule:
    """Offsets are 64-bit, but the row numbers that they are formed from are not."""
    return Rule("fewer than 2^31 rows of keys", lambda a: getattr(a, v).shape[0] < 2**31)


def core_widths(widths: Callable[[Arguments], tuple[torch.Tensor, int]]) -> Rule:
    """What the Triton attention core can hold in the shared memory of every card, given queries and a value dim."""

    def fits(a: Arguments) -> bool:
        query, v_dim = widths(a)
        widest = (320, 256) if query.itemsize == 4 else (640, 512)
        return query.shape[-1] <= widest[0] and v_dim <= widest[1]

    return Rule("head dims of at most 640/512, or 320/256 in fp32", fits)


def core_limits(q: str, v: str) -> tuple[Rule, ...]:
    """The core's limits, for the arguments so named."""
    return core_widths(lambda a: (getattr(a, q), getattr(a, v).shape[-1])), addressable(v)


def register_core(op: Op, target: str, *, q: str, v: str, **fields: Any) -> None:
    """Declare a launcher over the Triton core, and its batch-invariant twin."""
    roles = {"kv": KERNEL_FLOATS + FP8} if "kv" in op.roles else {}
    register_twins(op, target, roles, **{"can_use": core_limits(q, v), **fields})


def register_twins(op: Op, target: str, roles: Mapping[str, Dtypes], **fields: Any) -> None:
    """Declare `target`, and `target_unsplit` as batch-invariant."""
    register_triton(op, target, KERNEL_FLOATS, roles, description="Shares the keys evenly between SMs", **fields)
    register_triton(
        op,
        f"{target}_unsplit",
        KERNEL_FLOATS,
        roles,
        name="unsplit",
        priority=5,
        description="One tile shape, with the same bits whether or not a request's keys are split",
        batch_invariant=True,
        **fields,
    )


def check_queries(c: Checker, name: str, shape: str) -> torch.Tensor:
    q = c.tensor(name, shape, FLOATS, dense_rows=True)
    if c["D"] < 1 or c["Hq"] < 1:
        fail(name, "at least one head, of width 1 or more", list(q.shape))
    return q


def check_output(c: Checker, name: str, shape: str, q: torch.Tensor) -> None:
    c.tensor(name, shape, (q.dtype, torch.float32), dense_rows=True, written=True)


def check_caches(c: Checker, q: torch.Tensor, *, read: bool = True) -> None:
    """Caches that the call does not `read` may have any heads and widths."""
    keys = c.tensor(
        "k_buffer", "slots Hkv D" if read else "slots _ _", (q.dtype, torch.bfloat16, *FP8), dense_rows=True
    )
    c.groups("k_buffer")
    c.tensor("v_buffer", "slots Hkv Dv" if read else "slots _ _", keys.dtype, dense_rows=True)


def check_scoring(c: Checker, rows: str) -> None:
    """The arguments of the score steps. `rows` names the axis that counts the rows of q."""
    for name in ("k_scale", "v_scale", "logit_cap"):
        c.number(name)
    if c.integer("xai_temperature_len") == 1:
        fail("xai_temperature_len", "a length above 1, since its logarithm divides", 1)
    c.tensor("sinks", "Hq", FLOATS, optional=True)
    if (score_mod := c.value("score_mod")) is not None:
        if not (hasattr(score_mod, "fn") and hasattr(score_mod, "arg_names")):
            fail("score_mod", "a @triton.jit function", type(score_mod).__name__)
        aux = c.value("aux_tensors")
        if not isinstance(aux, (list, tuple)) or len(aux) != 1 or not isinstance(aux[0], torch.Tensor):
            fail("aux_tensors", "a list of one tensor, for score_mod", type(aux).__name__)
        c.shape("aux_tensors", aux[0], f"{rows} Hq aux_len")
        if aux[0].dtype not in FLOATS or (aux[0].shape[-1] > 1 and aux[0].stride(-1) != 1):
            fail("aux_tensors", "floats with stride 1 in the last axis", f"{aux[0].dtype}, strides {aux[0].stride()}")


def check_slot_lists(kv_indptr: torch.Tensor, kv_indices: torch.Tensor, slots: int | None) -> None:
    """Check the offsets, and unless `slots` is None, the entries that they list. Other entries may hold anything."""
    check_offsets("kv_indptr", kv_indptr, len(kv_indices))
    if slots is not None:
        check_range("kv_indices", kv_indices[int(kv_indptr[0]) : int(kv_indptr[-1])], 0, slots - 1)
