"""Hypothesis settings that draw the same few examples on every run. `FUZZ=50 make test` draws 50 times as many."""

import os

from hypothesis import HealthCheck, Phase, settings

_FACTOR = int(os.environ.get("FUZZ", "1"))


def seeded(examples):
    # Shrinking a failure would launch kernels for minutes, and the examples are small as they are.
    phases = (Phase.explicit, Phase.generate)
    return settings(
        max_examples=examples * _FACTOR,
        derandomize=True,
        deadline=None,
        phases=phases,
        suppress_health_check=list(HealthCheck),
    )
