"""The serving benchmark's requests, and the loop that serves them."""

import itertools
import statistics

import pytest

from benchmarks.serving.figures import figures_of
from benchmarks.serving.workload import CHAT, PROBE, TINY_CHAT, TINY_PROBE, Conversation, Served, Turn, serve


class Counter:
    """An engine that takes one step to prefill, and then gives each request `stride` tokens a step."""

    def __init__(self, stride=1):
        self.stride, self.steps, self.prompts, self.batches = stride, 0, [], []
        self._queued, self._missing, self._tokens = {}, {}, itertools.count(100)

    def submit(self, request, prompt, new_tokens):
        self.prompts.append(prompt)
        self._queued[request] = new_tokens

    def step(self):
        self.steps += 1
        self.batches.append((len(self._queued), len(self._missing)))
        news = {request: list(itertools.islice(self._tokens, self.stride)) for request in self._missing}
        news |= {request: [] for request in self._queued}
        self._missing = {request: n - self.stride for request, n in self._missing.items() if n > self.stride}
        self._missing, self._queued = self._missing | self._queued, {}
        return news


def lengths(conversations):
    return [(len(prefix), [(len(message), answer) for message, answer in turns]) for prefix, turns in conversations]


def test_the_seed_alone_decides_the_lengths():
    assert CHAT.draw(0, 1000) == CHAT.draw(0, 1000)
    assert lengths(CHAT.draw(0, 1000)) == lengths(CHAT.draw(0, 128256)) != lengths(CHAT.draw(1, 1000))


def test_prefixes_are_long_and_shared_and_turns_are_short_and_uneven():
    conversations = CHAT.draw(0, 1000)
    assert sorted(map(len, {tuple(prefix) for prefix, _ in conversations})) == sorted(CHAT.prefixes)
    messages = [len(turn.message) for _, turns in conversations for turn in turns]
    assert 10 * statistics.median(messages) < min(max(messages), *CHAT.prefixes)


@pytest.mark.parametrize("chat", [CHAT, TINY_CHAT])
def test_the_longest_possible_conversation_fits_the_limits(chat):
    assert max(chat.prefixes) + chat.turns[1] * (chat.message.longest + chat.answer.longest) <= chat.limits.context
    assert chat.users <= chat.limits.requests


@pytest.mark.parametrize("probe", [PROBE, TINY_PROBE])
def test_the_probe_needs_chunks_and_then_reuses_prefixes(probe):
    first, second = probe.batches(256)
    assert probe.limits.step_tokens < max(map(len, first)) <= probe.limits.context - probe.new_tokens
    assert second
    for prompt in second:
        assert prompt not in first
        assert any(earlier[:48] == prompt[:48] for earlier in first)


def test_a_turn_carries_the_history_and_waits_for_its_first_token():
    engine = Counter()
    served = serve(engine, [Conversation([7, 8], [Turn([9], 2), Turn([5, 6], 1)])], 1, lambda: engine.steps)
    assert engine.prompts == [[7, 8, 9], [7, 8, 9, 100, 101, 5, 6]]
    assert served == Served(seconds=5, prompt_tokens=10, output_tokens=3, first_token_seconds=[2, 2])


def test_prefills_arrive_among_decodes_and_every_token_is_counted():
    engine, conversations = Counter(), CHAT.draw(0, 1000)
    served = serve(engine, conversations, CHAT.users)
    assert served.output_tokens == sum(turn.answer_length for _, turns in conversations for turn in turns)
    assert max(map(sum, engine.batches)) == CHAT.users
    assert sum(map(all, engine.batches)) > engine.steps / 5


def test_an_engine_that_gives_too_many_tokens_is_not_credited():
    with pytest.raises(RuntimeError, match="1 more tokens"):
        serve(Counter(stride=2), [Conversation([7], [Turn([9], 3)])], 1)


def test_attention_is_the_engines_named_kernels_and_all_of_ours():
    from kernelcat.kernels.triton.attention.paged import body

    served = Served(seconds=2.0, prompt_tokens=50, output_tokens=30, first_token_seconds=[0.1, 0.2, 0.9])
    figures = figures_of(served, {"void FlashFwd<128>": 0.25, "gemm": 1.0, body._attend.fn.__name__: 0.5}, "FlashFwd")
    assert (figures.tokens_per_second, figures.first_token_median, figures.attention_seconds) == (15, 0.2, 0.75)
    assert figures.other_kernels == {"gemm": 1.0}
