"""Holds every mixer of a tiny model to transformers' own module. On the CPU the ops run on their references."""

import torch
import transformers

from kernelcat.layers import PagedBatch, attention_layers
from tests.layers.serving import DEVICE, DTYPE, ON, assert_same

SMALL = {"intermediate_size": 16, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
"""The settings of a config that no mixer reads."""

_NAMES = ("self_attn", "linear_attn", "mixer")
# A tree whose accepted path is neither first nor unbroken: tokens 0, 2 and 4.
_PARENTS, _PATH = [-1, 0, 0, 1, 2], [0, 2, 4]


def random_model(config):
    """The language model, with weights that `DTYPE` holds exactly."""
    torch.manual_seed(0)
    config = config.get_text_config()
    if type(config) in transformers.MODEL_MAPPING:
        build = transformers.AutoModel.from_config
    else:  # The language model of some multimodal ones is not listed.
        build = getattr(transformers, type(config).__name__.replace("Config", "Model"))._from_config
    model = build(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.5
        parameter.copy_((torch.randn_like(parameter) * scale).to(DTYPE))
    return model


def mixers_of(model):
    """The name and the module of each layer's token mixer, by index."""
    blocks = {
        i: block for i, block in enumerate(model.layers) if getattr(block, "block_type", "") not in ("mlp", "moe")
    }
    return {i: next((n, getattr(block, n)) for n in _NAMES if hasattr(block, n)) for i, block in blocks.items()}


def observe(model, lengths, positions=None, embeddings=None):
    """What each mixer is given and gives back, by index and request."""
    mixers = mixers_of(model)
    inputs, outputs = {index: [] for index in mixers}, {index: [] for index in mixers}

    def recorder(index):
        def record(module, args, kwargs, result):
            inputs[index].append((args[0] if args else kwargs["hidden_states"])[0].to(**ON))
            outputs[index].append((result[0] if isinstance(result, tuple) else result)[0].to(DEVICE))

        return record

    handles = [module.register_forward_hook(recorder(i), with_kwargs=True) for i, (_, module) in mixers.items()]
    for request, length in enumerate(lengths):
        places = {} if positions is None else {"position_ids": positions[request][:, None].cpu()}
        given = torch.randn(length, model.config.hidden_size) if embeddings is None else embeddings[request]
        model(inputs_embeds=given[None], use_cache=False, **places)
    for handle in handles:
        handle.remove()
    return inputs, outputs


def loaded(model, config=None, indices=None, **arguments):
    layers = attention_layers(config or model.config, indices, **ON | arguments)
    weights = model.state_dict()
    for index, layer in layers.items():
        layer.load_weights(weights, f"layers.{index}.{layer.module_name}")
    return layers


def _poisoned(value):
    """Fill a cache with NaN, so that reading what was never written shows."""
    if isinstance(value, torch.Tensor):
        if value.dim() > 1 and value.numel():
            (value if value.stride(-1) == 1 else value.mT).view(torch.uint8).fill_(255)
    elif isinstance(value, (tuple, list)) or hasattr(value, "__dict__"):
        for part in value if isinstance(value, (tuple, list)) else vars(value).values():
            _poisoned(part)
    return value


class _Engine:
    """Serves two requests on shuffled pages, through all layers in their order, and compares each known token."""

    def __init__(self, layers, inputs, outputs, page_size, compare, cache):
        self.layers, self.inputs, self.outputs, self.compare = layers, inputs, outputs, compare
        per_row = -(-(max(len(x) for x in next(iter(inputs.values()))) + len(_PARENTS)) // page_size)
        pages = torch.randperm(3 * per_row, generator=torch.Generator().manual_seed(0))
        table = (pages[:, None] * page_size + torch.arange(page_size)).view(3, -1).to(DEVICE, torch.int32)
        self.batch, self.rows, self.done = PagedBatch(table, page_size, 3, table.numel()), [2, 0], [0, 0]
        sizes = {"pages": len(pages), "page_size": page_size, "state_slots": 4 + 2 * len(_PARENTS)}
        self.caches = {index: _poisoned(layer.new_cache(**sizes | cache)) for index, layer in layers.items()}

    def run(self, step, offsets):
        """`offsets` has each request's new tokens by their distance from its prefix, and None for a wrong guess."""
        tokens = [(b, None if n is None else self.done[b] + n) for b, own in enumerate(offsets) for n in own]
        known = [(row, b, place) for row, (b, place) in enumerate(tokens) if place is not None]
        rows = [row for row, _, _ in known]
        for index, layer in self.layers.items():
            hidden = torch.randn(len(step.slots), layer.hidden_size).to(**ON)
            hidden[rows] = torch.stack([self.inputs[index][b][place] for _, b, place in known])
            out = layer(hidden, step, self.caches[index])
            assert out.isfinite().all(), f"layer {index}"
            _named(self.compare, index, out[rows], torch.stack([self.outputs[index][b][p] for _, b, p in known]))

    def advance(self, counts):
        self.done = [done + count for done, count in zip(self.done, counts, strict=True)]

    def extend(self, counts, **options):
        self.run(self.batch.extend(self.rows, self.done, counts, **options), [range(count) for count in counts])
        self.advance(counts)

    def decode(self):
        self.run(self.batch.decode(self.rows, self.done, pad_requests=3), [[0], [0]])
        self.advance([1, 1])

    def verify(self, accepted, count, parents=None):
        step = self.batch.verify(self.rows, self.done, count, parents, pad_requests=3)
        self.run(step, [[path.index(token) if token in path else None for token in range(count)] for path in accepted])
        outcome = step.accept([path + [-1] * (count - len(path)) for path in accepted])
        for index, layer in self.layers.items():
            layer.commit(outcome, self.caches[index])
        self.advance([len(path) for path in accepted])

    def rewind(self, count, slot):
        """Take the first request back by `count` tokens, to the state that was saved in `slot`."""
        moves = torch.tensor([[slot], self.rows[:1]], device=DEVICE)
        for cache in self.caches.values():
            if hasattr(cache, "copy"):
                cache.copy(*moves)
        self.advance([-count, 0])


def _named(compare, index, got, want):
    try:
        compare(got, want)
    except AssertionError as error:
        raise AssertionError(f"layer {index}: {error}") from None


def check_mixers(config, *, lengths=(24, 17), page_size=4, model=None, compare=assert_same, cache=None, **arguments):
    """Check every mixer whole, as chunked prefill then decode, and after rejected drafts. Returns the layers.

    Args:
        lengths: of the two requests, each at least 14.
        model: in place of `random_model(config)`.
        compare: judges `(got, want)`.
        cache: further arguments of `new_cache`. `arguments` go to `attention_layers`.
    """
    model = model or random_model(config)
    layers = loaded(model, config, **arguments)
    assert {i: layer.module_name for i, layer in layers.items()} == {i: n for i, (n, _) in mixers_of(model).items()}
    inputs, outputs = observe(model, lengths)

    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    for index, layer in layers.items():
        _named(compare, index, layer(inputs[index][0]), outputs[index][0])
    for index, layer in layers.items():
        packed = layer(torch.cat(inputs[index]), cu_seqlens=starts, max_seqlen=max(lengths))
        _named(compare, index, packed, torch.cat(outputs[index]))

    engine = _Engine(layers, inputs, outputs, page_size, compare, cache or {})
    first, second = (length - 9 for length in lengths)
    engine.extend([first // 2, 0])
    saving = any(hasattr(each, "copy") for each in engine.caches.values())
    saves = {"save_at": [first - first // 2 - 2, 1], "save_slots": [1, -1]} if saving else {}
    engine.extend([first - first // 2, second - 1], pad_requests=3, pad_tokens=first + second, **saves)
    if saving:
        engine.rewind(2, 1)
    engine.extend([2 if saving else 0, 1])
    engine.decode()
    engine.verify([[0, 1], [0]], 4)
    engine.decode()
    engine.verify([_PATH, _PATH[:2]], len(_PARENTS), _PARENTS)
    engine.decode()
    engine.extend([length - done for length, done in zip(lengths, engine.done, strict=True)])
    return layers
