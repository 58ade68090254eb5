"""`kernelcat explain --model`: the ops and kernels that would serve each of a model's layers, and what is missing."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterator, Sequence

import typer

from kernelcat.inventory.cli import options, shapes
from kernelcat.inventory.cli.options import UsageError
from kernelcat.inventory.cli.terminal import bullets, print_table, say
from kernelcat.inventory.dtype_names import short_dtype
from kernelcat.inventory.models import STEPS, LayerReport, report_layers
from kernelcat.layers.models.build import family_of
from kernelcat.layers.models.reading import Config, UnknownModelError, read_config
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.dtypes import FLOATS
from kernelcat.ops.paged.quantised import FORMATS
from kernelcat.registry.device import Device
from kernelcat.registry.errors import cause

_CARD_WITHOUT_GPU = "sm90"
_MOST_RUNS = 4


def config_at(source: str) -> Config:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("--model needs transformers; install kernelcat[transformers]")
    try:
        return read_config(source)
    except UnknownModelError:
        raise
    except Exception as error:  # transformers and its Hub client have many kinds of error for a bad file.
        raise UsageError(f"--model: cannot read {source}: {cause(error)}") from None


def _listed(indices: Sequence[int]) -> str:
    """Such as "6 layers (0-2, 4-6)"."""
    runs = [[index for _, index in run] for _, run in itertools.groupby(enumerate(indices), lambda x: x[1] - x[0])]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    if len(words) > _MOST_RUNS:
        words[_MOST_RUNS - 1 : -1] = ["..."]
    return f"layer {indices[0]}" if len(indices) == 1 else f"{len(indices)} layers ({', '.join(words)})"


def _title(report: LayerReport) -> str:
    return f"{report.kind} in {_listed(report.indices)}"


def _missing(report: LayerReport) -> Iterator[str]:
    for reason, steps in report.refused.items():
        what = "run" if len(steps) == len(STEPS) else f"run a {' or '.join(steps)} step"
        yield f"{_title(report)} cannot {what}: {' '.join(reason.removeprefix('config: ').split())}"
    for op, reasons in report.slow.items():
        yield f"{_title(report)}: only the slow PyTorch reference runs {op}. {'; '.join(reasons)}"


def _print_layers(reports: Sequence[LayerReport]) -> None:
    groups = {}
    for report in reports:
        mixer = report.mixer or ("cannot be built" if report.refused else "mixes no tokens")
        groups[f"{_title(report)}: {mixer}"] = [(*call, ", ".join(steps)) for call, steps in report.served.items()]
    print_table(("op", "kernel", "steps"), groups)


def explain_model(source: str, sm: str | None, dtype: str | None, kv_dtype: str | None, page_size: int) -> None:
    """It exits with 1 unless every layer can at least prefill and decode."""
    device, remark = options.device_named(sm), ""
    if sm is None and not device.is_gpu:
        device, remark = Device.named(_CARD_WITHOUT_GPU), ", since this machine has no GPU; --sm names another"
    activations = shapes.dtype_named(dtype or "bf16")
    if activations not in FLOATS:
        raise UsageError(f"--dtype: expected fp16, bf16, fp32 or fp64 for a model, got {dtype}")
    cached = None if kv_dtype is None else shapes.dtype_named(kv_dtype)
    if cached not in (None, *FLOATS, *FORMATS):
        raise UsageError(f"--kv-dtype: expected a dtype of --dtype, or e4m3, e5m2, int8 or nvfp4, got {kv_dtype}")
    try:
        config = config_at(source)
        title, text = family_of(config.whole).title, config.whole.get_text_config()
        reports = report_layers(config, device, activations, cached, page_size)
    except (ValueError, TypeError) as error:
        say(f"Missing: kernelcat cannot build this model's layers: {str(error).removeprefix('config: ')}")
        raise typer.Exit(1) from None

    say(f"Model:   {text.model_type} ({title}), {text.num_hidden_layers} layers")
    say(f"Device:  {device}{remark}")
    say(f"Dtype:   {short_dtype(activations)}")
    say(f"Cache:   {kv_dtype or short_dtype(activations)}, in pages of {page_size} tokens")
    say()
    _print_layers(reports)
    say()
    missing = [line for report in reports for line in _missing(report)] + CATALOG.struck()
    say(f"Missing:\n{bullets(missing)}" if missing else "Nothing is missing.")
    if any({"prefill", "decode"} & set(steps) for report in reports for steps in report.refused.values()):
        raise typer.Exit(1)
