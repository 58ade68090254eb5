"""Every test here runs without gradients, with the implementation registered."""

import pytest
import torch

from kernelcat.layers import register_transformers

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def inference():
    register_transformers()
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that reaches `attention.attention` from an ordinary forward pass."""
    from kernelcat.layers.huggingface import forward

    seen, attention = [], forward._attention
    monkeypatch.setattr(forward, "_attention", lambda *qkv, **call: seen.append((qkv, call)) or attention(*qkv, **call))
    return seen


@pytest.fixture
def sparse_calls(monkeypatch):
    """The same for `attention.sparse_attention`."""
    from kernelcat.layers.huggingface import selections

    seen, attend = [], selections._sparse_attention
    monkeypatch.setattr(
        selections, "_sparse_attention", lambda *a, **call: seen.append((a, call)) or attend(*a, **call)
    )
    return seen
