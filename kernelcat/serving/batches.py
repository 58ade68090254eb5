"""The batches of a warm-up, which between them launch every kernel that serves one kind of layer.

A launcher chooses among its kernels by what the host knows: the numbers of requests and rows, and the room for keys.
The reference only spends time on the requests that have tokens. So a few real requests, with empty ones and unused room
around them, reach the kernels for large batches at little cost.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A kernel of its own schedules a batch of more requests.
_SMALL_BATCH = 32
# With fewer pairs of a request and a KV head for each SM, or fewer keys in them, decodes take a tile with more warps.
_LANES_PER_SM, KEYS_PER_SM = 3, 1100
_MOST_LANES_PER_SM = 20
# The rows in the tiles for drafts, and the most in a tile of a prompt.
_DRAFT_ROWS, _TILE_ROWS = (16, 32, 64), 192
# With so many keys, several programs share the top-k of one query.
_MANY_INDEX_KEYS = 50_000
_LONG_PROMPT = 1024
# About the most elements in a batch's queries, and in the keys of one request. The reference holds them in float64.
MOST_ELEMENTS = 1 << 21
# The slots of a cache. Longer requests come back to the same pages.
SLOTS = 512


class Batch(NamedTuple):
    """The `requests`, each as its new tokens and those cached before them, and then `padding` ones without any.

    Attributes:
        room: the keys that each request could hold, where that is more than the longest has.
        spare_rows: the rows of queries after the last request.
        bound: the new tokens that a request could have, where that is more than the longest has.
    """

    requests: Sequence[tuple[int, int]]
    padding: int = 0
    room: int = 0
    spare_rows: int = 0
    bound: int = 0

    @property
    def size(self) -> int:
        return len(self.requests) + self.padding

    @property
    def new(self) -> list[int]:
        return [new for new, _ in self.requests] + [0] * self.padding

    @property
    def cached(self) -> list[int]:
        return [cached for _, cached in self.requests] + [0] * self.padding

    @property
    def lengths(self) -> list[int]:
        return [new + cached for new, cached in self.requests] + [0] * self.padding

    @property
    def longest(self) -> int:
        """For `max_seqlen_q`."""
        return max(self.bound, *self.new)

    @property
    def rows(self) -> int:
        return sum(self.new) + self.spare_rows

    @property
    def capacity(self) -> int:
        return max(self.room, *self.lengths)

    def with_at_most(self, tokens: int) -> Batch:
        """The same, with no more new `tokens` in a request."""
        return self._replace(requests=[(min(new, tokens), cached) for new, cached in self.requests])


ANY_BATCH = Batch([(37, 19), (1, 70)])
"""For an op that has the same kernels for every batch."""


def number(options: Mapping[str, Any], name: str, default: Any) -> Any:
    """An option, unless it is absent or no number. The op's own check refuses a bad one."""
    return value if isinstance(value := options.get(name), (int, float)) else default


def attention_batches(heads: int, kv_heads: int, width: int, sm_count: int, options: Mapping[str, Any]) -> list[Batch]:
    """For heads of this `width` on a card with `sm_count` SMs. `options` are the op's, of which a window counts."""
    window = number(options, "window_left", number(options, "sliding_window_size", -1))
    reaches = [int(reach) for reach in (window, number(options, "chunk_size", 0) - 1) if reach >= 0]
    batches = _attention_batches(heads, kv_heads, width, sm_count, min(reaches, default=0))
    if (capacity := number(options, "cache_capacity", 0)) and reaches:  # it has room for only so many new tokens
        most = max(int(capacity - number(options, "sink_tokens", 0)) - min(reaches), 1)
        return [batch.with_at_most(most) for batch in batches]
    return batches


