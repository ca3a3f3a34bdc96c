import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import csr_array

from timeloom.pipeline.worlds.process import Outcome, Process


def test_column_generation_solves_the_program_over_occupancies(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    from production_suite.constrained import constrained_optimum

    random, states, actions, steps, gamma = np.random.default_rng(0), 4, 3, 5, 0.9
    moves, start = random.dirichlet(np.ones(states), states * actions), random.dirichlet(np.ones(states))
    reward, *costs = random.random((3, states, actions))
    process = Process(start, csr_array(moves), np.ones((states, actions), bool), {"reward": Outcome(reward)})
    leaving = np.kron(np.eye(steps * states), np.ones(actions))
    flows, sources = leaving - gamma * np.kron(np.eye(steps, k=-1), moves.T), np.zeros(steps * states)
    sources[:states] = start
    tiled = [np.tile(each.ravel(), steps) for each in (reward, *costs)]
    direct = linprog(-tiled[0], tiled[1:], [2.0, 2.0], flows, sources)
    assert (direct.ineqlin.marginals < 0).any()
    assert constrained_optimum(process, costs, [2.0, 2.0], gamma, steps) == pytest.approx(-direct.fun)
    assert constrained_optimum(process, costs, [0.0, 2.0], gamma, steps) is None
