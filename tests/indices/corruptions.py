"""Bad index values for any op, found by asking its own `check_values` what it refuses."""

from itertools import islice
from typing import NamedTuple

import torch

from kernelcat.ops.common.dtypes import INDICES
from kernelcat.verification.verify import tensors_of

# Of an index tensor's elements, how many are tried in search of one that the call uses.
_TRIES = 24


class Corruption(NamedTuple):
    """The element `place` of the tensor at `path` takes `value`. A bound on the host has no place.

    With the place `()`, the value is a list that replaces the whole tensor.
    """

    path: str
    place: tuple | None
    value: int | list

    def apply(self, op, call):
        """Returns the value that was there."""
        if self.place is None:
            old, call[self.path] = call[self.path], self.value
            return old
        tensor = tensors_of(op, call)[self.path]
        old, tensor[self.place] = tensor[self.place].tolist(), tensor.new_tensor(self.value)
        return old

    def objection(self, op, call):
        """Why `check_values` refuses the corrupted call, or None if it does not."""
        old = self.apply(op, call)
        try:
            op.check_values(op.bind((), call))
        except ValueError as error:
            return str(error)
        finally:
            self._replace(value=old).apply(op, call)
        return None


def index_paths(op, call):
    """The integer tensors that a call reads, and its bounds on their values, whose names begin with `max_`."""
    written = op.written(op.bind((), call))
    tensors = [path for path, t in tensors_of(op, call).items() if t.dtype in INDICES and t.numel()]
    bounds = [name for name, value in call.items() if name.startswith("max_") and type(value) is int]
    return [path for path in tensors if path not in written] + (bounds if op.check_values else [])


def _places(tensor):
    """From the middle outwards, so that good requests lie on both sides. Then the ends."""
    count = tensor.numel()
    spread = sorted({i * count // _TRIES for i in range(_TRIES)}, key=lambda i: abs(2 * i - count + 1))
    numbers = dict.fromkeys([*spread, count - 1, 0])
    return [tuple(int(i) for i in torch.unravel_index(torch.tensor(n), tensor.shape)) for n in numbers]


def _nearest_refused(op, call, far, good):
    """Move a refused value towards the accepted `good`, while the same argument is blamed for it.

    A slot that another token has too is passed over. It lies within the cache, and engines pad with one such slot.
    """
    blamed = far.objection(op, call).partition(":")[0]
    reach = 1
    while (gap := abs(far.value - good)) > 1:
        # The limit is nearly always close to the good value, so the steps start small.
        step = min(gap // 2, reach)
        middle = far._replace(value=good + (step if far.value > good else -step))
        objection = middle.objection(op, call) or ""
        if objection.partition(":")[0] == blamed and "distinct slots" not in objection:
            far = middle
        else:
            good, reach = middle.value, 8 * reach
    return far


def _bounds(op, call, path):
    def passes_the_other_checks(value):
        try:
            op.check(op.bind((), {**call, path: value}))
        except ValueError:
            return False
        return True

    def refused(values):
        tried = (Corruption(path, None, value) for value in values)
        return (c for c in tried if passes_the_other_checks(c.value) and c.objection(op, call))

    values = range(call[path])
    return list(dict.fromkeys([*islice(refused(reversed(values)), 1), *islice(refused(values), 2)]))


def corruptions(op, call, path, thorough):
    """Values just too high and just too low, and if `thorough` far ones. A value that passes must be safe too."""
    if path in call and type(call[path]) is int:
        return _bounds(op, call, path)[: None if thorough else 1]
    tensor, found = tensors_of(op, call)[path], []
    places, limits = _places(tensor), torch.iinfo(tensor.dtype)
    for extreme in (limits.max, limits.min):
        tried = (Corruption(path, place, extreme) for place in places)
        refused = [c for c in tried if op.check_values and c.objection(op, call)] if thorough else []
        if not thorough and op.check_values:
            refused = [c for c in [next((c for c in tried if c.objection(op, call)), None)] if c]
        if not refused:
            found.append(Corruption(path, places[0], extreme))
            continue
        for far in dict.fromkeys([refused[0], min(refused), max(refused)]):
            good = int(tensor[far.place])
            found += [_nearest_refused(op, call, far, good), far][: 1 + thorough]
            # Narrowed to 32 bits, this one would look like the good value.
            if thorough and tensor.dtype == torch.int64:
                found.append(far._replace(value=good + (2**32 if extreme > 0 else -(2**32))))
    return found
