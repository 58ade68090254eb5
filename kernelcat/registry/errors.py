"""What the catalog raises and warns."""

import sys
import warnings


class NoKernelError(RuntimeError):
    """No candidate can run the call. The message lists each one with its reasons."""


class MalformedCallError(ValueError, TypeError):
    """The call breaks its op's contract. Nothing has been written."""


class FallbackWarning(UserWarning):
    """A call on a GPU was given to the PyTorch reference, which is slow."""


class PluginWarning(UserWarning):
    """A plug-in, or the cases of one of its ops, failed to load and was skipped."""


class NonFiniteWarning(RuntimeWarning):
    """Under `KERNELCAT_CHECK=1`, a call produced NaN or Inf."""


class MismatchWarning(RuntimeWarning):
    """In the shadow mode, a kernel's result differed from the reference's."""


class StruckWarning(RuntimeWarning):
    """A warm-up found that a kernel is wrong, or does not compile or load, and another serves in its place."""


class UncheckedWarning(RuntimeWarning):
    """A warm-up could not compare a kernel with the reference. The kernel still serves."""


class TuningWarning(UserWarning):
    """The tuning file, or a part of it, does not apply here and is not obeyed."""


def cause(error: BaseException) -> str:
    """An exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into kernelcat, however many wrappers lie between."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("kernelcat."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
