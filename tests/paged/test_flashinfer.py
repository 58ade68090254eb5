"""The FlashInfer specs of paged attention: what they decline, and their adapters on any machine.

Stand-ins take the place of the kernels that need no plan. They follow FlashInfer's documentation, and are as careless
as its kernels may be: they load every page in the table, and hide keys by a weight of 0.
"""

import inspect
import itertools
import math
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.paged.cases.options import E4M3
from kernelcat.ops.paged.paged_attention import PAGED_ATTENTION as OP
from kernelcat.registry.device import Device
from kernelcat.registry.op import Call
from kernelcat.registry.selector import call_reasons
from kernelcat.verification.verify import differences, expected_results, results_of
from tests.indices.reports import reporting
from tests.support import DEVICE, case, pinned

CASES = cases_of(OP)
SPECS = {spec.name: spec for spec in list_kernels(OP.name, "cuda")}
DRAFTS = {"requests": ((150, 4), (9, 0), (2, 3), (64, 1))}


def reasons(name, **parameters):
    call = case("paged_attention", "decode", "meta", **parameters)
    return "; ".join(call_reasons(SPECS[name], Call.of(OP, OP.bind((), call))))


@pytest.mark.parametrize(
    ("names", "parameters", "reason"),
    [
        (SPECS, {"uses": ("alibi",)}, "alibi"),
        (SPECS, {"uses": ("custom_mask",)}, "custom_mask"),
        (SPECS, {"uses": ("tree_mask",)}, "tree_mask"),
        (SPECS, {"window_left": 4, "sink_tokens": 2}, "sink_tokens"),
        (SPECS, {"head_dim": 96}, "head dims among"),
        (SPECS, {"kv_dtype": torch.int8}, "not int8"),
        (["flashinfer", "flashinfer_decode"], {"uses": ("sinks",)}, "sinks"),
        (["flashinfer", "trtllm_context"], {"causal": False, "window_left": 4}, "causality with a window"),
        (SPECS.keys() - {"xqa"}, {"uses": ("head_scales",)}, "one scale for all heads"),
        (["flashinfer_decode", "xqa"], DRAFTS, "max_seqlen_q of at most 1"),
        (["xqa", "trtllm_context", "trtllm_decode"], {"logit_cap": 30.0}, "logit_cap"),
        (["xqa", "trtllm_context", "trtllm_decode"], {"page": 1}, "pages of 16"),
        (["trtllm_context", "trtllm_decode"], {"uses": ("sinks",), "return_lse": True}, "no LSE together"),
        (["xqa"], {"return_lse": True}, "lse"),
        (["xqa"], {"v_scale": 2.0}, "kv_scales"),
        (["xqa"], {"kv_dtype": E4M3}, "not float8_e4m3fn"),
        (["xqa"], {"strided": True}, "equal strides"),
    ],
)
def test_what_a_kernel_would_drop_is_declined(names, parameters, reason):
    for name in names:
        assert reasons(name) == ""
        assert reason in reasons(name, **parameters)


@pytest.mark.parametrize("name", ["trtllm_context", "trtllm_decode"])
def test_trtllm_gen_is_for_sm100_and_sm103_alone_and_says_that_it_has_never_run(name):
    sms = [(8, 0), (9, 0), (10, 0), (10, 1), (10, 3), (11, 0), (12, 0)]
    admitted = [sm for sm in sms if any(c.admits(Device("cuda", sm)) for c in SPECS[name].capabilities)]
    assert admitted == [(10, 0), (10, 3)]
    assert "never run" in SPECS[name].description


