"""`kernelcat explain`: which kernel a call would get, and why no other."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from kernelcat.inventory.cli import options, shapes
from kernelcat.inventory.cli.options import Sm, UsageError, unknown
from kernelcat.inventory.cli.terminal import bullets, print_table, say
from kernelcat.inventory.dtype_names import short_dtype
from kernelcat.ops.common.cases import Cases, cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.op import Call, Op
from kernelcat.registry.selector import Decision
from kernelcat.verification.machine import local_device
from kernelcat.verification.verify import tensors_of

_PAGE_SIZE = 256


def _one_op(pattern: str) -> Op:
    ops = options.matching_ops(pattern)
    if len(ops) > 1:
        names = ", ".join(op.name for op in ops[:3]) + (", ..." if len(ops) > 3 else "")
        raise UsageError(f"{pattern!r} matches {len(ops)} ops; name one of {names}")
    return ops[0]


def _feature_parameters(op: Op, cases: Cases, features: Sequence[str]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for name in features:
        if name not in op.feature_names or name not in cases.tests:
            raise unknown("feature", name, (feature.name for feature in op.features if feature.name in cases.tests))
        parameters |= cases.tests[name]
    return parameters


def _mla_parameters(cases: Cases, given: dict[str, Any]) -> dict[str, Any]:
    """What else follows if the dims are MLA's: one KV head, whose keys are the values and then a few rotary lanes."""
    head_dim = given.get("head_dim")
    v_dim = given.get("v_dim") or (512 if head_dim == 576 else None)
    is_mla = v_dim in (256, 512) and head_dim in (v_dim + 32, v_dim + 64) and given.get("kv_heads", 1) == 1
    if is_mla and "shared" in inspect.signature(cases.build).parameters and "shared" not in given:
        return {"v_dim": v_dim, "kv_heads": 1, "shared": True}
    return {}


def _report(decision: Decision, case: str, call: dict[str, Any]) -> None:
    tensors = tensors_of(decision.op, call)
    sizes = (f"{path}:{short_dtype(t.dtype)}[{','.join(map(str, t.shape))}]" for path, t in tensors.items())
    rows = [(spec.label, decision.verdict(spec), bullets(why)) for spec, why in decision.reasons.items()]
    say(f"Device:    {decision.situation.device}")
    for title, text in (
        ("Case:", case),
        ("Tensors:", " ".join(sizes)),
        ("Features:", " ".join(Call.of(decision.op, decision.op.bind((), call)).features)),
    ):
        say(f"{title:11}{text or 'none'}", indent=" " * 11)
    if decision.tuned:
        say(f"{'Tuning:':11}{' '.join(decision.tuned)}", indent=" " * 11)
    say()
    print_table(("kernel", "verdict", "reasons"), {decision.op.name: rows})


def explain(
    name: Annotated[
        str | None, typer.Argument(metavar="[OP]", help="An op's name, or a part that only it has.")
    ] = None,
    assignments: Annotated[list[str] | None, typer.Argument(metavar="[K=V]...", help="The same as --shape.")] = None,
    sm: Sm = None,
    case: Annotated[
        str | None, typer.Option("--case", metavar="NAME", help="A test or benchmark case. By default, the first.")
    ] = None,
    dtype: shapes.Dtype = None,
    kv_dtype: shapes.KvDtype = None,
    shape: shapes.ShapeOption = None,
    feature: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Use this feature. Repeatable.")] = None,
    backend: options.Backend = None,
    capture: Annotated[bool, typer.Option("--capture", help="As during the capture of a CUDA graph.")] = False,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="PATH_OR_HUB_ID", help="In place of an op, the layers of this config.json."),
    ] = None,
    page_size: Annotated[
        int | None, typer.Option("--page-size", min=1, metavar="N", help=f"With --model. By default, {_PAGE_SIZE}.")
    ] = None,
) -> None:
    """Say which kernel would run a call, and why each other one would not; or which ones would serve a model."""
    if model is not None:
        if name or case or shape or feature or backend or capture:
            raise UsageError("--model takes no op, and only the options --sm, --dtype, --kv-dtype and --page-size")
        # Importing the layers loads the plug-ins, which the other commands must be able to start without.
        from kernelcat.inventory.cli.commands.explain_model import explain_model

        return explain_model(model, sm, dtype, kv_dtype, page_size or _PAGE_SIZE)
    if name is None or page_size is not None:
        raise UsageError("expected an OP, or a model with --model; --page-size goes with the latter")
    op, device, pin = _one_op(name), options.device_named(sm), options.backend_named(backend)
    if (cases := cases_of(op)) is None:
        raise UsageError(f"{op.name} declares no cases; call get_kernel({op.name!r}).explain(...) with your tensors")
    if pin and not CATALOG.list_kernels(op.name, pin):
        raise UsageError(f"{op.name} has no {pin} kernel")
    named = {**cases.tests, **cases.benchmarks}
    if case is not None and case not in named:
        raise unknown("case", case, named)

    shape = [*(shape or ()), *(assignments or ())]
    given = shapes.overrides(shape, dtype, kv_dtype)
    if "causal" in given and "is_causal" in op.signature.parameters:
        given["is_causal"] = given.pop("causal")
    given |= (mla := _mla_parameters(cases, given))
    # A case that was asked for by name keeps its sizes when a feature's case has others.
    parameters = {**_feature_parameters(op, cases, feature or ()), **(named[case] if case else {}), **given}
    case = case or next(iter(feature or named))

    # With real tensors the winner is also imported and built, which reveals a broken installation.
    real = sm is None and not shape and case in cases.tests
    call = shapes.checked_call(op, cases, case, parameters, local_device() if real else None)
    decision = CATALOG.decide(op, (), call, pin=pin, device=None if real else device, capturing=capture)
    if unused := sorted(set(feature or ()) - set(Call.of(op, op.bind((), call)).features)):
        raise UsageError(f"{unused[0]} cannot be combined with case {case} and the other options")

    _report(decision, f"{case}, as MLA: the values are the start of the keys" if mla else case, call)
    if decision.winner is None:
        say("No kernel can run this call.")
        raise typer.Exit(1)
