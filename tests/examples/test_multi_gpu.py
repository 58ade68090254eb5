"""examples/multi_gpu.py, under torchrun on the loopback interface."""

import os
import re
import sys

from tests.support import ROOT, python


def test_every_scheme_gives_the_answer_of_one_process():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    run = python("-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", "examples/multi_gpu.py", **environment)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = re.findall(r"relative error (\S+), +(\d+)%", run.stdout)
    assert [int(share) for _, share in rows] == [50, 100, 50, 50, 50]
    assert all(float(error) < 1e-5 for error, _ in rows)