def _attend(q, caches, table, lengths, bounds, scale, window, sinks, causal=True, whole_pages=True):
    assert table.dtype == torch.int32
    assert all(t.is_contiguous() for t in (q, table, lengths))
    assert 0 <= table.min() <= table.max() < len(caches[0])
    outs, lses = [], []
    for b, (start, end) in enumerate(itertools.pairwise(bounds)):
        length, page = int(lengths[b]), caches[0].shape[1]
        assert 0 < (end - start if causal else 1) <= length <= table.shape[1] * page
        loaded = -(-length // page) * page if whole_pages else length
        k, v = (cache.float()[table[b].long()].flatten(0, 1)[:loaded] for cache in caches)
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        j, p = (
            torch.arange(loaded, device=q.device),
            torch.arange(length - end + start, length, device=q.device)[:, None],
        )
        seen = (j < length) & ((j <= p) | (not causal)) & ((j >= p - window) | (window < 0))
        scores = (torch.einsum("ihd,jhd->hij", q[start:end].float(), k) * scale).masked_fill(~seen, -math.inf)
        lse = scores.logsumexp(2) if sinks is None else scores.logsumexp(2).logaddexp(sinks.reshape(-1, 1))
        outs.append(torch.einsum("hij,jhd->ihd", (scores - lse[..., None]).exp(), v))
        lses.append(lse.T)
    return torch.cat(outs), torch.cat(lses)


def _trtllm(**arguments):
    a = SimpleNamespace(**{"causal": True, "q_len_per_req": None} | arguments)
    bounds = range(0, len(a.query) + 1, a.q_len_per_req) if a.q_len_per_req else a.cum_seq_lens_q.tolist()
    assert (a.kv_layout, bounds[-1], len(bounds)) == ("NHD", len(a.query), len(a.seq_lens) + 1)
    assert a.kv_cache[0].stride() == a.kv_cache[1].stride()
    tensors = a.query, a.kv_cache, a.block_tables, a.seq_lens
    out, lse = _attend(*tensors, bounds, a.bmm1_scale, a.window_left, a.sinks, a.causal)
    a.out.copy_(out * a.bmm2_scale)
    if a.lse is not None:
        a.lse.copy_(lse / math.log(2))


def _xqa(**arguments):
    a = SimpleNamespace(**arguments)
    tensors = a.q[:, 0], (a.k_cache, a.v_cache), a.page_table, a.seq_lens.view(torch.int32)
    scale, window = a.q_scale / math.sqrt(a.q.shape[-1]), a.sliding_win_size - 1
    a.output[:, 0] = _attend(*tensors, range(len(a.q) + 1), scale, window, a.sinks, whole_pages=False)[0]


def stand_in_for_flashinfer(monkeypatch, xqa, context, decode):
    flashinfer = SimpleNamespace(
        xqa=xqa,
        prefill=SimpleNamespace(trtllm_batch_context_with_kv_cache=context),
        decode=SimpleNamespace(trtllm_batch_decode_with_kv_cache=decode),
    )
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=2))


def check(launcher, name, slack=0.0, **parameters):
    call = case("paged_attention", name, **parameters)
    got = results_of(OP, CASES, call, launcher(**call))
    want = expected_results(OP, CASES, case("paged_attention", name, **parameters))
    assert differences(OP, CASES, call, got, want, slack) == []


ACCEPTED = [
    *(("xqa", name, {}) for name in ("decode", "decode_sinks")),
    ("xqa", "decode", {"requests": (), "sm_scale": -0.1}),
    *(("trtllm_decode", name, {}) for name in ("decode", "decode_sinks", "decode_e4m3", "decode_fp8_queries")),
    ("trtllm_decode", "strided", {**DRAFTS, "window_left": 20, "return_lse": True}),
    *(
        ("trtllm_context", name, {})
        for name in ("ragged", "strided", "no_requests", "not_causal", "decode_fp8_queries")
    ),
    ("trtllm_context", "sinks", {"window_left": 20, "kv_layout": "HND", "page": 32, "k_scale": 0.5, "v_scale": 3.0}),
]


@pytest.mark.parametrize(("spec", "name", "parameters"), ACCEPTED)
def test_an_adapter_makes_careless_kernels_follow_the_contract(spec, name, parameters, monkeypatch):
    assert not call_reasons(SPECS[spec], Call.of(OP, OP.bind((), case("paged_attention", name, **parameters))))
    stand_in_for_flashinfer(monkeypatch, _xqa, _trtllm, _trtllm)
    check(CATALOG.launcher(SPECS[spec]), name, **parameters)


