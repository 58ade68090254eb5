"""Rules that specs of several families share."""

from __future__ import annotations

from collections.abc import Callable

from kernelcat.registry.op import Arguments
from kernelcat.registry.spec import Rule


def _listed(names: tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def one_dtype(*names: str) -> Rule:
    """Arguments that are None do not count."""

    def holds(a: Arguments) -> bool:
        return len({tensor.dtype for name in names if (tensor := getattr(a, name)) is not None}) <= 1

    return Rule(f"one dtype for {_listed(names)}", holds)


def within_32_bits(*names: str) -> Rule:
    """For tensors that a kernel addresses with 32-bit offsets."""
    return Rule(
        f"fewer than 2^31 elements in {_listed(names)}",
        lambda a: all(getattr(a, name).numel() < 2**31 for name in names),
    )


def affordable(queries: Callable[[Arguments], int], heads: Callable[[Arguments], int]) -> Rule:
    """For attention's references, whose time grows with the square of a request's queries, to hours and beyond."""
    return Rule(
        "at most 2^40 scores among one request's queries (their number squared, times the heads)",
        lambda a: queries(a) ** 2 * heads(a) <= 2**40,
    )


def head_size_64_to_512(name: str) -> Rule:
    return Rule("a head size of 64, 128, 256 or 512", lambda a: getattr(a, name).shape[-1] in (64, 128, 256, 512))
