"""How a warm-up shares its compiling between its threads and another process."""

import pickle
import sys
from types import SimpleNamespace

import pytest
import torch

from kernelcat.serving import compile_process, compile_together
from kernelcat.serving.compile_process import LauncherCall
from tests.support import python

OURS = LauncherCall("kernelcat.kernels.triton.example:launch", {"q": torch.empty(2)})


def wanted(gluon=True, missing=True, call=OURS):
    request = SimpleNamespace(kernel=SimpleNamespace(is_gluon=lambda: gluon), is_missing=lambda: missing)
    return compile_together._Wanted(request, "attention.example", call)


SLOW = {f"slow{number}": wanted() for number in range(4)}
OTHERS = {
    "portable": wanted(gluon=False),
    "cached": wanted(missing=False),
    "plug-in": wanted(call=OURS._replace(target="my_package.kernels:launch")),
    "score_mod": wanted(call=OURS._replace(keywords={"score_mod": abs})),
}


def test_the_gluon_kernels_come_from_another_process_even_in_a_daemon(tmp_path):
    done = python("-m", "tests.inventory.compiled_elsewhere", TRITON_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]


def test_tensors_travel_with_their_layout_and_sharing_but_without_values():
    pool = torch.ones(1000, 16, 1, 576, dtype=torch.float8_e4m3fn)
    call = {"k": pool[3:], "v": pool[3:, ..., :512], "scale": torch.ones(1).expand(8), "none": torch.ones(0, 4)}
    sent = compile_process.without_values(call)
    assert len(sent) < 2000
    copy = pickle.loads(sent)

    def layouts(tensors):
        return [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in tensors.values()]

    assert layouts(copy) == layouts(call)
    assert copy["k"].data_ptr() == copy["v"].data_ptr() != copy["scale"].data_ptr()


@pytest.mark.parametrize(
    ("program", "order"),
    [
        ("print('slow2\\na warning\\nslow1'); raise SystemExit(1)", ["slow2", "slow1", "slow0", "slow3"]),
        ("import os; os.kill(os.getpid(), 9)", list(SLOW)),
    ],
)
def test_the_threads_take_what_the_process_leaves(monkeypatch, program, order):
    monkeypatch.setattr(compile_process, "_PROGRAM", program)
    assert list(compile_together._in_turn(SLOW | OTHERS, 4)) == [*OTHERS, *order]


def test_the_threads_take_all_if_no_process_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    assert list(compile_together._in_turn(SLOW | OTHERS, 4)) == [*SLOW, *OTHERS]


@pytest.mark.parametrize(("kernels", "workers"), [(SLOW, 2), (dict(list(SLOW.items())[1:]) | OTHERS, 16)])
def test_few_kernels_or_cores_start_no_process(monkeypatch, kernels, workers):
    monkeypatch.setattr(compile_together, "compiling", lambda *_: pytest.fail("a process was started"))
    assert list(compile_together._in_turn(kernels, workers)) == list(kernels)


def test_an_interrupted_warm_up_does_not_wait_for_its_process(monkeypatch):
    monkeypatch.setattr(compile_process, "_PROGRAM", "import time; print('slow1', flush=True); time.sleep(3600)")
    keys = compile_together._in_turn(SLOW, 4)
    assert next(keys) == "slow1"
    keys.close()
