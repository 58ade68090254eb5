"""What vLLM's measurements of its memory see of the warm-up, with an allocator that only keeps a peak."""

import torch
from vllm import SamplingParams
from vllm.utils.mem_utils import PeakTracker, active_peak_tracker
from vllm.v1.worker.gpu_worker import Worker

from kernelcat import warming
from kernelcat.engines.vllm import kernels
from tests.engines.vllm import serving

GIB = 1 << 30
_PEAK = "allocated_bytes.all.peak"


def peaks(model, op, check, scratch):
    """In GiB, if each check takes `check` GiB and each call of `op` takes `scratch`. Also the checks while serving."""
    stats, checks, found = {}, [], {}
    torch.accelerator.memory_stats = lambda device=None: stats
    torch.accelerator.reset_peak_memory_stats = lambda device=None: stats.clear()

    def taking(size, function):
        def call(*args, **kwargs):
            stats[_PEAK] = max(stats.get(_PEAK, 0), size * GIB)
            return function(*args, **kwargs)

        return call

    def measured_warm_up(worker, plain=Worker.compile_or_warm_up_model):
        """vLLM does this for its extensible cache, which needs a GPU's driver."""
        token = active_peak_tracker.set(tracker := PeakTracker(worker.device))
        checks.clear()
        times = plain(worker)
        active_peak_tracker.reset(token)
        found.update(warm_up=tracker.peak() / GIB, profile=worker.peak_activation_memory / GIB)
        found["checked_in_the_warm_up"] = set(checks)
        return times

    warming.rehearse_once = taking(check, lambda op, *_: checks.append(op.short_name))
    setattr(kernels, op, taking(scratch, getattr(kernels, op)))
    Worker.compile_or_warm_up_model = measured_warm_up
    sizing = {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": 64, "gpu_memory_utilization": 0.8}
    llm = serving.start(serving._folder(model), "NONE", **sizing)
    checks.clear()
    llm.collective_rpc("execute_dummy_batch")  # as an idle rank of a data-parallel group
    llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=2, detokenize=False), use_tqdm=False)
    return found | {"checked_while_serving": checks}
