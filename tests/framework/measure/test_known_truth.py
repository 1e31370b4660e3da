"""Against a simulated server, every figure is within 5% of the truth, or a finding covers it.

A point is invalid for the faults that call for it, with their own code, and for no other.
"""

import pytest

from support.simulated_server import FAULTS, Scenario, examine

pytestmark = pytest.mark.slow
ROUNDS = 2


@pytest.mark.parametrize("seed", range(1, 2 * ROUNDS * len(FAULTS), 2), ids=lambda n: Scenario.of(n).fault)
def test_no_fault_gives_a_wrong_figure_without_a_finding(seed):
    assert examine(seed)[1] == {}


@pytest.mark.parametrize("seed", range(0, 2 * ROUNDS * len(FAULTS), 2))
def test_a_healthy_server_gets_true_figures_and_no_alarm(seed):
    assert examine(seed) == ({}, {})
