"""`python -m tests.layers.ranks FOLDER SIZE` runs every scenario in one group of SIZE processes.

Each rank writes each scenario's traceback, or null, to `FOLDER/<rank>.json`.
"""

import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.layers.scenarios import scenarios
from tests.support import DEVICE


def run_rank(rank, size, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    outcomes = {}
    for name, scenario in scenarios(size).items():
        try:
            scenario()
            outcomes[name] = None
        except BaseException:
            outcomes[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks need not import PyTorch again, but could not use CUDA.
    size, method = int(sys.argv[2]), "spawn" if DEVICE == "cuda" else "fork"
    torch.multiprocessing.start_processes(run_rank, (size, sys.argv[1]), size, start_method=method)
