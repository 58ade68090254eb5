"""`kernelcat warm-up`: fill Triton's disk cache with the kernels of a model, ahead of the process that serves it."""

from __future__ import annotations

import time
from typing import Annotated, Any

import torch
import typer

from kernelcat import warm_up
from kernelcat.inventory.cli import options, shapes
from kernelcat.inventory.cli.options import UsageError
from kernelcat.inventory.cli.terminal import say
from kernelcat.registry.errors import NoKernelError
from kernelcat.verification.machine import local_device


def _size(name: str, text: str) -> Any:
    return typer.Option(name, min=1, metavar="N", help=text)


def warm_up_model(
    heads: Annotated[int, _size("--heads", "Query heads.")],
    kv_heads: Annotated[int, _size("--kv-heads", "Key and value heads.")],
    head_dim: Annotated[int, _size("--head-dim", "The width of queries and keys.")],
    v_dim: Annotated[int | None, _size("--v-dim", "The width of the values, if it differs.")] = None,
    shared_kv: Annotated[bool, typer.Option("--shared-kv", help="The values are the start of the keys.")] = False,
    dtype: shapes.Dtype = None,
    kv_dtype: shapes.KvDtype = None,
    page_size: Annotated[int, _size("--page-size", "Tokens in a page.")] = 16,
    sinks: Annotated[str | None, typer.Option(metavar="DTYPE", help="The model has sinks, of this dtype.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="K=V,...", help="Other arguments: window_left=127,logit_cap=50.0.")
    ] = None,
    op: Annotated[list[str] | None, typer.Option("--op", metavar="OP", help="Only this op. Repeatable.")] = None,
    workers: options.Workers = None,
) -> None:
    """Compile the kernels of one kind of layer into Triton's disk cache."""
    given = shapes.overrides(None, dtype, kv_dtype) | shapes.assignments("--option", option)
    given |= {name: shapes.dtype_named(str(word)) for name, word in given.items() if name.endswith("_dtype")}
    given |= {"sinks": torch.zeros(heads, dtype=shapes.dtype_named(sinks))} if sinks else {}
    fixed: dict[str, Any] = {
        "v_dim": v_dim,
        "shared_kv": shared_kv,
        "page_size": page_size,
        "ops": op,
        "workers": workers,
    }
    start = time.monotonic()
    try:
        specs = warm_up(heads, kv_heads, head_dim, **fixed | given)
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from None
    except NoKernelError as error:
        say(str(error))
        raise typer.Exit(1) from None
    if local_device() == "cpu":
        raise UsageError("warm-up needs a GPU; `kernelcat compile --sm 86` compiles for an absent one")
    for name, spec in specs.items():
        say(f"{name}: {spec.label}")
    say(f"Ready for {options.device_named(None)} after {time.monotonic() - start:.1f} s.")
