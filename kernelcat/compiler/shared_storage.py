"""Compiled graphs that write into views of a pool.

PyTorch compiles into a graph where in their storage its written inputs begin, and which inputs share one. Neither its
guards nor its caches look at that again, so a graph would write to the first layer when given another layer's views.

Here the backend is never shown such inputs. Each gets a storage that begins with its own first element, so one graph
serves every layer. Only inputs that do overlap stay together: they become one flat tensor, which the graph takes apart.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from kernelcat.compat import dynamo, pytorch
from kernelcat.compiler import bases
from kernelcat.guards import overlap
from kernelcat.registry.errors import FallbackWarning

Group = tuple[tuple[int, int], ...]
"""Inputs that stay together: each one's place among the graph's inputs, and its bytes from the lowest address."""

_MEMO_SIZE = 1024


def _runs(inputs: Sequence[Any], places: Collection[int]) -> Iterator[list[int]]:
    """Divide tensors of one storage wherever the ranges of their addresses leave a gap."""
    run: list[int] = []
    end = 0
    for place in sorted(places, key=lambda place: inputs[place].data_ptr()):
        start = inputs[place].data_ptr()
        if run and start >= end:
            yield run
            run = []
        run.append(place)
        end = max(end, start + overlap.extent(inputs[place]))
    yield run


def _groups(inputs: Sequence[Any], places: Collection[int]) -> list[Group]:
    """A flat tensor covers the gaps of its members, so whatever lies in those belongs to the group too."""
    by_storage = collections.defaultdict(list)
    for place in places:
        if inputs[place].numel():
            by_storage[inputs[place].untyped_storage()].append(place)
    groups = []
    for run in (run for same in by_storage.values() for run in _runs(inputs, same)):
        if any(overlap.tensors_overlap(inputs[i], inputs[j]) for i, j in itertools.combinations(run, 2)):
            groups.append(tuple((i, inputs[i].data_ptr() - inputs[run[0]].data_ptr()) for i in sorted(run)))
    return sorted(groups)


def _flat_length(tensors: Sequence[Any], group: Group) -> Any:
    """In elements. The tensors' sizes may be symbolic."""
    ends = [distance // tensors[i].itemsize + overlap.span(tensors[i]) for i, distance in group]
    return functools.reduce(torch.sym_max, ends)


def _placeholders(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def _has_storage(fake: Any) -> bool:
    return isinstance(fake, dynamo.FakeTensor) and fake.layout == torch.strided


def written_inputs(graph: GraphModule, storages: Collection[Any]) -> list[int]:
    """The places of the inputs whose fake tensors lie in those storages."""
    fakes: list[Any] = [node.meta.get("example_value") for node in _placeholders(graph)]
    return [i for i, fake in enumerate(fakes) if _has_storage(fake) and fake.untyped_storage() in storages]


def _fake_inputs(graph: GraphModule) -> list[Tensor]:
    """Those that are tensors."""
    fakes: list[Any] = [node.meta.get("example_value") for node in _placeholders(graph)]
    return [fake for fake in fakes if _has_storage(fake)]


def changed_pools(graph: GraphModule) -> set[Any]:
    """The storages of fake tensors that several inputs share, and that the graph changes in place."""
    by_storage = collections.defaultdict(list)
    for fake in _fake_inputs(graph):
        by_storage[fake.untyped_storage()].append(fake)
    return {storage for storage, fakes in by_storage.items() if len(fakes) > 1 and any(map(pytorch.was_changed, fakes))}


def _take_apart(graph: GraphModule, group: Group, flat_example: Tensor) -> None:
    """Let the graph cut a group's tensors out of a flat one, which arrives as a further input."""
    # The compiler goes on to read from the graph that it gave us which inputs to pass, so we change a copy.
    given: list[Any] = _placeholders(graph)
    graph.graph = copy.deepcopy(graph.graph)
    nodes: list[Any] = _placeholders(graph)
    for node, twin in zip(nodes, given, strict=True):
        dynamo.copy_source(node, twin)
    first = nodes[group[0][0]]
    with graph.graph.inserting_after(nodes[-1]):
        flat: Any = graph.graph.placeholder(f"shared_{group[0][0]}")
    flat.meta.update(first.meta, example_value=flat_example)
    dynamo.set_source_to_base(flat, first)
    with graph.graph.inserting_before(flat.next):
        for place, distance in group:
            # The tensor itself remains an input, for its sizes and strides alone.
            node, users = nodes[place], list(nodes[place].users)
            layout = [graph.graph.call_method(name, (node,)) for name in ("size", "stride")]
            view = graph.graph.call_method("as_strided", (flat, *layout, distance // flat_example.itemsize))
            view.meta["example_value"] = node.meta["example_value"]
            for user in users:
                user.replace_input_with(node, view)
    graph.recompile()


def _views(graph: GraphModule, storages: Collection[Any]) -> Iterator[tuple[Node, Any]]:
    """The operations that give a tensor in one of those storages, each with that storage."""
    for node in (node for part in graph.modules() if isinstance(part, GraphModule) for node in part.graph.nodes):
        fake: Any = node.meta.get("example_value")
        if node.op != "placeholder" and _has_storage(fake) and fake.untyped_storage() in storages:
            yield node, fake.untyped_storage()


def obstacle(graph: GraphModule, calls: Sequence[Sequence[Tensor]], joined: Collection[Any] = ()) -> str | None:
    """`bases.obstacle` for a graph."""
    views: list[Any] = []
    for node, storage in _views(graph, {tensor.untyped_storage() for written in calls for tensor in written}):
        sources: list[Any] = [source.meta.get("example_value") for source in node.all_input_nodes]
        viewed = [source for source in sources if _has_storage(source) and source.untyped_storage() is storage]
        views += [(node.meta["example_value"], source) for source in viewed]
    return bases.obstacle(calls, _fake_inputs(graph), views, joined)


def uncompiled(graph: GraphModule, reason: str) -> Callable[..., Any]:
    """The graph's operations one by one, which is what an eager call does."""

    def run(*inputs: Any) -> Any:
        warnings.warn(f"a graph runs uncompiled, since {reason}", FallbackWarning, stacklevel=1)
        return graph(*inputs)

    return run


def compile_apart(
    backend: Callable[..., Any],
    graph: GraphModule,
    inputs: list[Any],
    storages: Collection[Any],
    calls: Sequence[Sequence[Tensor]],
) -> Callable[..., Any]:
    """Compile a graph that writes those `storages` of its fake tensors. `calls` has the tensors that each op writes."""
    fakes: list[Any] = [node.meta.get("example_value") for node in _placeholders(graph)]
    tensors = [i for i, fake in enumerate(fakes) if _has_storage(fake) and isinstance(inputs[i], Tensor)]
    written = written_inputs(graph, storages)
    groups = _groups(inputs, written)
    if reason := obstacle(graph, calls, {fakes[group[0][0]].untyped_storage() for group in groups}):
        return uncompiled(graph, reason)
    if not written:
        return backend(graph, inputs)
    original = GraphModule(graph, copy.deepcopy(graph.graph))
    if any(len({inputs[i].dtype for i, _ in group}) > 1 for group in groups):
        return uncompiled(original, "a written input overlaps one of another dtype")
    if torch.is_grad_enabled() and any(inputs[i].requires_grad for i in written):
        return uncompiled(original, "a written input requires gradients; call it under torch.no_grad()")
    views = list(_views(graph, {fakes[i].untyped_storage() for i in written}))
    if any("as_strided" in str(node.target) for node, _ in views):  # whose offset counts from the storage's start
        return uncompiled(original, "it calls `as_strided` on a tensor that it writes; take that view outside it")

    examples = list(inputs)
    with dynamo.fake_mode():
        for i in written:
            fake = fakes[i]
            examples[i] = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        for group in groups:
            examples.append(examples[group[0][0]].new_empty(_flat_length(fakes, group)))
    for group, flat in zip(groups, examples[len(inputs) :], strict=True):
        _take_apart(graph, group, flat)
    otherwise = uncompiled(original, "its written inputs overlap in another way than when it was compiled")
    # A compiled graph looks at an input's offset only to take views of it, and a new storage costs microseconds.
    viewed, together = {storage for _, storage in views}, {i for group in groups for i, _ in group}
    moved = [i for i in written if i not in together and fakes[i].untyped_storage() in viewed]
    return _Runner(backend(graph, examples), otherwise, tensors, written, moved, groups)


@dataclass(eq=False)
class _Runner:
    """Gives a compiled graph its inputs in the form that it was compiled for.

    Attributes:
        otherwise: runs the calls whose inputs do not fit that form.
        tensors: the places of the inputs that are tensors.
        written: those of the inputs that were in a written storage.
        moved: those of the inputs that must begin their storage.
    """

    compiled: Callable[..., Any]
    otherwise: Callable[..., Any]
    tensors: list[int]
    written: list[int]
    moved: list[int]
    groups: list[Group]
    verdicts: dict[tuple[Any, ...], bool] = field(default_factory=dict)

    def _fits(self, inputs: Sequence[Any]) -> bool:
        """Whether the inputs overlap as they did. Any input may have come to lie in a written storage."""
        storages = {inputs[i].untyped_storage() for i in self.written}
        if len(storages) == len(self.written) == sum(inputs[i].untyped_storage() in storages for i in self.tensors):
            return not self.groups
        sharing = [(i, inputs[i]) for i in self.tensors if inputs[i].untyped_storage() in storages]
        key = tuple([(i, x.data_ptr(), x.storage_offset(), x.shape, x.stride()) for i, x in sharing])
        if (verdict := self.verdicts.get(key)) is None:
            if len(self.verdicts) >= _MEMO_SIZE:
                self.verdicts.clear()
            verdict = self.verdicts[key] = _groups(inputs, [i for i, _ in sharing]) == self.groups
        return verdict

    def __call__(self, *inputs: Any) -> Any:
        if not self._fits(inputs):
            return self.otherwise(*inputs)
        passed, origins = list(inputs), {}

        def from_its_start(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
            tail = tensor.untyped_storage()[tensor.storage_offset() * tensor.itemsize :]
            origins[tail] = tensor
            return tensor.new_empty(0).set_(tail, 0, shape, strides)

        for i in self.moved:
            if inputs[i].storage_offset() and inputs[i].numel():
                passed[i] = from_its_start(inputs[i], inputs[i].shape, inputs[i].stride())
        for group in self.groups:
            lowest = next(inputs[i] for i, distance in group if not distance)
            passed.append(from_its_start(lowest, (_flat_length(inputs, group),), (1,)))
        outputs = self.compiled(*passed)
        return [_in_its_pool(output, origins) for output in outputs] if origins else outputs


def _in_its_pool(output: Any, origins: dict[Any, Tensor]) -> Any:
    """An output that is a view of an input must share that input's own storage, for the next graph to see it."""
    if type(output) is not Tensor or output.layout != torch.strided or output.untyped_storage() not in origins:
        return output
    origin = origins[output.untyped_storage()]
    offset = origin.storage_offset() * origin.itemsize // output.itemsize + output.storage_offset()
    if output.dtype == origin.dtype:
        return origin.as_strided(output.shape, output.stride(), offset)
    return output.new_empty(0).set_(origin.untyped_storage(), offset, output.shape, output.stride())
