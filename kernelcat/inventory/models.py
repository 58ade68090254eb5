"""Which kernels would serve a model. Its layers run on the "meta" device, and each call of an op is noted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelcat.layers import Attention, Mixer, PagedBatch, PagedStep
from kernelcat.layers.handover import HandoverError
from kernelcat.layers.models.build import build_layer, sites_of
from kernelcat.layers.models.reading import Config
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from kernelcat.registry.errors import NoKernelError
from kernelcat.registry.op import Op
from kernelcat.registry.results import NewTensor, parts_of, with_parts
from kernelcat.registry.selector import Decision
from kernelcat.registry.spec import KernelBackend
from kernelcat.serving.interception import intercepting
from kernelcat.serving.model_calls import Keywords
from kernelcat.serving.values import INT8_STD

_REQUESTS, _PREFIX, _PROMPT = 32, 4096, 2048
_RUNNING = list(range(_REQUESTS)), [_PREFIX] * _REQUESTS

STEPS: dict[str, Callable[[PagedBatch], PagedStep]] = {
    "prefill": lambda batch: batch.extend([0], [_PREFIX], [_PROMPT]),
    "decode": lambda batch: batch.decode(*_RUNNING),
    "verify": lambda batch: batch.verify(*_RUNNING, 4),
    "tree": lambda batch: batch.verify(*_RUNNING, 4, [-1, 0, 0, 1]),
}

# How a layer or an op says that it cannot do something.
_REFUSALS = (ValueError, TypeError, NotImplementedError, NoKernelError)


@dataclass
class LayerReport:
    """What a group of layers has in common.

    Attributes:
        mixer: the name of their class; empty if they mix no tokens or cannot be built.
        served: for each op and the kernel that would run it, the steps in which it does.
        slow: for each op that only its reference would run, why the kernels decline.
        refused: for each reason why the layers cannot run, the steps that it concerns.
    """

    kind: str
    mixer: str = ""
    served: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    slow: dict[str, list[str]] = field(default_factory=dict)
    refused: dict[str, list[str]] = field(default_factory=dict)
    indices: list[int] = field(default_factory=list, compare=False)

    def note(self, step: str, decision: Decision) -> None:
        op, spec = decision.op.short_name, decision.winner
        if spec is None:
            raise NoKernelError(f"no kernel can run {decision}")
        if step not in (steps := self.served.setdefault((op, spec.label), [])):
            steps.append(step)
        if spec.backend is KernelBackend.REFERENCE and decision.situation.device.is_gpu:
            self.slow.setdefault(op, [f"{other.label} {why[0]}" for other, why in decision.reasons.items() if why])


def empty_result(op: Op, call: Keywords) -> Any:
    """What the call would return, on "meta"."""
    declared = op.returns(op.bind((), call)) if op.returns else None
    return with_parts(declared, [_empty(part) for part in parts_of(declared)])


def _empty(part: Any) -> Any:
    return torch.empty(tuple(part.shape), dtype=part.dtype, device="meta") if isinstance(part, NewTensor) else part


def calls_of(layer: Mixer, step: PagedStep, cache: Any, dtype: torch.dtype) -> list[tuple[Op, Keywords]]:
    """The calls that a layer on "meta" makes in a step."""
    calls = []

    def note(op: Op, call: Keywords) -> Any:
        calls.append((op, call))
        return empty_result(op, call)

    with intercepting(note):
        layer(torch.empty(len(step.slots), layer.hidden_size, dtype=dtype, device="meta"), step, cache, reduce=False)
    return calls


def new_cache(layer: Mixer, pages: int, page_size: int, dtype: torch.dtype | None, **form: Any) -> Any:
    """An int8 cache gets the scales that it needs."""
    scales = ("k_scale", "v_scale") if isinstance(layer, Attention) else ("k_scale",)
    defaults: dict[str, Any] = dict.fromkeys(scales, 1 / INT8_STD) if dtype == torch.int8 else {}
    return layer.new_cache(pages, page_size, dtype, **defaults | form)


def report_layers(
    config: Config, device: Device, dtype: torch.dtype, kv_dtype: torch.dtype | None, page_size: int
) -> list[LayerReport]:
    """One report for each group of layers that are served alike. It raises if the config as a whole is refused."""
    pages_each = -(-(_PREFIX + _PROMPT) // page_size)
    reports, running = [], []
    for site in sites_of(config, None, "meta"):
        reports.append(report := LayerReport(site.kind, indices=[site.index]))
        try:
            if (layer := build_layer(site, {"device": "meta", "dtype": dtype})) is not None:
                report.mixer = type(layer).__name__
                running.append((layer, new_cache(layer, _REQUESTS * pages_each, page_size, kv_dtype), report))
        except _REFUSALS as error:
            report.refused[str(error)] = list(STEPS)

    table = torch.empty(_REQUESTS, pages_each * page_size, dtype=torch.int32, device="meta")
    batch = PagedBatch(table, page_size, _REQUESTS, _PROMPT)
    for name, make_step in STEPS.items():
        with intercepting(empty_result):
            step = make_step(batch)
        for layer, cache, report in running:
            try:
                for op, call in calls_of(layer, step, cache, dtype):
                    report.note(name, CATALOG.decide(op, (), call, device=device))
            except (*_REFUSALS, HandoverError) as error:
                report.refused.setdefault(str(error), []).append(name)
    return _grouped(reports)


def _grouped(reports: list[LayerReport]) -> list[LayerReport]:
    groups: list[LayerReport] = []
    for report in reports:
        if report in groups:
            groups[groups.index(report)].indices += report.indices
        else:
            groups.append(report)
    return groups