@pytest.mark.parametrize(("spec", "name", "parameters"), ACCEPTED)
def test_flashinfers_own_functions_accept_the_adapters_calls(spec, name, parameters, monkeypatch):
    """All of FlashInfer's Python runs, with its checks. Only the compiled trtllm-gen module is replaced."""
    real = pytest.importorskip("flashinfer")

    def through(module, function):
        monkeypatch.setattr(module, "get_trtllm_gen_fmha_module", Mock())
        monkeypatch.setattr(module, "get_device_sm_count", lambda _: 2)

        def launch(**arguments):
            with monkeypatch.context() as inside:
                inside.setitem(sys.modules, "flashinfer", real)
                function(**arguments)
            assert module.get_trtllm_gen_fmha_module.return_value.method_calls
            _trtllm(**arguments)

        return launch

    def xqa(**arguments):
        inspect.signature(real.xqa).bind(**arguments)
        _xqa(**arguments)

    context = through(real.prefill, real.prefill.trtllm_batch_context_with_kv_cache)
    stand_in_for_flashinfer(
        monkeypatch, xqa, context, through(real.decode, real.decode.trtllm_batch_decode_with_kv_cache)
    )
    check(CATALOG.launcher(SPECS[spec]), name, **parameters)


# Three requests of one query, on a cache of four pages of 16. The spoilt rows come last in each entry.
BAD_INDICES = [
    *(("block_tables", (1, 1), value, [1]) for value in (4, -1, 2**32)),
    *(("seq_lens", 1, value, [1]) for value in (33, -1, 2**32 + 5)),
    *(("cu_seqlens_q", *change, [0, 1, 2]) for change in ((0, 1), (1, -1), (2, 0), (3, 4))),
    ("max_seqlen_q", 2, 3, [1, 2]),
]


def three_decodes(name=None, place=None, value=None):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(*rows, 1, 64, generator=generator).half() for rows in ((3,), (4, 16), (4, 16)))
    call = {"q": q, "k_cache": k, "v_cache": v, "block_tables": torch.tensor([[2, -7], [0, 3], [1, 99]])}
    call |= {"cu_seqlens_q": torch.arange(4), "seq_lens": torch.tensor([9, 20, 16])}
    if name:
        call["cu_seqlens_q" if name == "max_seqlen_q" else name][place] = value
    return {name: tensor.to(DEVICE) for name, tensor in call.items()} | {"max_seqlen_q": 1}


@pytest.mark.parametrize("spec", sorted(SPECS.keys() - {"xqa"}))
def test_an_adapter_that_plans_on_the_host_refuses_a_bad_index_at_once(spec, monkeypatch):
    stand_in_for_flashinfer(monkeypatch, None, None, None)
    for name, place, value, _ in BAD_INDICES:
        with pytest.raises(ValueError, match=f"^{OP.name}: {name}: "):
            CATALOG.launcher(SPECS[spec])(**three_decodes(name, place, value))


@pytest.mark.parametrize(("name", "place", "value", "spoilt"), BAD_INDICES)
def test_xqa_is_kept_inside_its_tensors_and_the_bad_index_is_reported(name, place, value, spoilt, monkeypatch):
    stand_in_for_flashinfer(monkeypatch, _xqa, None, None)
    launcher = CATALOG.launcher(SPECS["xqa"])
    want = launcher(**three_decodes())
    want[spoilt] = math.nan
    with reporting(f"{OP.name}: {name}"):
        got = launcher(**three_decodes(name, place, value))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_scores_below_xqas_stand_in_for_minus_infinity_are_reported(monkeypatch):
    stand_in_for_flashinfer(monkeypatch, _xqa, None, None)
    call = three_decodes()
    call["q"][2], call["k_cache"][1] = 200, -200
    with reporting(f"{OP.name}: the scores of q"):
        out = CATALOG.launcher(SPECS["xqa"])(**call)
    assert out.isnan().flatten(1).all(1).tolist() == [False, False, True]


def test_a_bound_xqa_refuses_a_step_with_drafts(monkeypatch):
    stand_in_for_flashinfer(monkeypatch, _xqa, None, None)
    with pytest.raises(ValueError, match="max_seqlen_q"):
        CATALOG.launcher(SPECS["xqa"])(**case("paged_attention", "decode", **DRAFTS))


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["flashinfer", "flashinfer_decode", "xqa"])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"kv_layout": "HND", "sm_scale": -0.1},
        {"window_left": 3000, "uses": ("sinks",)},
        {"window_left": 3000, "logit_cap": 2.0, "return_lse": True},
        {"page": 5, "strided": True},
        {"requests": ((5000, 700), (40, 90)), "window_left": 300, "logit_cap": 2.0, "page": 128},
    ],
)
def test_keys_long_enough_to_be_split(spec, parameters):
    check(pinned(SPECS[spec]), "decode", 2**-8, **{"requests": ((9001, 1), (0, 1), (4096, 1), (3, 1))} | parameters)
