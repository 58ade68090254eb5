"""The pytest suite that ops and specs inherit from their declarations, for plug-ins as for the built-in ones.

Without a GPU it turns Triton's interpreter on, so import it before Triton.
"""

import pytest

from kernelcat.verification.machine import interpret_without_a_gpu

pytest.register_assert_rewrite("kernelcat.testing.suite")
interpret_without_a_gpu()

from kernelcat.testing.suite import Suite, specs_of  # noqa: E402

__all__ = ["Suite", "specs_of"]
