"""The serving benchmark's processes, on an engine that only takes notes."""

import json
import os
import sys
import time
import types

import torch

from benchmarks.serving import runs
from benchmarks.serving.driver import Setup
from benchmarks.serving.launcher import Job, Launcher
from benchmarks.serving.models import LLAMA
from benchmarks.serving.results import Report
from benchmarks.serving.table import as_markdown
from tests.benchmarks.test_serving_workload import Counter
from tests.support import ROOT


class Noting(Counter):
    def __init__(self, launch):
        super().__init__()
        self.backend = launch.setup.backend
        if self.backend == "broken":
            raise RuntimeError("no such backend")
        time.sleep(launch.setup.options.get("start_seconds", 0))
        self.notes = {
            "started": time.time(),
            "passes": [],
            "model": json.loads((launch.folder / "config.json").read_text()),
        }

    def forget(self):
        self.notes["passes"].append(time.time())
        if len(self.notes["passes"]) == 2 and self.backend == "crashing":
            os._exit(3)

    def facts(self):
        return self.notes


def install():
    """In a job, this makes `Noting` the driver of the "engine" pytest."""
    driver = types.SimpleNamespace(start=Noting, ATTENTION_KERNELS="attention")
    sys.modules["benchmarks.serving.drivers.pytest"] = driver
    torch.cuda.get_device_name = lambda: "a card"


def launcher_in(folder, monkeypatch, timeout):
    (folder / "noting.py").write_text("from tests.benchmarks.test_serving_launcher import install\ninstall()\n")
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{ROOT}")
    return Launcher(folder / "work", folder / "logs", 4, timeout, ["noting"])


def test_timed_jobs_start_together_and_take_turns_whatever_becomes_of_the_others(tmp_path, monkeypatch):
    setups = [
        Setup("quick", LLAMA),
        Setup("broken", LLAMA),
        Setup("slow", LLAMA, {"start_seconds": 2}),
        Setup("crashing", LLAMA),
    ]
    report = runs.chat("pytest", setups, launcher_in(tmp_path, monkeypatch, 600), tiny=True, seed=0)
    quick, broken, slow, crashing = report.chat
    assert (report.passed, broken.figures, report.errors) == (
        False,
        None,
        {"chat2.broken": "RuntimeError: no such backend", "chat4.crashing": "ended with status 3"},
    )
    assert "Traceback" in (tmp_path / "logs/chat2.broken.log").read_text()
    (quick_timed, quick_profiled), (slow_timed, slow_profiled) = quick.facts["passes"], slow.facts["passes"]
    assert slow.facts["started"] < quick_timed < slow_timed < quick_profiled < slow_profiled
    assert quick.facts["model"] == LLAMA.config(tiny=True)
    assert quick.figures.output_tokens == slow.figures.output_tokens == crashing.figures.output_tokens > 0
    report.save(tmp_path / "chat.json")
    assert "| quick / slow |" in as_markdown(Report.load(tmp_path / "chat.json"))


def test_jobs_end_at_the_time_limit(tmp_path, monkeypatch):
    job = Job("stuck", "pytest", Setup("stuck", LLAMA, {"start_seconds": 600}), tiny=True)
    assert launcher_in(tmp_path, monkeypatch, 0.3).run([job])["stuck"].error == "not done after 0.3 s"