def _attention_batches(heads: int, kv_heads: int, width: int, sm_count: int, reach: int) -> list[Batch]:
    """`reach` is how many keys a request needs before the layer hides any."""
    group, most_keys = max(heads // kv_heads, 1), MOST_ELEMENTS // (kv_heads * width)
    long = min(max(most_keys, 400), 1100)
    far = max(long, reach + 150) if reach <= 4 * most_keys else long
    # The keys beyond a narrow window do not count, so it takes more requests.
    lanes = max(_LANES_PER_SM, min(KEYS_PER_SM // (reach or KEYS_PER_SM) + 1, _MOST_LANES_PER_SM)) * sm_count
    crowd = max(lanes // kv_heads, _SMALL_BATCH)
    # A request has `group` rows for each token. Drafts fill each height of tile, and a turn is taller than them all.
    drafts = sorted({max(rows // group, 3) for rows in _DRAFT_ROWS})
    turn, prompt = max(80 // group, 9), max(300 // group, 70)
    full_card = min(_TILE_ROWS * sm_count, MOST_ELEMENTS // width) // heads
    return [
        # One long request has many splits to combine, and a crowd has few for each.
        Batch([(1, far)], room=8192),
        Batch([(1, long), (1, 36), (1, 0)], crowd),
        Batch([(1, 70), (1, 0)]),  # too short to be split
        Batch([(2, long // 2), (2, 70)]),
        Batch([(2, long), (1, 36)], crowd),
        *(Batch([(tokens, long // 2)]) for tokens in drafts),
        # A short turn on a long prefix is split too. Decodes among longer requests may get a launch of their own.
        Batch([(turn, long), (1, 300)], padding=5, room=2048),
        Batch([(prompt, 0), (1, long)], crowd, room=2048),
        # More tiles of queries than the card has SMs.
        Batch([(prompt, 23)], _SMALL_BATCH - 1, spare_rows=max(full_card - prompt, 0)),
    ]


def choosing_batches(options: Mapping[str, Any]) -> list[Batch]:
    """For `select_keys` or `select_blocks`. Only a query with more keys than it may choose has them scored."""
    group = options.get("group_size", 1)
    enough = options["top_k"] * group * options.get("block_size", 1) * 3 // 2
    return [Batch([(1, _MANY_INDEX_KEYS * group), (1, enough)]), Batch([(20, enough), (2, 36)])]


def sparse_batches(heads: int, kv_heads: int, width: int, sm_count: int) -> list[Batch]:
    """For `sparse_attention`, in which every query has a list of its own, as if it were a decode."""
    # The reference gathers the keys of all a request's queries at once, so each has few.
    batches = [Batch([(1, 3000)]), Batch([(4, 3000), (1, 36), (3, 0)], _SMALL_BATCH), Batch([(4, 200), (4, 61)])]
    # More queries get fewer splits, then fewer warps, and at last no splits.
    counts = [lanes * sm_count // kv_heads for lanes in (1, _LANES_PER_SM + 1, _MOST_LANES_PER_SM)]
    rows = [count for count in counts if 0 < count * heads * width <= 12 * MOST_ELEMENTS]
    batches += [Batch([(4, 3000)], spare_rows=count) for count in rows]
    # A long prompt's queries may share their reads.
    is_affordable = sm_count and _LONG_PROMPT * heads * width <= 12 * MOST_ELEMENTS
    return batches + [Batch([(4, 3000)], spare_rows=_LONG_PROMPT, bound=_LONG_PROMPT)] * bool(is_affordable)


def block_table_cases(call: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For `fill_block_tables`, the parameters of its cases' builder: a plain step, and one of drafts that branch."""
    page = call["page_size"]
    long = 130 * page + 1100  # more entries than a program fills at a time
    form = {"lengths": (long, 0, page - 1, page), "page_size": page, "width": long + 2 * page + 16}
    form["first_columns"] = None if call["first_columns"] is None else (7, 3, 0, 1)
    form["maps"] = [name for name in ("slot_map", "page_map") if call[name] is not None]
    return [form | {"added": added, "branches": n, "draft_steps": n} for added, n in ((0, 1), (1, 2))]


def tree_mask_cases(call: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The same for `pack_tree_mask`. The last request is padding."""
    return [{"count": call["count"], "whole_rows": call["prefix_lens"] is not None, "padding": 1}]


def recurrent_batches(heads: int, sm_count: int) -> list[Batch]:
    """For a layer with states, whose cached tokens only say whether a request has one."""
    return [
        Batch([(1, 9), (1, 0)]),
        Batch([(3, 9), (3, 0)]),
        Batch([(20, 9)]),
        # A long prompt is cut into chunks, and those may be shared among programs.
        Batch([(200, 0), (1, 9)], padding=5),
        # By its rows, this could have more prompts than fill the card.
        Batch([(20, 9), (17, 0)], _SMALL_BATCH, spare_rows=40 * sm_count // heads),
    ]
