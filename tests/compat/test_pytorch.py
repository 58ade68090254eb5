"""PyTorch and transformers have each fault in exactly the versions that its patch declares.

A probe goes round our patch, and returns whether the library is right by itself. tests/compile and tests/huggingface
show that the patches work.
"""

import importlib.metadata
import importlib.util
import inspect
import sys
from unittest.mock import Mock

import pytest
import torch

from kernelcat.compat.patches import PATCHES


def unpatched(function):
    return function.args[0] if hasattr(function, "func") else function


def dynamo_views():
    def step(k, v):
        torch.ops.compat_probe.add_one(k, v)

    def add_one(k, v):
        k.add_(1), v.add_(1)

    library = torch.library.Library("compat_probe", "FRAGMENT")
    library.define("add_one(Tensor(a!) k, Tensor(b!) v) -> ()")
    library.impl("add_one", add_one, "CompositeExplicitAutograd")
    torch.compiler.reset()
    pool = torch.zeros(3, 3, 2, 4, 2, 8)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=False)
    for layer in range(3):
        compiled(pool[layer, :, 0], pool[layer, :, 1])
    return bool(pool.eq(1).all())


def inductor_slices():
    from torch._higher_order_ops import auto_functionalize

    base = torch.zeros(8, 4)[2:]
    return unpatched(auto_functionalize.try_use_slice)(base, base[1:3]) in (None, (0, 1, 3))


def inductor_symbolic_offsets():
    from torch._inductor.lowering import lowerings

    lowering = lowerings.get(torch.ops.aten.sym_storage_offset.default)
    return lowering is not None and not inspect.unwrap(lowering).__module__.startswith("kernelcat.")


def inductor_input_offsets():
    from torch._inductor.graph import GraphLowering
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    as_strided = torch.ops.aten.as_strided.default
    graph = make_fx(lambda x: (as_strided(x, [2], [1], 5),), tracing_mode="fake")(torch.zeros(16)[4:])
    example = next(iter(graph.graph.nodes)).meta["val"]
    lowering = GraphLowering(graph, [example])
    with pytest.MonkeyPatch.context() as patch, V.set_fake_mode(example.fake_mode), V.set_graph_handler(lowering):
        patch.setitem(lowerings, as_strided, unpatched(lowerings[as_strided]))
        lowering.run(example)
        return lowering.graph_outputs[0].get_layout().offset == 5 - 4


def continuous_batching():
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    model = Mock(config=Mock(_attn_implementation="kernelcat"), dtype=torch.float32, _supports_flash_attn=False)
    try:
        inspect.unwrap(ContinuousBatchingManager.switch_to_cb_friendly_attn)(Mock(), model)
    except ValueError:
        return False
    return not model.set_attn_implementation.called


def minimax_m3_padding():
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLAttention

    from kernelcat.layers import register_transformers
    from tests.huggingface.models import PADDINGS, TOKENS, tiny

    def attend(layer, q, k, v, mask, **keywords):
        masks.append(mask)
        return q.transpose(1, 2), None

    register_transformers()
    masks = []
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(MiniMaxM3VLAttention, "forward", MiniMaxM3VLAttention.forward.__wrapped__)
        patch.setattr(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: attend)
        tiny("minimax_m3_vl_text")(TOKENS, attention_mask=PADDINGS["left"])
    return all(mask is not None for mask in masks)


def deepseek_v4_window():
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

    from kernelcat.layers import register_transformers
    from tests.huggingface.models import TOKENS, tiny

    def attend(layer, q, k, v, mask, **keywords):
        names.update(keywords)
        return q.transpose(1, 2), None

    register_transformers()
    names = set()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(DeepseekV4Attention, "forward", DeepseekV4Attention.forward.__wrapped__)
        patch.setattr(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: attend)
        tiny("deepseek_v4")(TOKENS)
    return any("indices" in name for name in names)


def dropped_offsets():
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from tests.huggingface.models import TOKENS, tiny

    def attend(layer, q, k, v, mask, **keywords):
        given.append("cu_seq_lens_q" in keywords)
        return q.transpose(1, 2), None

    given = []
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: attend)
        for family in ("nemotron", "stablelm"):
            tiny(family, "eager")(TOKENS, cu_seq_lens_q=torch.tensor([0, TOKENS.numel()]))
    return any(given)


@pytest.mark.parametrize("name", [p.name for p in PATCHES.values() if p.library in ("torch", "transformers")])
def test_a_patch_is_needed_by_the_versions_that_it_declares(name):
    patch, probe = PATCHES[name], globals()[name.replace("-", "_")]
    pytest.importorskip(patch.library)
    assert patch.applies_to(importlib.metadata.version(patch.library)) == (not probe())


@pytest.mark.parametrize(
    "public",
    [
        lambda: torch.compiler.assume_constant_result(lambda: 0),
        lambda: torch.compiler.disable(lambda: 0),
        lambda: torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled()),
    ],
    ids=["assume_constant_result", "disable", "use_deterministic_algorithms"],
)
def test_the_public_forms_still_import_the_compiler(public, monkeypatch):
    for name in ("torch._dynamo", "torch._inductor", "torch._inductor.config"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError):
        public()


def test_pytree_is_still_private():
    assert importlib.util.find_spec("torch.utils.pytree") is None
