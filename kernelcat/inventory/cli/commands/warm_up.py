"""`kernelcat warm-up`: fill Triton's disk cache with the kernels of a model, ahead of the process that serves it."""

from __future__ import annotations

import time
from typing import Annotated, Any

import torch
import typer

from kernelcat import warm_up
from kernelcat.inventory.cli import options, shapes
from kernelcat.inventory.cli.commands.explain_model import config_at
from kernelcat.inventory.cli.options import UsageError
from kernelcat.inventory.cli.terminal import say
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.errors import NoKernelError
from kernelcat.verification.machine import local_device


def _size(name: str, text: str) -> Any:
    return typer.Option(name, min=1, metavar="N", help=text)


def warm_up_model(
    model: Annotated[
        str | None, typer.Option(metavar="CONFIG", help="A config.json, its folder or a name on the Hub: all layers.")
    ] = None,
    heads: Annotated[int | None, _size("--heads", "Query heads, for one kind of layer.")] = None,
    kv_heads: Annotated[int | None, _size("--kv-heads", "Key and value heads.")] = None,
    head_dim: Annotated[int | None, _size("--head-dim", "The width of queries and keys.")] = None,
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
    """Compile the kernels of a model or a layer into Triton's disk cache, and check them on this GPU."""
    if model is None and None in (heads, kv_heads, head_dim):
        raise UsageError("expected --model, or --heads, --kv-heads and --head-dim")
    given = shapes.overrides(None, dtype, kv_dtype) | shapes.assignments("--option", option)
    given |= {name: shapes.dtype_named(str(word)) for name, word in given.items() if name.endswith("_dtype")}
    given |= {"sinks": torch.zeros(heads or 1, dtype=shapes.dtype_named(sinks))} if sinks else {}
    fixed: dict[str, Any] = {
        "v_dim": v_dim,
        "shared_kv": shared_kv,
        "page_size": page_size,
        "ops": op,
        "workers": workers,
    }
    start = time.monotonic()
    try:
        config = None if model is None else config_at(model)
        specs = warm_up(heads, kv_heads, head_dim, config=config, **fixed | given)
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from None
    except NoKernelError as error:
        say(str(error))
        raise typer.Exit(1) from None
    for line in (struck := CATALOG.struck()):
        say(line)
    if local_device() == "cpu":
        raise UsageError("warm-up needs a GPU; `kernelcat compile --sm 86` compiles for an absent one")
    for name, spec in specs.items():
        say(f"{name}: {spec.label}")
    say(f"Ready for {options.device_named(None)} after {time.monotonic() - start:.1f} s.")
    if struck:
        raise typer.Exit(1)
