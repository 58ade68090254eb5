"""The engines' Triton kernels take their first config, since tuning would compile them all."""

from triton.runtime.autotuner import Autotuner


def install():
    Autotuner.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())
