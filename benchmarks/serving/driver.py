"""What the benchmark needs of an engine. The module `drivers/<engine>.py` is a `Driver`."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch

from benchmarks.serving.models import Model

ENGINES = ("vllm", "sglang")
TRANSFORMERS = "transformers"


@dataclass(frozen=True)
class Setup:
    """One start of an engine. Equal setups run once, however many comparisons have them.

    Attributes:
        backend: the engine's name for an attention backend. One that starts with "transformers" runs there instead.
        options: further settings, which only the driver reads.
    """

    backend: str
    model: Model
    options: Mapping[str, Any] = field(default_factory=dict)


def in_transformers(model: Model) -> tuple[Setup, Setup]:
    """Two peers that need no kernel of the engine's: in fp32, and in the checkpoint's dtype."""
    return Setup(f"{TRANSFORMERS}-fp32", model, {"fp32": True}), Setup(TRANSFORMERS, model)


@dataclass(frozen=True)
class Comparison:
    """kernelcat against two peers, which are the engine's own backends where possible.

    Attributes:
        peers: two or more. The first two that run are used.
        control: a setup that attends differently, so its logits must be far from the peers'.
        control_is: that difference in a few words, such as "no sinks".
    """

    name: str
    ours: Setup
    peers: tuple[Setup, ...]
    control: Setup
    control_is: str


@dataclass(frozen=True)
class Limits:
    """What an engine must have room for, in tokens and requests."""

    context: int
    requests: int
    step_tokens: int  # longer prompts are prefilled in chunks
    cache_tokens: int


@dataclass(frozen=True)
class Launch:
    """All that a driver is told.

    Attributes:
        folder: holds config.json, and the checkpoint if `setup.model.weights`.
        scratch: an empty folder of this job, for rendezvous files and the like.
        timed: whether this is the chat workload, which needs no logits.
        tiny: whether the model and the workload have their sizes for a CPU.
    """

    setup: Setup
    folder: Path
    scratch: Path
    limits: Limits
    timed: bool
    tiny: bool


class Generation(NamedTuple):
    """A request's new tokens, and the `[len(tokens), vocabulary]` logits or log-probabilities that each came from."""

    tokens: list[int]
    logits: torch.Tensor


class Engine(Protocol):
    """A started engine, with prefix caching on. It samples greedily, and never stops at an end-of-text token.

    Its model runs in this process, where the profiler looks for the kernels.
    """

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Generation]:
        """Serve these prompts together, to the end."""

    def submit(self, request: int, prompt: list[int], new_tokens: int) -> None:
        """Queue a request under a number that has not been used before."""

    def step(self) -> Mapping[int, Sequence[int]]:
        """Run one step of the scheduler. Returns the tokens that are new since the last call, by request."""

    def forget(self) -> None:
        """Empty the prefix cache. No request is running."""

    def facts(self) -> dict[str, Any]:
        """What ran so far, to be stored as JSON: the backend's class, the graph mode, accepted draft tokens.

        Raises if that is not what the setup asked for.
        """


class Driver(Protocol):
    """A module that imports its engine only inside `start`.

    Attributes:
        COMPARISONS: what `compare` runs.
        CHAT: what `chat` times. The first is kernelcat, and the second is the backend that it is measured against.
        ATTENTION_KERNELS: a pattern that is found in the names of the engine's own attention and cache-write kernels.
    """

    COMPARISONS: Sequence[Comparison]
    CHAT: Sequence[Setup]
    ATTENTION_KERNELS: str

    def start(self, launch: Launch) -> Engine:
        """Start the engine offline and on loopback, with no usage statistics."""


def driver_of(engine: str) -> Driver:
    return cast(Driver, importlib.import_module(f"benchmarks.serving.drivers.{engine}"))
