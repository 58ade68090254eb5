"""The two commands: each turns a driver's setups into jobs, and their outcomes into a report."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence

import kernelcat
from benchmarks.serving.driver import TRANSFORMERS, Comparison, Setup
from benchmarks.serving.judgement import judge
from benchmarks.serving.launcher import Job, Launcher, Outcome
from benchmarks.serving.results import Compared, Report, Timed


def compare(engine: str, comparisons: Sequence[Comparison], launcher: Launcher, tiny: bool) -> Report:
    jobs: list[Job] = []
    for comparison in comparisons:
        peers = {f"peer{number}": peer for number, peer in enumerate(comparison.peers, 1)}
        for role, setup in {"ours": comparison.ours, **peers, "control": comparison.control}.items():
            if all(job.setup != setup for job in jobs):
                runs_in = TRANSFORMERS if setup.backend.startswith(TRANSFORMERS) else engine
                jobs.append(Job(f"{comparison.name}.{role}.{setup.backend}", runs_in, setup, tiny))
    outcomes = launcher.run(jobs)

    def outcome_of(setup: Setup) -> Outcome:
        return next(outcomes[job.name] for job in jobs if job.setup == setup)

    report = _report(engine, outcomes, tiny)
    for comparison in comparisons:
        used = [peer for peer in comparison.peers if not outcome_of(peer).error][:2]
        runs = [outcome_of(setup).value for setup in (comparison.ours, *used, comparison.control)]
        judgement = judge(*runs) if len(used) == 2 and all(runs) else None
        names, facts = [peer.backend for peer in used], outcome_of(comparison.ours).facts or {}
        report.comparisons.append(Compared(comparison.name, names, comparison.control_is, judgement, facts))
    return report


def chat(engine: str, setups: Sequence[Setup], launcher: Launcher, tiny: bool, seed: int) -> Report:
    jobs = [Job(f"chat{number}.{setup.backend}", engine, setup, tiny, seed) for number, setup in enumerate(setups, 1)]
    outcomes = launcher.run(jobs)
    report = _report(engine, outcomes, tiny)
    for job in jobs:
        report.chat.append(Timed(job.setup.backend, seed, outcomes[job.name].value, outcomes[job.name].facts or {}))
    return report


def _report(engine: str, outcomes: dict[str, Outcome], tiny: bool) -> Report:
    card = next((outcome.card for outcome in outcomes.values() if outcome.card), "no card")
    packages = {name: importlib.metadata.version(name) for name in (engine, "torch", "triton")}
    packages["kernelcat"] = kernelcat.__version__  # A checkout that is not installed has no metadata.
    errors = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
    return Report(engine, card, packages, tiny, errors)
