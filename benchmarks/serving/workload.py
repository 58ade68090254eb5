"""The seeded requests: a few probes whose logits are compared, and a chat workload that is timed."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.serving.driver import Engine, Generation, Limits

_FIRST_TOKEN = 3  # after the padding, start and end tokens
_request_numbers = itertools.count()


def _tokens(rng: random.Random, count: int, vocabulary: int) -> list[int]:
    return rng.choices(range(_FIRST_TOKEN, vocabulary), k=count)


@dataclass(frozen=True)
class Probe:
    """Two batches. The first mixes chunked prefill with decode, and the second finds its prefixes in the cache."""

    lengths: tuple[int, ...]
    new_tokens: int
    limits: Limits

    def batches(self, vocabulary: int) -> list[list[list[int]]]:
        rng = random.Random(0)
        first = [_tokens(rng, length, vocabulary) for length in self.lengths]
        longest = sorted(first, key=len)[-(len(first) // 3) :]
        second = [prompt[: len(prompt) * 7 // 8] + _tokens(rng, len(prompt) // 16, vocabulary) for prompt in longest]
        return [first, second]

    def run(self, engine: Engine, vocabulary: int) -> list[Generation]:
        return [result for batch in self.batches(vocabulary) for result in engine.generate(batch, self.new_tokens)]


# Neither batch has a size that a graph is captured for, so both are padded.
PROBE = Probe((1, 15, 16, 17, 130, 700, 1500, 3000, 5000, 33, 64), 16, Limits(8192, 16, 2048, 24576))
TINY_PROBE = Probe((3, 17, 70), 4, Limits(128, 4, 48, 512))


class Lengths(NamedTuple):
    """A log-normal distribution: most lengths are near the median, and a few are many times as long."""

    median: int
    sigma: float
    longest: int

    def draw(self, rng: random.Random) -> int:
        return max(2, min(self.longest, round(rng.lognormvariate(math.log(self.median), self.sigma))))


class Turn(NamedTuple):
    message: list[int]
    answer_length: int


class Conversation(NamedTuple):
    prefix: list[int]
    turns: list[Turn]


@dataclass(frozen=True)
class Chat:
    """Conversations that each open with one of a few long prefixes, such as a system prompt or a document.

    Attributes:
        users: how many conversations run at once.
        turns: the fewest and the most in a conversation.
    """

    prefixes: tuple[int, ...]
    conversations: int
    users: int
    turns: tuple[int, int]
    message: Lengths
    answer: Lengths
    limits: Limits

    def draw(self, seed: int, vocabulary: int) -> list[Conversation]:
        # Lengths have a generator of their own, so that they are the same for every vocabulary.
        sizes, words = random.Random(seed), random.Random(f"words {seed}")
        prefixes = [_tokens(words, length, vocabulary) for length in self.prefixes]

        def turn() -> Turn:
            return Turn(_tokens(words, self.message.draw(sizes), vocabulary), self.answer.draw(sizes))

        return [
            Conversation(sizes.choice(prefixes), [turn() for _ in range(sizes.randint(*self.turns))])
            for _ in range(self.conversations)
        ]


CHAT = Chat(
    prefixes=(1100, 2300, 3000, 4200, 5900, 8100),
    conversations=96,
    users=48,
    turns=(2, 4),
    message=Lengths(70, 1.1, 1500),
    answer=Lengths(50, 0.7, 256),
    limits=Limits(context=16384, requests=64, step_tokens=8192, cache_tokens=131072),
)
TINY_CHAT = Chat((20, 37), 3, 2, (2, 2), Lengths(4, 0.7, 12), Lengths(2, 0.5, 3), Limits(128, 4, 48, 512))


@dataclass
class Served:
    """What serving some conversations took. Prompt tokens count whether or not the prefix cache had them."""

    seconds: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)


@dataclass
class _Request:
    history: list[int]
    later_turns: Iterator[Turn]
    missing: int  # tokens of the answer that have not come yet
    sent: float | None  # None once the first token has come


def serve(
    engine: Engine, conversations: Sequence[Conversation], users: int, clock: Callable[[], float] = time.perf_counter
) -> Served:
    """Serve in a closed loop: a user sends the next turn, with the whole history, as soon as an answer ends.

    At most one conversation joins in a step, so prefills keep arriving among the decodes.
    """
    served, waiting = Served(), deque(conversations)
    running: dict[int, _Request] = {}

    def send_next(history: list[int], turns: Iterator[Turn]) -> None:
        if turn := next(turns, None):
            number, prompt = next(_request_numbers), history + turn.message
            running[number] = _Request(list(prompt), turns, turn.answer_length, clock())
            served.prompt_tokens += len(prompt)
            engine.submit(number, prompt, turn.answer_length)

    begun = clock()
    while waiting or running:
        if waiting and len(running) < users:
            conversation = waiting.popleft()
            send_next(conversation.prefix, iter(conversation.turns))
        news = engine.step()
        now = clock()
        for number, tokens in news.items():
            if not tokens:
                continue
            request = running[number]
            if request.sent is not None:
                served.first_token_seconds.append(now - request.sent)
                request.sent = None
            request.history += tokens
            request.missing -= len(tokens)
            served.output_tokens += len(tokens)
            if request.missing < 0:
                raise RuntimeError(f"request {number} got {-request.missing} more tokens than it asked for")
            if request.missing == 0:
                del running[number]
                send_next(request.history, request.later_turns)
    served.seconds = clock() - begun
    return served
