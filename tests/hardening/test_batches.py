"""One request of a large batch, against the same request alone: bit for bit, and by the reference."""

import functools

import pytest
import torch

from kernelcat import batch_invariant, get_kernel
from kernelcat.ops.common.dtypes import oracle
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import differences, refusal, results_of, tensors_of
from tests.far_memory import wait_for_memory
from tests.hardening.calls import TRITON_SPECS, declared, each, mapped, parameters_of
from tests.support import DEVICE

# These copy values or compute integers, which their own tests hold to exact equality at every size.
EXACT = tuple(f"kernelcat.ops.{name}" for name in ("metadata.", "padding.", "parallel.indices", "paged.move"))
# The sparse ops' own tests cover large batches, and none of their attention kernels is batch-invariant.
SPECS = [
    spec
    for spec in TRITON_SPECS
    if not (module := declared(spec)[0].reference.__module__).startswith(EXACT)
    if spec.batch_invariant or not module.startswith("kernelcat.ops.sparse.")
]
INDEXERS = ("attention.index_scores", "attention.select_blocks", "attention.select_keys")
OWN_SIZES = {
    "attention.copy_states": lambda count: {"copies": count},
    "attention.gated_rms_norm": lambda count: {"shape": (count, 3, 128)},
    "attention.top_k_positions": lambda count: {"lengths": [b % 51 for b in range(count)]},
}
WATCHED = 17
LONGEST = ("max_len_extend", "max_seqlen_q", "max_input_len")


def sized(spec, count):
    """Parameters for `count` requests. Where they differ in length, one has many keys and one many queries."""
    op, cases = declared(spec)
    known = parameters_of(cases)
    lengths = [(1, 9, 4, 2)[b % 4] for b in range(count)]
    if "width" not in known:
        lengths[WATCHED] = 3000 if DEVICE == "cuda" else 150
    tight = dict.fromkeys(known.keys() & {"spare_rows", "spare_states", "gap"}, 0)
    linear = op.reference.__module__.startswith("kernelcat.ops.linear.")
    if linear and "padding" in known:
        tight["padding"] = ()
    if linear and "lengths" not in known:
        return tight | {"batch": count} | ({"tokens": 3} if count > 2**16 and "decode" not in op.name else {})
    if "state_slots" in op.signature.parameters:
        return {"new": lengths, "saves": (), "spare_rows": 0}
    new = [min(length, 1 + b % 3) for b, length in enumerate(lengths)]
    ragged = list(zip(lengths, new, strict=True))
    ragged[5] = 140, 130
    if "requests" in known:
        return tight | {"requests": ragged}
    if op.name in INDEXERS:
        return {"batch": [(new, length) for length, new in ragged], "spare_rows": 0}
    if op.name in OWN_SIZES:
        return OWN_SIZES[op.name](count)
    if "lengths" in known:
        return tight | {"lengths": lengths}
    return tight | {"batch" if "batch" in known else "tokens": count}


@functools.lru_cache(maxsize=1)
def _built(spec, name, count):
    return declared(spec)[1].make(name, DEVICE, **sized(spec, count))[0]


def batch_of(spec, count):
    op, cases = declared(spec)
    reason = None
    for name in cases.tests:
        if not (reason := refusal(spec, cases.make(name, DEVICE)[0])):
            call = _built(op.reference_spec, name, count)
            if not (reason := refusal(spec, call)):
                return call
            break
    pytest.skip(reason)


class Request:
    """Cuts request `b` out of a batch's tensors. Axes are known by their sizes, so `count` is an unusual number."""

    def __init__(self, op, call, count, b):
        self.spans, self.offsets = {count: (b, 1)}, {}
        tensors = tensors_of(op, call)
        sizes = {size for tensor in tensors.values() for size in tensor.shape}
        for path, t in tensors.items():
            if t.shape == (count + 1,):
                self.offsets[path] = t[b : b + 2]
                if t[0] == 0 and int(t[-1]) in sizes:
                    self.spans[int(t[-1])] = int(t[b]), int(t[b + 1] - t[b])
                    self.offsets[path] = t[b : b + 2] - t[b]
        parts = {path: self.offsets.get(path, self.cut(t)) for path, t in tensors.items()}
        self.call = mapped(op, call, lambda path, t: t if parts[path].shape == t.shape else parts[path].clone())
        for name in call.keys() & LONGEST:
            self.call[name] = len(next(self.call[rows] for rows in ("q", "q_extend", "x", "kv") if rows in call))

    def cut(self, tensor):
        for axis, size in enumerate(tensor.shape):
            tensor = tensor.narrow(axis, *self.spans.get(size, (0, size)))
        return tensor

    def share(self, whole, alone, before):
        """Its part of a result. In a cache, that is where it changed something."""
        if before is None or self.cut(whole).shape != whole.shape:
            return self.cut(whole)
        old, new, together = (bits(tensor).view(-1, whole.itemsize) for tensor in (before, alone, whole))
        changed = (old != new).any(1, keepdim=True)
        return together.where(changed, new).view(whole.dtype).view(whole.shape)


def results(spec, function, call):
    """The tensors that a copy of `call` produces, and what those among its arguments held before."""
    op, cases = declared(spec)
    used = mapped(op, call, lambda path, tensor: tensor.clone() if path in op.writes else tensor)
    returned = function(**used)
    after, before = (results_of(op, cases, state, returned) for state in (used, call))
    tensors = {name: value for name, value in after.items() if isinstance(value, torch.Tensor)}
    return tensors, {name: None if name.startswith("return") else before[name] for name in tensors}


def together_and_alone(spec, count, rows, function):
    """For each of `rows`: its call, its results in the batch, and what `function` gives for it alone."""
    op, call = declared(spec)[0], batch_of(spec, count)
    kernel = get_kernel(spec.op, spec.backend, name=spec.name)
    whole, _ = results(spec, kernel, call)
    for b in rows:
        request = Request(op, call, count, b)
        alone, before = results(spec, function or kernel, request.call)
        assert alone.keys() == whole.keys() != set()
        yield request.call, {name: request.share(whole[name], alone[name], before[name]) for name in whole}, alone


@pytest.mark.slow
@pytest.mark.parametrize("count", [29, pytest.param(1031, marks=pytest.mark.gpu)])
@each([spec for spec in SPECS if spec.batch_invariant])
def test_a_requests_bits_do_not_depend_on_its_neighbours(spec, count):
    with batch_invariant():
        for _, together, alone in together_and_alone(spec, count, (0, 5, WATCHED), None):
            assert [name for name in alone if not torch.equal(bits(together[name]), bits(alone[name]))] == []


@pytest.mark.gpu
@each(SPECS)
def test_more_requests_than_a_short_grid_axis_holds(spec):
    op, cases = declared(spec)
    if op.reference.__module__.startswith("kernelcat.ops.linear."):
        wait_for_memory()  # for their states
    for call, together, alone in together_and_alone(spec, 65537, (WATCHED, 65535, 65536), oracle()(op.reference)):
        assert differences(op, cases, call, together, alone) == []
