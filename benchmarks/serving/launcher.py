"""Runs jobs side by side, one process each, offline and on loopback. Timed jobs start together and then take turns."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.serving.driver import TRANSFORMERS, Setup

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TRANSFORMERS_OFFLINE": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# The files in a job's folder through which it and the launcher talk.
JOB, READY, OUTCOME = "job.pickle", "ready", "outcome.pickle"
UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Job:
    """One engine in one process. It runs the chat workload of `seed`, or the probe if that is None."""

    name: str
    engine: str
    setup: Setup
    tiny: bool
    seed: int | None = None


@dataclass(frozen=True)
class Outcome:
    """A job's generations or figures, with the engine's facts and the card. `error` is set unless the job is done."""

    value: Any = None
    facts: dict[str, Any] | None = None
    card: str = ""
    error: str = ""


@dataclass(frozen=True)
class Launcher:
    """How jobs are run.

    Attributes:
        work: gets a folder for each job.
        logs: gets a log for each job.
        timeout: seconds for all jobs together.
        preload: modules that each job of an engine imports first.
    """

    work: Path
    logs: Path
    processes: int
    timeout: float
    preload: Sequence[str] = ()

    def run(self, jobs: Sequence[Job]) -> dict[str, Outcome]:
        deadline, waiting = time.monotonic() + self.timeout, deque(jobs)
        running: dict[str, subprocess.Popen[bytes]] = {}
        statuses: dict[str, int] = {}
        turns: Counter[str] = Counter()
        try:
            while (waiting or running) and time.monotonic() < deadline:
                # No engine starts while another may be in its turn.
                while waiting and len(running) < self.processes and not any(turns[name] for name in running):
                    job = waiting.popleft()
                    running[job.name] = self._start(job)
                time.sleep(0.1)
                for name, process in list(running.items()):
                    if process.poll() is not None:
                        statuses[name] = _stop(running.pop(name))
                if running and all((self.work / name / READY).exists() for name in running):
                    name = min(running, key=turns.__getitem__)
                    turns[name] += 1
                    (self.work / name / READY).unlink()
                    _wake(running[name])
        finally:
            for process in running.values():
                _stop(process)
        return {job.name: self._outcome(job.name, statuses.get(job.name)) for job in jobs}

    def _start(self, job: Job) -> subprocess.Popen[bytes]:
        folder = self.work / job.name
        folder.mkdir(parents=True)
        (folder / JOB).write_bytes(pickle.dumps(job))
        # By default the profiler stops recording at 128 MB, which a pass over the chat workload can reach.
        (folder / "kineto.conf").write_text("ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=4096\n")
        environment = os.environ | OFFLINE | {"KINETO_CONFIG": str(folder / "kineto.conf")}
        self.logs.mkdir(parents=True, exist_ok=True)
        preload = () if job.engine == TRANSFORMERS else self.preload
        command = [sys.executable, "-u", "-m", "benchmarks.serving.job", str(folder), *preload]
        with open(self.logs / f"{job.name}.log", "wb") as log:
            return subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )

    def _outcome(self, name: str, status: int | None) -> Outcome:
        path = self.work / name / OUTCOME
        outcome = pickle.loads(path.read_bytes()) if path.exists() else Outcome(error=UNFINISHED)
        if outcome.error != UNFINISHED:
            return outcome
        return replace(
            outcome, error=f"not done after {self.timeout:g} s" if status is None else f"ended with status {status}"
        )


def leave_gpu(folder: Path) -> None:
    """In a job: let another have a turn."""
    (folder / READY).touch()


def wait_for_turn(folder: Path) -> None:
    """In a job: wait until all others have left the GPU, and have had as many turns."""
    leave_gpu(folder)
    sys.stdin.readline()


def save_outcome(folder: Path, outcome: Outcome) -> None:
    (folder / "partial").write_bytes(pickle.dumps(outcome))
    (folder / "partial").replace(folder / OUTCOME)


def _wake(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # it has just ended
        process.stdin.write(b"\n")


def _stop(process: subprocess.Popen[bytes]) -> int:
    """End a job, and the workers that its engine started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    return process.returncode
