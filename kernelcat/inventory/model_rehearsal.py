"""The rehearsal of a whole model for `warm_up`: one layer of each kind goes through the steps of a `PagedBatch`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.inventory.models import calls_of, empty_result, new_cache
from kernelcat.inventory.weightless import OneRank, fill_cache, weightless
from kernelcat.layers import CompressedAttention, Mixer, PagedBatch, PagedStep
from kernelcat.layers.models.build import build_layer, sites_of
from kernelcat.layers.models.reading import read_config
from kernelcat.layers.sparse.indexed import IndexedLayer
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.op import Op
from kernelcat.serving.batches import ANY_BATCH, MOST_ELEMENTS, SLOTS, Batch
from kernelcat.serving.call_rehearsal import batches_of
from kernelcat.serving.interception import intercepting
from kernelcat.serving.model_calls import Keywords
from kernelcat.serving.storage_views import mapped
from kernelcat.serving.values import Blanks, Values
from kernelcat.serving.warm_up import Stage

# The options that go to `new_cache`, with their names there. Only a layer with an indexer gets the last two.
_CACHE_FORM = {name: name for name in ("kv_layout", "k_scale", "v_scale", "fp8_rows")}
_CACHE_FORM["index_key_dtype"] = "index_dtype"
# The axes and dtypes of a multimodal model's positions, beside a step's own. `position_deltas` may give the last.
_MULTIMODAL_POSITIONS = ((3, torch.int32), (3, torch.int64), (1, torch.int64))


class _Kind(NamedTuple):
    """Layers that make the same `calls` in a decode step. The last of the `layers` is one, and it reads the others."""

    layers: Sequence[int]
    calls: Sequence[tuple[Op, Keywords]]
    heads: int

    def batches(self, sm_count: int) -> list[Batch]:
        """Those of each op that has several kernels, since a step takes the layer through all of them."""
        found = [batch for op, call in self.calls for batch in batches_of(op, call, sm_count) if batch != ANY_BATCH]
        return [batch for place, batch in enumerate(found) if batch not in found[:place]]


class _Step(NamedTuple):
    """`kind` is "extend", "saving" for one that also saves states, or "chain" or "tree" for drafts.

    `origin` is the batch of `batches_of` that it stands for. `positions` is an entry of `_MULTIMODAL_POSITIONS`.
    """

    batch: Batch
    kind: str
    origin: Batch = ANY_BATCH
    positions: tuple[int, torch.dtype] | None = None

    def keywords(self, step: PagedStep) -> dict[str, Tensor]:
        """For the layer's call."""
        if self.positions is None:
            return {}
        axes, dtype = self.positions
        return {"positions": torch.stack([step.positions // (axis + 1) for axis in range(axes)]).squeeze(0).to(dtype)}


class ModelRehearsal:
    """The arguments are those of `warm_up`."""

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        kv_dtype: torch.dtype | None,
        page_size: int,
        index_dtype: torch.dtype,
        options: Mapping[str, Any],
    ) -> None:
        self._config, self._dtype, self._kv_dtype = read_config(config), dtype, kv_dtype
        self._page_size, self._index_dtype, arguments = page_size, index_dtype, dict(options)
        self._trees, self._saves = arguments.pop("trees", False), arguments.pop("saves_states", False)
        self._length = arguments.pop("length", None)
        self._form = {own: arguments.pop(name) for name, own in _CACHE_FORM.items() if name in arguments}
        if "parallel" in arguments:
            arguments["parallel"] = OneRank(arguments["parallel"])
        self._arguments = arguments | {"device": "meta", "dtype": dtype}

    def for_later(self) -> ModelRehearsal:
        return self

    def _layers(self, indices: Sequence[int] | None = None) -> tuple[dict[int, Mixer], set[int]]:
        """New layers on "meta", and the indices of those through which they hand something over."""
        sites = sites_of(self._config, self._length, "meta")
        built = {i: build_layer(sites[i], self._arguments) for i in (range(len(sites)) if indices is None else indices)}
        return {i: layer for i, layer in built.items() if layer is not None}, set(sites[0].model.handovers)

    def _cache(self, layer: Mixer, pages: int, slots: int, make: Values) -> Any:
        unused = () if isinstance(layer, (IndexedLayer, CompressedAttention)) else ("fp8_rows", "index_dtype")
        form = {name: value for name, value in self._form.items() if name not in unused}
        form = mapped(form, lambda scale: make.uniform(scale.shape, 0.5, 1.5, scale.dtype), ())
        cache = new_cache(layer, pages, self._page_size, self._kv_dtype, state_slots=slots, **form)
        fill_cache(cache, make)
        return cache

    @functools.cached_property
    def _kinds(self) -> list[_Kind]:
        make, kinds = Blanks("meta"), {}
        with intercepting(empty_result):
            step, pages, slots = self._step(_Step(Batch([(1, 1)]), "extend"), make)
        for index, layer in self._layers()[0].items():
            calls = calls_of(weightless(layer, make, 0), step, self._cache(layer, pages, slots, make), self._dtype)
            key = tuple((op.name, CATALOG.host.fingerprint(call.values(), ())) for op, call in calls)
            if key not in kinds:
                kinds[key] = _Kind(sorted(self._layers([index])[1] | {index}), calls, len(vars(layer)["heads"]))
        return list(kinds.values())

    def _steps(self, kind: _Kind, sm_count: int) -> Iterator[_Step]:
        has_states = any("state_slots" in call for _, call in kind.calls)
        width = max(call["q"].shape[2] if "q" in call else 128 for _, call in kind.calls)
        for batch in kind.batches(sm_count):
            yield _Step(batch, "extend", batch)
            if self._saves and has_states:
                yield _Step(batch, "saving", batch)
            if (count := batch.longest) > 1 and not batch.spare_rows:
                # Every request of a verification has its rows, even an empty one.
                padding = min(batch.padding, MOST_ELEMENTS // (kind.heads * width * count))
                drafts = Batch([(count, cached) for _, cached in batch.requests[:2]], padding, batch.room)
                if not batch.padding:
                    yield _Step(drafts, "chain", batch)
                if self._trees:
                    yield _Step(drafts, "tree", batch)

    def _table(self, batch: Batch, make: Values) -> tuple[Tensor, int]:
        """`req_to_token`, and the pages that it uses. Only those that the step writes belong to one request."""
        size = self._page_size
        pages = shared = max(SLOTS // size, 2)
        table = torch.randint(shared, (len(batch.requests), -(-batch.capacity // size)), generator=make.generator)
        for row, (new, cached) in zip(table, batch.requests, strict=True):
            own = row[cached // size : -(-(cached + new) // size)]
            own.copy_(pages + make.permutation(len(own)))
            pages += len(own)
        return make.ints((table[:, :, None] * size + torch.arange(size)).flatten(1), self._index_dtype), pages

    def _step(self, wanted: _Step, make: Values) -> tuple[PagedStep, int, int]:
        """The step, and the pages and state slots that its caches need."""
        batch, kind, real = wanted.batch, wanted.kind, len(wanted.batch.requests)
        table, pages = self._table(batch, make)
        rows, new, cached, count = list(range(real)), batch.new[:real], batch.cached[:real], batch.longest
        steps = PagedBatch(table, self._page_size, batch.size, max(batch.rows, batch.size * count))
        if kind in ("chain", "tree"):
            # Only a request's first two states are kept, to save memory. In the tree, both tokens are roots.
            kept = [[real + 2 * row + token if token < 2 else -1 for token in range(count)] for row in rows]
            parents = [-1, -1, *range(1, count - 1)] if kind == "tree" else None
            step = steps.verify(rows, cached, count, parents, pad_requests=batch.size, draft_slots=kept)
            return step, pages, 3 * real
        if kind == "extend" and count == 1 and not batch.padding:
            return steps.decode(rows, cached), pages, real
        sizes: dict[str, Any] = {"pad_requests": batch.size, "pad_tokens": batch.rows, "max_seqlen_q": count}
        if kind == "saving":
            sizes |= {"save_at": [-(-n // 2) for n in new], "save_slots": [real + row for row in rows]}
        return steps.extend(rows, cached, new, **sizes), pages, real * (1 + (kind == "saving"))

    def __call__(self, stage: Stage) -> None:
        dry = isinstance(stage.make, Blanks)
        make = Blanks("meta") if dry else stage.make

        def run(op: Op, call: Keywords) -> Any:
            return empty_result(op, call) if dry else stage.run(op, call)

        def check_and_run(origin: Batch, op: Op, call: Keywords) -> Any:
            # A step that is there for another op could cost this one's reference much memory.
            if any(batch in (origin, ANY_BATCH) for batch in batches_of(op, call, stage.card.sm_count)):
                stage.check(op, _on_host(call) if dry else call)
            return run(op, call)

        def take(wanted: _Step, layers: Sequence[Mixer]) -> None:
            checked = functools.partial(check_and_run, wanted.origin)
            with intercepting(checked):
                step, pages, slots = self._step(wanted, make)
            hidden = make.normal(len(step.slots), layers[-1].hidden_size, dtype=self._dtype)
            for layer in layers:
                cache = self._cache(layer, pages, slots, make)
                with intercepting(checked if layer is layers[-1] else run):
                    layer(hidden, step, cache, reduce=False, **wanted.keywords(step))
                    if step.is_draft:
                        accepted = [1] if wanted.kind == "tree" else [0, 1]
                        layer.commit(step.accept([accepted] * len(wanted.batch.requests)), cache)

        for kind in self._kinds:
            steps = list(self._steps(kind, stage.card.sm_count))
            positions = max(max(step.batch.lengths) for step in steps)
            layers = [weightless(layer, make, positions) for layer in self._layers(kind.layers)[0].values()]
            if (rope := getattr(layers[-1], "rope", None)) is not None and rope.mrope_section is not None:
                steps += [_Step(steps[0].batch, "extend", positions=form) for form in _MULTIMODAL_POSITIONS]
            for wanted in steps:
                with stage.if_it_fits():
                    take(wanted, layers)


def _on_host(call: Keywords) -> Keywords:
    """The call with unwritten memory behind its tensors. On "meta", a launcher cannot see which are views of one."""
    memory: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def moved(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in memory:
            memory[storage] = torch.UntypedStorage(storage.nbytes())
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(memory[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    return mapped(call, moved, ())
