"""The file of a saved call: what it keeps, and what it refuses."""

import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.serving import compare_call, saved_call
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import tensors_of
from tests.support import DEVICE, case, each_op

SAMPLE = Path(__file__).parent / "samples/version1.kcall"


def round_trip(op, call, folder):
    path = compare_call.save(folder, op, op.reference_spec, "none", call, compare_call.private(op, call))
    return saved_call.load(str(path), DEVICE).arguments


def layout(op, call):
    return {path: (t.dtype, t.shape, t.stride(), t.data_ptr() % 16) for path, t in tensors_of(op, call).items()}


@each_op(leaving_out=["attention.build_rope_table"])  # it takes a model's configuration, and has no kernel
def test_only_what_the_reference_touches_is_needed_to_repeat_a_call(op, tmp_path, monkeypatch):
    monkeypatch.setattr(compare_call, "WHOLE_UP_TO", 0)
    for name in (None, "strided"):
        call = cases_of(op).make(name, DEVICE)[0]
        loaded = round_trip(op, call, tmp_path)
        assert layout(op, loaded) == layout(op, call)
        compare_call.check_saved(op, loaded)
        # What is left out of a written tensor is not the same before the call either.
        for path in tensors_of(op, call).keys() & set(op.writes):
            loaded[path].copy_(call[path])
        assert compare_call.faults_of(op, op.reference_spec, loaded, compare_call.run_reference(op, loaded), call) == []


def test_a_long_list_of_slots_opens_again_though_the_reference_reads_little_of_it(tmp_path):
    """It skips a request without new tokens, whose slots are checked all the same."""
    op, call = CATALOG.op("attention.extend_attention_fwd"), case("extend_attention_fwd", "ragged")
    slots, idle = call["kv_indices"], call["qo_indptr"].diff().tolist().index(0)
    start, added = int(call["kv_indptr"][idle]), compare_call.WHOLE_UP_TO // slots.itemsize
    call["kv_indices"] = torch.cat([slots[:start], slots[:1].expand(added), slots[start:]])
    call["kv_indptr"][idle + 1 :] += added
    compare_call.check_saved(op, call)
    loaded = round_trip(op, call, tmp_path)
    compare_call.check_saved(op, loaded)
    assert compare_call.replay(op.reference_spec, loaded) == []


def test_views_of_one_buffer_stay_views_of_one_buffer(tmp_path):
    op, buffer = CATALOG.op("attention.attention"), torch.randn(7, 3, 40, device=DEVICE)
    call = {"q": buffer[1:, 1:, 3:35], "k": buffer[:, :1, :32], "v": buffer[:, :1, :16], "block_sparse": (2, 1, 2, 0)}
    loaded = round_trip(op, call | {"out_dtype": torch.float16, "sinks": buffer[0, 0, :1].expand(2)}, tmp_path)
    assert (loaded["block_sparse"], loaded["out_dtype"], loaded["sinks"].stride()) == (
        (2, 1, 2, 0),
        torch.float16,
        (0,),
    )
    for name in "qkv":
        assert loaded[name].data_ptr() - loaded["k"].data_ptr() == call[name].data_ptr() - buffer.data_ptr()
        assert torch.equal(bits(loaded[name]), bits(call[name]))


def test_no_function_is_saved_but_our_own(tmp_path):
    op, call = CATALOG.op("attention.decode_attention_fwd"), case("decode_attention_fwd", "score_mod")
    assert round_trip(op, call, tmp_path)["score_mod"] is call["score_mod"]
    with pytest.raises(ValueError, match="holds no code"):
        round_trip(op, call | {"score_mod": print}, tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_version_1_still_opens_and_replays(kernelcat):
    saved = saved_call.load(str(SAMPLE), "cpu")
    assert (saved.op, saved.spec) == ("attention.paged_attention", "triton/portable")
    assert saved.arguments["k_cache"][0].isnan().all(), "a page that was left out"
    assert CATALOG.op(saved.op).reference(**saved.arguments).unique().tolist() == [2.0]
    assert kernelcat(f"verify {SAMPLE} --backend reference").status == 0


def edited(path, change):
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile(path, "w") as copy:
        members = {name: sample.read(name) for name in sample.namelist()}
        manifest = json.loads(members["call.json"])
        change(manifest, manifest["arguments"]["dict"])
        for name, data in (members | {"call.json": json.dumps(manifest)}).items():
            copy.writestr(name, data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, a: m.update(version=2), "has version 2, and this release"),
        (lambda m, a: m.update(op="attention.other"), "unknown op"),
        (lambda m, a: m["spans"][0].update(bytes=1 << 50), "is damaged"),
        (lambda m, a: a.update(sinks={"function": "os:getcwd"}), "is damaged"),
        (lambda m, a: a.update(out_dtype={"dtype": "load"}), "is damaged"),
        (lambda m, a: a["q"]["tensor"].update(strides=[1, 1, 1 << 20]), "is damaged"),
        (lambda m, a: a["q"]["tensor"].update(offset=-64), "is damaged"),
        (lambda m, a: a.update(max_seqlen_q="one"), "malformed call: attention.paged_attention: max_seqlen_q"),
        (lambda m, a: a["k_cache"]["tensor"]["shape"].__setitem__(0, 1), "malformed call"),
    ],
)
def test_an_edited_file_gets_one_line(tmp_path, kernelcat, change, message):
    edited(tmp_path / "call.kcall", change)
    run = kernelcat(f"verify {tmp_path}/call.kcall")
    assert run.status == 2 and message in run.err and run.err.count("\n") == 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_get_one_line_and_run_nothing(tmp_path, kernelcat):
    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "torch")
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-40])
    for name in ("pickle", "torch", "cut", "missing"):
        run = kernelcat(f"verify {tmp_path / name}")
        assert run.status == 2 and str(tmp_path / name) in run.err and run.err.count("\n") == 1
    assert not (tmp_path / "sprung").exists()
