"""The schemes on 2 and 4 processes, which talk through gloo on the loopback interface."""

import json

import pytest

from kernelcat.layers import TensorParallel
from tests.layers.ranks import PARTS, scenarios_of_part
from tests.support import python


@pytest.mark.long
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("size", [2, 4])
def test_every_scenario_on_every_rank(size, part, tmp_path):
    run = python("-m", "tests.layers.ranks", tmp_path, str(size), str(part), GLOO_SOCKET_IFNAME="lo")
    assert run.returncode == 0, run.stderr
    for rank in range(size):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == list(scenarios_of_part(size, part)) != []
        if failures := [f"{name}, on rank {rank}:\n{failure}" for name, failure in outcomes.items() if failure]:
            pytest.fail("\n".join(failures), pytrace=False)


def test_a_scheme_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        TensorParallel()
