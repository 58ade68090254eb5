"""What an op's call tells the compiler that traces it. Importing this module imports the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from kernelcat.compat import dynamo, inductor
from kernelcat.compiler import shared_storage
from kernelcat.guards import overlap
from kernelcat.registry.host import tensors_in
from kernelcat.registry.op import Arguments, Op


def _share_storage(tensors: list[Tensor]) -> bool:
    return len({tensor.untyped_storage() for tensor in tensors}) < len(tensors)


class _Backend:
    """Stands in front of the backend of one graph.

    Attributes:
        given: the storages of the fake tensors that the graph's ops are given.
        calls: for each call, the fake tensors that its schema lets it write.
        marking: an op that must mark tensors for autograd when the graph runs, which a compiled graph would not see.
    """

    def __init__(self, backend: Callable[..., Any]) -> None:
        self.given: set[torch.UntypedStorage] = set()
        self.calls: list[list[Tensor]] = []
        self.marking: Op | None = None
        self.__name__ = getattr(backend, "__name__", "backend")
        self._backend = backend

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        storages = {tensor.untyped_storage() for written in self.calls for tensor in written}
        # A cache may also be filled by PyTorch's own operations, and only read by ours.
        storages |= self.given & shared_storage.changed_pools(graph)
        if not (storages or self.marking):
            return self._backend(graph, inputs)
        inductor.mend()
        # A compilation ahead of time keeps only the graph, and drops what is returned here.
        if self.__name__ == "fullgraph_compiler":
            written = [inputs[i] for i in shared_storage.written_inputs(graph, storages)]
            if self.marking or any(tensor.storage_offset() for tensor in written) or _share_storage(written):
                raise NotImplementedError(
                    "ahead of time, kernelcat's ops can write no input that is a view of a pool, and nothing that "
                    "requires gradients; pass the pool and take its views inside, under torch.no_grad()"
                )
            if reason := shared_storage.obstacle(graph, self.calls):
                raise NotImplementedError(f"a graph cannot be compiled ahead of time, since {reason}")
            return self._backend(graph, inputs)
        if self.marking:
            reason = f"{self.marking.name} writes from inputs that require gradients; call it under torch.no_grad()"
            return shared_storage.uncompiled(graph, reason)
        # The disk caches' keys hold no offsets, so they could serve a graph that was compiled without our repairs.
        config: Any = torch.compiler.config
        with config.patch(cache_key_tag=f"{config.cache_key_tag} kernelcat views 1"):
            return shared_storage.compile_apart(self._backend, graph, inputs, storages, self.calls)


def note_call(op: Op, arguments: Arguments) -> None:
    """Take note of a call on fake tensors."""
    call = vars(arguments)
    tensors = {name: [t for _, t in tensors_in(Tensor, name, value, op.attributes)] for name, value in call.items()}
    written = [tensor for name in (*op.writes, *op.scratch) for tensor in tensors[name]]
    marks = torch.is_grad_enabled() and any(tensor.requires_grad for each in tensors.values() for tensor in each)
    if written or marks:
        inductor.mend()
        overlap.check_traced(op, arguments, dynamo.present_value)
    # An exported program makes the calls as they were traced, on the tensors that it is given.
    if (backend := dynamo.wrap_backend(_Backend)) is None:
        return
    backend.given.update(tensor.untyped_storage() for each in tensors.values() for tensor in each)
    backend.calls.append(written)
    backend.marking = op if marks else backend.marking
