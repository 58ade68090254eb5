"""What surrounds a launch when the user asks for it: value checks, the trace and the shadow mode."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from kernelcat.registry.errors import MismatchWarning, NonFiniteWarning
from kernelcat.registry.host import Host
from kernelcat.registry.op import Op
from kernelcat.registry.selector import Decision
from kernelcat.registry.targets import resolve
from kernelcat.registry.watchers import route_of

# From here through the handle, to its caller.
_CALLER = 3


def with_index_check(launcher: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """For `bind`, which leaves out every other check."""

    def run(*args: Any, **kwargs: Any) -> Any:
        op.enforce(op.check_values, op.bind(args, kwargs))
        return launcher(*args, **kwargs)

    return run


def attended(runner: Callable[..., Any], decision: Decision, host: Host) -> Callable[..., Any]:
    """`runner` with all that the decision's settings ask for; or if that is nothing, `runner` itself."""
    op, spec, settings, device = decision.op, decision.winner, decision.situation.settings, decision.situation.device
    assert spec is not None
    has_values = device.is_gpu or device.kind == "cpu"
    checks_results = has_values and settings.check_values
    must_check = device.kind == "cpu" or (device.is_gpu and spec.trusts_indices)
    checks_indices = op.check_values is not None and (checks_results or must_check)
    shadow = settings.shadow if has_values and spec is not op.reference_spec else None
    tallies = [(trace, trace._tally(route_of(decision))) for trace in settings.traces]
    if not (checks_results or checks_indices or shadow or tallies):
        return runner

    def run(*args: Any, **kwargs: Any) -> Any:
        sampled = shadow is not None and shadow._samples()
        # Nothing can be read back while a graph is being captured.
        reads = (checks_results or checks_indices or sampled) and not host.capturing()
        arguments = op.bind(args, kwargs) if reads else None
        if arguments is not None and checks_indices:
            op.enforce(op.check_values, arguments)
        for trace, tally in tallies:
            trace._count(tally)
        if arguments is None:
            return runner(*args, **kwargs)
        launch = functools.partial(runner, *args, **kwargs)
        result, mismatch = resolve(host.shadowed)(shadow, op, spec, arguments, launch) if sampled else (launch(), None)
        if mismatch:
            warnings.warn(mismatch, MismatchWarning, stacklevel=_CALLER)
        if checks_results and (fault := host.non_finite(op, arguments, result)):
            warnings.warn(f"{op.name}: {spec.label} left {fault}", NonFiniteWarning, stacklevel=_CALLER)
        return result

    return run
