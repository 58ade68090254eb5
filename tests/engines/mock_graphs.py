"""CUDA graphs on a CPU.

A capture records each PyTorch op, Triton launch and call of a kernelcat handle, with its arguments. A replay repeats
them on the same memory with the same Python values, and runs none of the code between them. So a backend that hands a
graph a new tensor or another number after the capture gets wrong logits, as it would on a GPU.

Unlike a real capture, this one also computes, and does not object to reading a tensor's values on the host.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

# Other namespaces hold the engines' ops, which are Python functions: what they launch is recorded, not they.
_PRIMITIVE = ("aten", "c10d", "prims", "profiler")
_steps = None  # of the capture in progress


def is_capturing():
    return _steps is not None


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _record(function, args, kwargs, writes=True):
    """Run `function` as one step of the capture."""
    global _steps
    steps, _steps = _steps, None
    try:
        result = function(*args, **kwargs)
        # Aliases keep today's shapes and addresses, whatever is done to the tensor objects later.
        args, kwargs, outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, _tensors(result)))
    finally:
        _steps = steps
    given = {_address(tensor) for tensor in _tensors((args, kwargs))}
    fresh = {index: output for index, output in enumerate(outputs) if _address(output) not in given}
    if writes or fresh:
        steps.append((function, args, kwargs, fresh))
    return result


def _as_one_step(function):
    def recorded(*args, **kwargs):
        return _record(function, args, kwargs) if is_capturing() else function(*args, **kwargs)

    recorded.is_one_step = True
    return recorded


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not is_capturing() or torch.Tag.inplace_view in op.tags or "empty" in op.__name__:
            return op(*args, **kwargs)
        if op.namespace in _PRIMITIVE:
            return _record(op, args, kwargs, writes=op._schema.is_mutable or op.namespace == "c10d")
        with _Recorder():
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


class Graph:
    """`torch.cuda.CUDAGraph`. `Graph.replays` counts the replays of all graphs."""

    replays = 0

    def __init__(self, keep_graph=False):
        self._steps, self._recorder = [], _Recorder()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        global _steps
        # A reference reads its lengths on the host, where a kernel would read them from memory at each replay.
        handles = sys.modules.get("kernelcat.registry.handle")
        if handles and not hasattr(handles.Kernel.__call__, "is_one_step"):
            handles.Kernel.__call__ = _as_one_step(handles.Kernel.__call__)
        self._recorder.__enter__()
        _steps = self._steps = []

    def capture_end(self):
        global _steps
        _steps = None
        self._recorder.__exit__(None, None, None)

    @torch.inference_mode()
    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, fresh in self._steps:
            outputs = _tensors(function(*args, **kwargs))
            for index, captured in fresh.items():
                captured.copy_(outputs[index])

    def pool(self):
        return 0, 1

    def instantiate(self):
        pass

    def reset(self):
        self._steps = []


def error_after_a_report(generate):
    """What `generate` raises if a kernel in each replayed graph reports a bad index, or else None."""
    from kernelcat.alarms import BOARD, Alarm, BadIndexError, role_code

    replay, report = Graph.replay, Alarm("replayed", "slots").number << 32 | role_code("slots")

    def replay_and_report(graph):
        replay(graph)
        BOARD.word.value = report

    with mock.patch.object(Graph, "replay", replay_and_report):
        try:
            generate()
        except BadIndexError as error:
            return str(error)
    return None


@contextlib.contextmanager
def capture(cuda_graph, pool=None, stream=None, **options):
    """`torch.cuda.graph`."""
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


InterpretedFunction.run = _as_one_step(InterpretedFunction.run)
