"""`python -m sglang.launch_server` with all its processes, on loopback."""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch

from benchmarks.serving.driver import Generation
from benchmarks.serving.models import LLAMA
from tests.engines.sglang.scenarios import FOLDER, worst_error, write
from tests.engines.sglang.without_libraries import stand_in_for_server

GRAPHS = {"decode": {"bs": [2], "max_bs": 2}, "prefill": {"bs": [32], "max_bs": 32}}
FLAGS = f"""--attention-backend kernelcat --model-path {FOLDER} --host 127.0.0.1 --nccl-port 29500 --skip-tokenizer-init
--context-length 128 --max-total-tokens 512 --max-running-requests 4 --mem-fraction-static 0.9 --grammar-backend none"""
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _launch(flags, forks):
    os.setsid()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{Path.cwd()}/rendezvous"
    if not forks:
        os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *flags])
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    stand_in_for_server()
    sys.argv[1:] = flags
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _generate(port, prompt, launcher):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}}
    body |= {"return_logprob": True, "token_ids_logprob": list(range(256))}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/generate", json.dumps(body).encode(), headers)
    while True:
        try:
            answer = json.load(_direct.open(request))
            break
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError) or not launcher.is_alive():
                raise
            time.sleep(0.2)
    rows = answer["meta_info"]["output_token_ids_logprobs"]
    return Generation(answer["output_ids"], torch.tensor([[entry[0] for entry in row] for row in rows]))


def serve(flags="", dtype="float32", forks=True, graphs=GRAPHS, oracle=None):
    """The error of the answers' log-probabilities. With `forks` the processes keep this one's imports and mocks.

    An `oracle` is the model that is already written. By default a Llama is served.
    """
    oracle = oracle or write(LLAMA, dtype)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [*f"{FLAGS} --port {port} --dtype {dtype} {flags}".split(), "--cuda-graph-config", json.dumps(graphs)]
    launcher = multiprocessing.get_context("fork").Process(target=_launch, args=(flags, forks))
    launcher.start()
    try:
        prompts = [list(range(3, 30)), [*range(3, 25), 99]]
        generations = [_generate(port, prompt, launcher) for prompt in prompts]
    finally:
        if launcher.is_alive():
            os.killpg(launcher.pid, signal.SIGKILL)
    return worst_error(lambda tokens: oracle(torch.tensor([tokens])).logits[0].log_softmax(-1), prompts, generations)
