"""SGLang's real scheduler in this process, without the processes that tokenise and detokenise."""

from __future__ import annotations

import itertools
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from sglang.srt.entrypoints.engine import _set_envs_and_config
from sglang.srt.managers.io_struct import BatchTokenIDOutput, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler, SpawnRanks, dispatch_event_loop, publish
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

from benchmarks.serving.driver import Generation


def resolve(flags: Sequence[str]) -> Any:
    """The settings that `python -m sglang.launch_server` derives from these flags."""
    load_plugins()
    settings = prepare_server_args(list(flags))
    settings.resolve_once()
    return settings


class Engine:
    """The scheduler's own event loop runs one turn at a time, with its overlap of host and GPU.

    Attributes:
        steps: how many forward passes of the target model there were, by their mode and whether a graph replayed.
        compiled: kernelcat's kernels that Triton has compiled or loaded since the start.
        running: SGLang's requests that have not ended, by their names.
        logits: by request and position, if they are kept.
    """

    def __init__(self, flags: Sequence[str], scratch: Path, keep_logits: bool, rank: int = 0) -> None:
        # A file, since torch's TCP rendezvous listens on every interface. With it, --nccl-port is never opened.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/rendezvous"
        settings = resolve([*flags, "--host", "127.0.0.1", "--nccl-port", "29500", "--skip-tokenizer-init"])
        settings.check_server_args()
        _set_envs_and_config(settings)
        publish(settings, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank))
        self.scheduler = scheduler = Scheduler(settings, PortArgs.init_new(settings))
        self.runner = scheduler.tp_worker.model_runner
        self.backend = self.runner.attn_backend.resolve(ForwardMode.DECODE)  # inside any wrapper

        self.steps: Counter[str] = Counter()
        self.compiled: list[str] = []
        self.logits: dict[tuple[int, int], torch.Tensor] = {}
        self.cached_tokens = self.accepted_drafts = 0
        self._keep_logits, self._started, self._numbers = keep_logits, False, itertools.count(-1, -1)
        self.running: dict[str, Any] = {}
        self._news: dict[int, list[int]] = defaultdict(list)
        self._forward, self.runner.forward = self.runner.forward, self._watched_forward
        scheduler.tick_elastic_scale = lambda: setattr(scheduler, "gracefully_exit", True)  # called once in each turn
        scheduler.ipc_channels.send_to_detokenizer.send_output = self._receive
        triton.knobs.runtime.jit_cache_hook = self._note_compilation

    def _note_compilation(self, *, fn: Any, **_: Any) -> None:
        if fn.module.startswith("kernelcat"):
            self.compiled.append(f"{fn.module}.{fn.name}")

    def _receive(self, output: Any, *_: Any) -> None:
        if not isinstance(output, BatchTokenIDOutput):
            return
        rows = zip(output.rids, itertools.pairwise(output.output_ids_offsets), output.finished_reasons, strict=True)
        for name, (first, end), reason in rows:
            self._news[int(name)] += output.output_ids_flat[first:end]
            if reason is not None:
                if reason["type"] != "length":
                    raise RuntimeError(f"request {name} ended with {reason}")
                request = self.running.pop(name)
                self.cached_tokens += request.cached_tokens
                self.accepted_drafts += request.spec_num_correct_drafts

    def _watched_forward(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._forward(batch, *args, **kwargs)
        self.steps[f"{batch.forward_mode.name.lower()} {'graph' if result.can_run_graph else 'eager'}"] += 1
        if self._keep_logits:
            self.keep(batch, result.logits_output)
        return result

    def keep(self, batch: Any, output: Any) -> None:
        """Store each row of logits under the position of the token that it predicts."""
        logits, requests = output.next_token_logits.float().cpu().clone(), [int(rid) for rid in batch.rids]
        for row, (request, length) in enumerate(zip(requests, batch.seq_lens.tolist(), strict=False)):
            if batch.forward_mode.is_target_verify():
                tree = logits.unflatten(0, (-1, batch.spec_info.draft_token_num))[row]
                for depth, node in enumerate(_accepted_path(batch.spec_info, row, tree)):
                    self.logits[request, length + 1 + depth] = tree[node]
            else:
                self.logits[request, length] = logits[row]

    def submit(self, request: int, prompt: list[int], new_tokens: int, **fields: Any) -> None:
        sampling = SamplingParams(max_new_tokens=new_tokens, temperature=0, ignore_eos=True, stream_interval=1)
        sampling.normalize(None)
        unused = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
        message = TokenizedGenerateReqInput(
            rid=str(request),
            input_ids=array("q", prompt),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=True,
            **unused | fields,
        )
        self.scheduler.process_input_requests([message])
        self.running[message.rid] = self.scheduler.waiting_queue[-1]

    def step(self) -> Mapping[int, Sequence[int]]:
        self.scheduler.gracefully_exit = False
        if self._started:
            with torch.cuda.stream(self.scheduler.schedule_stream):
                dispatch_event_loop(self.scheduler)
        else:
            self._started = True
            self.scheduler.run_event_loop()
        news, self._news = self._news, defaultdict(list)
        return news

    def generate(
        self, prompts: Sequence[list[int]], new_tokens: int, fields: Sequence[Mapping[str, Any]] = ()
    ) -> list[Generation]:
        """`fields` are further fields of the first requests, such as their images."""
        tokens: dict[int, list[int]] = {next(self._numbers): [] for _ in prompts}
        for request, prompt, more in zip(tokens, prompts, itertools.chain(fields, itertools.repeat({})), strict=False):
            self.submit(request, prompt, new_tokens, **more)
        while any(len(answer) < new_tokens for answer in tokens.values()):
            for request, news in self.step().items():
                tokens[request] += news
        generations = []
        for prompt, (request, answer) in zip(prompts, tokens.items(), strict=True):
            logits = torch.stack([self.logits[request, len(prompt) + index] for index in range(new_tokens)])
            if not torch.equal(logits.amax(-1), logits[range(new_tokens), answer]):
                raise RuntimeError(f"the tokens {answer} do not follow from the logits that were kept")
            generations.append(Generation(answer, logits))
        return generations

    def forget(self) -> None:
        while not self.scheduler.is_fully_idle():
            self.step()
        if not self.scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("SGLang did not empty its prefix cache")


def _accepted_path(drafts: Any, row: int, logits: torch.Tensor) -> list[int]:
    """The nodes of a request's draft tree that greedy sampling goes through."""
    tokens = drafts.draft_token.view(-1, len(logits))[row].tolist()
    first_child, next_sibling = drafts.retrieve_next_token[row].tolist(), drafts.retrieve_next_sibling[row].tolist()
    path, node = [0], first_child[0]
    while node >= 0:
        if tokens[node] == int(logits[path[-1]].argmax()):
            path.append(node)
            node = first_child[node]
        else:
            node = next_sibling[node]
    return path
