"""`python -m tests.layers.ranks FOLDER SIZE PART` runs a part of the scenarios in one group of SIZE processes.

Each rank writes each scenario's traceback, or null, to `FOLDER/<rank>.json`.
"""

import datetime
import faulthandler
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.layers.scenarios import scenarios
from tests.support import DEVICE

# On a GPU the scenarios compile for minutes, so several groups share them.
PARTS = 3 if DEVICE == "cuda" else 1


def scenarios_of_part(size, part):
    """The scenarios of one kind of layer need many of the same kernels, and so stay together."""
    found = scenarios(size)
    kinds = list(dict.fromkeys(name.rpartition("-")[2] for name in found))[part::PARTS]
    return {name: scenario for name, scenario in found.items() if name.rpartition("-")[2] in kinds}


def gather_through_the_host(x, size, group):
    """The all-gather of a compiled graph. gloo's own reads a CUDA tensor as host memory (pytorch/pytorch#152645)."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(x.cpu(), size, group)).to(x.device)


def run_rank(rank, size, part, folder):
    faulthandler.enable()
    if DEVICE == "cuda":
        from tests.compile_time import save_compile_time

        save_compile_time()
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", gather_through_the_host)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    outcomes = {}
    for name, scenario in scenarios_of_part(size, part).items():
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
    torch.multiprocessing.start_processes(run_rank, (size, int(sys.argv[3]), sys.argv[1]), size, start_method=method)
