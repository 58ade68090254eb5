"""What a test of the routing example runs inside SGLang 1.0.1."""

import sys
from pathlib import Path

import kernelcat
from benchmarks.serving.driver import Launch, Setup
from benchmarks.serving.drivers import sglang as driver
from benchmarks.serving.models import LLAMA
from benchmarks.serving.weights import write_model
from benchmarks.serving.workload import TINY_PROBE
from tests.engines.sglang.scenarios import load_oracle, worst_error


def serve(plugin_site):
    """The error of SGLang's Triton backend against transformers, and the ops that kernelcat served."""
    sys.path.insert(0, plugin_site)
    folder, prompts = write_model(LLAMA, Path("model").absolute(), tiny=True), [list(range(3, 22)), [40, 41, 42]]
    flags = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"
    launch = Launch(Setup("triton", LLAMA, {"flags": flags}), folder, Path.cwd(), TINY_PROBE.limits, False, True)
    with kernelcat.trace() as calls:
        generations = driver.start(launch).generate(prompts, 2)
    return worst_error(load_oracle(), prompts, generations), {spec.op for spec, _, _ in calls.served}
