"""One job's process: `python -m benchmarks.serving.job FOLDER [MODULE_TO_IMPORT_FIRST ...]`."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import torch
import triton

from benchmarks.serving.driver import TRANSFORMERS, Engine, Generation, Launch, driver_of
from benchmarks.serving.figures import Figures, figures_of, kernel_seconds
from benchmarks.serving.launcher import JOB, UNFINISHED, Job, Outcome, leave_gpu, save_outcome, wait_for_turn
from benchmarks.serving.weights import write_model
from benchmarks.serving.workload import CHAT, PROBE, TINY_CHAT, TINY_PROBE, Chat, Probe, serve

_BEGUN = time.monotonic()


def _note(stage: str) -> None:
    print(f"\n[{time.monotonic() - _BEGUN:6.1f} s] {stage}")


def _probe(engine: Engine, probe: Probe, vocabulary: int) -> list[Generation]:
    _note("generating")
    generations = probe.run(engine, vocabulary)
    for tokens, logits in generations:
        if (len(tokens), *logits.shape) != (probe.new_tokens, probe.new_tokens, vocabulary):
            raise RuntimeError(
                f"asked for {probe.new_tokens} tokens, got {len(tokens)} and logits {list(logits.shape)}"
            )
    return [Generation(list(tokens), logits.float().cpu().clone()) for tokens, logits in generations]


def _chat(engine: Engine, chat: Chat, vocabulary: int, job: Job, folder: Path) -> Figures:
    assert job.seed is not None
    _note("warming up")
    # Other conversations, cut short, so that a backend which compiles at first use has done so.
    others = chat.draw(job.seed + 1, vocabulary)[: chat.users]
    serve(engine, [other._replace(turns=other.turns[:2]) for other in others], chat.users)
    conversations = chat.draw(job.seed, vocabulary)
    _note("waiting for the other jobs")
    wait_for_turn(folder)
    _note("timing")
    compiled: list[str] = []
    triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: compiled.append(fn.name)
    engine.forget()
    served = serve(engine, conversations, chat.users)
    if compiled:
        _note(f"{served.seconds:.2f} s, in which Triton compiled {compiled}; timing again")
        engine.forget()
        served = serve(engine, conversations, chat.users)
    _note(f"{served.output_tokens} tokens in {served.seconds:.2f} s")
    pattern, card = driver_of(job.engine).ATTENTION_KERNELS, torch.cuda.get_device_name()
    save_outcome(folder, Outcome(figures_of(served, {}, pattern), {}, card, UNFINISHED))

    def profiled() -> None:
        serve(engine, conversations[: chat.users], chat.users)
        _note("reading the profile")  # which takes longer than making it, and needs no GPU
        leave_gpu(folder)

    wait_for_turn(folder)
    _note("profiling")
    engine.forget()
    return figures_of(served, kernel_seconds(profiled), pattern)


def _run(job: Job, folder: Path) -> Outcome:
    chat, probe = (TINY_CHAT, TINY_PROBE) if job.tiny else (CHAT, PROBE)
    timed, vocabulary = job.seed is not None, job.setup.model.config(job.tiny)["vocab_size"]
    _note(f"writing {job.setup}")
    model = write_model(job.setup.model, folder / "model", job.tiny)
    (scratch := folder / "scratch").mkdir()
    _note("starting")
    limits = chat.limits if timed else probe.limits
    engine = driver_of(job.engine).start(Launch(job.setup, model, scratch, limits, timed, job.tiny))
    value = _chat(engine, chat, vocabulary, job, folder) if timed else _probe(engine, probe, vocabulary)
    on_a_cpu = job.engine == TRANSFORMERS and not torch.cuda.is_available()
    return Outcome(value, engine.facts(), "" if on_a_cpu else torch.cuda.get_device_name())


def main(folder: Path, preload: list[str]) -> None:
    faulthandler.enable()
    try:
        for module in preload:
            importlib.import_module(module)
        outcome = _run(pickle.loads((folder / JOB).read_bytes()), folder)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        outcome = Outcome(error=f"{type(error).__name__}: {error}"[:500])
    save_outcome(folder, outcome)
    _note("failed" if outcome.error else f"done: {outcome.facts}")
    os._exit(bool(outcome.error))  # without the engine's slow shutdown


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
