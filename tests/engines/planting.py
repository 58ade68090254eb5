"""Serving with a wrong kernel ahead of all others, for each op that a backend should check at its start."""

import pkgutil

from kernelcat.ops.common.catalog import CATALOG
from tests.inventory import planted


def serve(ops, target, /, *args, **kwargs):
    """What `target` returns, and the ops whose wrong kernel was struck. A right one, in fp32, comes next."""
    for op in ops:
        planted.plant(op, planted.spoiling, priority=200, graph_safe=True)
        planted.plant(op, planted.right, graph_safe=True)
    served = pkgutil.resolve_name(target)(*args, **kwargs)
    return served, sorted((spec.op.partition(".")[2], spec.name) for spec in CATALOG.selector.struck)
