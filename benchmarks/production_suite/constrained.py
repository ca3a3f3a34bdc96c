"""A world's best policy within limits: the linear program over its occupancies, by column generation.

The occupancies form a polytope whose corners are deterministic policies. So the program is solved over mixes
of such corners, and dynamic programming at its dual prices finds the next corner, until none gains.
"""

import numpy as np
from scipy.optimize import linprog

from timeloom.pipeline.worlds.process import Floats, Process, greedy

_MOST_CORNERS, _PENALTY, _TOLERANCE = 200, 1e6, 1e-7


def totals(process: Process, policy: Floats, gamma: float, outcomes: list[Floats]) -> Floats:
    """The discounted total per episode of each outcome, [states, actions]."""
    visits = np.tensordot(gamma ** np.arange(len(policy)), process.occupancy(policy)[..., None] * policy, 1)
    return np.array([(visits * each).sum() for each in outcomes])


def best_corner(process: Process, reward: Floats, gamma: float, steps: int, epsilon: float) -> Floats:
    """The best policy of those that explore in a share `epsilon` of their decisions."""
    even, values, table = process.allowed / process.allowed.sum(1, keepdims=True), 0 * process.start, []
    for _ in range(steps):
        q = reward + gamma * process.expected_next(values)
        table.append((1 - epsilon) * greedy(q, process.allowed) + epsilon * even)
        values = (table[-1] * q).sum(1)
    return np.array(table[::-1])


def constrained_optimum(
    process: Process, costs: list[Floats], bounds: list[float], gamma: float, steps: int, epsilon: float = 0.0
) -> float | None:
    """The highest value at which each cost's total is at most its bound. None if no policy keeps them."""
    reward, prices, corners = process.moments("reward")[0], np.zeros(len(costs)), []
    level = -np.inf
    for _ in range(_MOST_CORNERS):
        policy = best_corner(process, reward - np.tensordot(prices, costs, 1), gamma, steps, epsilon)
        corner = totals(process, policy, gamma, [reward, *costs])
        if corner[0] - prices @ corner[1:] <= level + _TOLERANCE * (1 + abs(corner[0])):
            break
        corners.append(corner)
        known, excess = np.array(corners).T, len(costs)
        solved = linprog(  # Excesses are allowed at a penalty, so that it has prices from the start.
            np.append(-known[0], np.full(excess, _PENALTY)),
            np.hstack([known[1:], -np.eye(excess)]),
            bounds,
            np.append(np.ones(len(corners)), np.zeros(excess))[None],
            [1.0],
        )
        prices, level = -solved.ineqlin.marginals, -solved.eqlin.marginals[0]
    else:
        raise RuntimeError("The linear program did not converge.")
    return None if solved.x[-excess:].max() > _TOLERANCE else -float(solved.fun)
