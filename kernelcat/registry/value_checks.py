"""The checks round a launch that read tensors' values: of indices before it, and for NaN and Inf after it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelcat.registry.errors import NonFiniteWarning, warn_caller
from kernelcat.registry.host import Host
from kernelcat.registry.op import Op
from kernelcat.registry.selector import Decision


def with_index_check(launcher: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """For `bind`, which leaves out every other check."""

    def run(*args: Any, **kwargs: Any) -> Any:
        op.enforce(op.check_values, op.bind(args, kwargs))
        return launcher(*args, **kwargs)

    return run


def with_value_checks(runner: Callable[..., Any], decision: Decision, host: Host) -> Callable[..., Any]:
    """`runner` with the checks that the device, the spec and the settings ask for. Without any, `runner` itself."""
    op, spec, situation = decision.op, decision.winner, decision.situation
    assert spec is not None
    checks_results = situation.settings.check_values
    must_check = situation.device.kind == "cpu" or spec.trusts_indices
    checks_indices = op.check_values is not None and (checks_results or must_check)
    if not decision.can_read_values or not (checks_results or checks_indices):
        return runner

    def run(*args: Any, **kwargs: Any) -> Any:
        if host.capturing():  # nothing can be read back
            return runner(*args, **kwargs)
        arguments = op.bind(args, kwargs)
        op.enforce(op.check_values, arguments)
        result = runner(*args, **kwargs)
        if checks_results and (fault := host.non_finite(op, arguments, result)):
            warn_caller(f"{op.name}: {spec.label} left {fault}", NonFiniteWarning)
        return result

    return run
