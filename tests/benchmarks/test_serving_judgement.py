"""The serving benchmark's comparisons: what passes, what fails, and what is stored."""

import json
import math

import pytest
import torch

from benchmarks.serving import runs
from benchmarks.serving.driver import Comparison, Generation, Setup
from benchmarks.serving.judgement import distance, judge
from benchmarks.serving.launcher import Outcome
from benchmarks.serving.models import CONTROLS, LLAMA, Model
from benchmarks.serving.results import Report
from benchmarks.serving.table import as_markdown
from benchmarks.serving.weights import write_model
from benchmarks.serving.workload import TINY_PROBE

REQUESTS, STEPS, VOCABULARY = 6, 8, 256


def noisy(seed, error=0.01):
    def normal(seed):
        return torch.randn(REQUESTS, STEPS, VOCABULARY, generator=torch.Generator().manual_seed(seed))

    return [Generation([0] * STEPS, logits) for logits in normal(0) + error * normal(seed)]


def faults(ours, control=None):
    return " ".join(judge(ours, noisy(2), noisy(3), control or noisy(4, 0.5)).faults)


def test_as_much_rounding_as_the_peers_passes_and_twice_as_much_fails():
    assert not faults(noisy(1))
    assert "from the nearer peer" in faults(noisy(1, 0.02))


def test_one_bad_row_fails_though_the_whole_is_near():
    ours = noisy(1)
    ours[3].logits[5] = noisy(1, 0.05)[3].logits[5]
    assert faults(ours).startswith("kernelcat's worst row")


def test_a_control_that_does_not_differ_fails():
    assert "the control is only" in faults(noisy(1), control=noisy(4, 0.02))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("run", range(4))
def test_logits_that_are_not_finite_fail(run, value):
    four = [noisy(1), noisy(2), noisy(3), noisy(4, 0.5)]
    four[run][2].logits[1, 7] = value
    assert judge(*four).faults == ["some logits are not finite"]


def test_log_probabilities_compare_with_logits():
    assert not faults([Generation(tokens, logits.log_softmax(-1)) for tokens, logits in noisy(1)])


def test_rows_count_up_to_and_including_the_first_differing_token():
    ours = noisy(1)
    ours[0].tokens[2] = 9
    ours[0].logits[3:] *= -1
    judgement = judge(ours, noisy(2), noisy(3), noisy(4, 0.5))
    assert (judgement.rows, judgement.faults) == (REQUESTS * STEPS - 5, [])
    ours[0].logits[2] *= -1
    assert faults(ours)


class Canned:
    """A launcher whose jobs give noisy logits, except for the backends that are `broken`."""

    def __init__(self, *broken):
        self.broken = broken

    def run(self, jobs):
        self.jobs = jobs
        return {job.name: self.outcome(seed, job.setup) for seed, job in enumerate(jobs, 1)}

    def outcome(self, seed, setup):
        if setup.backend in self.broken:
            return Outcome(error="out of memory")
        return Outcome(noisy(seed, 0.01 if setup.model == LLAMA else 0.5), {"graphs": True}, "a card")


def compare(launcher):
    ours, *peers = (Setup(backend, LLAMA) for backend in ("ours", "a", "b", "c"))
    control = Setup("ours", CONTROLS["llama"])
    comparisons = [Comparison(name, ours, tuple(peers), control, "other positions") for name in ("one", "two")]
    return runs.compare("pytest", comparisons, launcher, tiny=True)  # any installed package serves as the engine


def test_equal_setups_run_once_and_a_spare_peer_stands_in():
    launcher = Canned("a")
    report = compare(launcher)
    assert len(launcher.jobs) == 5
    assert (report.passed, [row.peers for row in report.comparisons]) == (True, [["b", "c"]] * 2)
    assert "The job one.peer1.a failed: out of memory" in as_markdown(report)


@pytest.mark.parametrize("broken", [["ours"], ["a", "c"]])
def test_a_comparison_without_its_jobs_fails(broken):
    report = compare(Canned(*broken))
    assert not report.passed
    assert "FAILED" in as_markdown(report)


def test_a_stored_report_is_read_back_unless_it_has_another_version(tmp_path):
    report, path = compare(Canned()), tmp_path / "report.json"
    report.save(path)
    assert Report.load(path) == report
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="expected version 1 of kernelcat-serving, got version 2"):
        Report.load(path)


@pytest.mark.parametrize("control", CONTROLS.values(), ids=CONTROLS)
def test_transformers_loads_each_checkpoint_whole_and_its_control_is_far_away(control, tmp_path):
    transformers = pytest.importorskip("transformers")
    prompt, logits = torch.tensor(TINY_PROBE.batches(VOCABULARY)[0][-1:]), []
    for name, model in {"model": Model(control.shape), "control": control}.items():
        loaded, problems = transformers.AutoModelForCausalLM.from_pretrained(
            write_model(model, tmp_path / name, tiny=True), dtype=torch.float32, output_loading_info=True
        )
        assert not any(problems.values())
        logits.append(loaded(prompt).logits[0].detach())
    assert distance(*logits).overall > 0.2
