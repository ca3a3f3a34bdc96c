"""Marginal importance weights, as the weights that balance a basis of value functions.

Let V be any function of the state, and e its difference from the policy's true value. For weights w that are
the action's ratio times a function of the past, the doubly robust estimate errs by a sum of terms with mean
0, plus the imbalance of e:

    imbalance(e) = mean e(s_0) - mean sum_t w_t (gamma^t e(s_t) - gamma^(t+1) e(s_t+1)).

The ratio of state distributions gives every function an imbalance of 0 (Kallus and Uehara 2020). These
weights minimise the variance that they add plus the squared imbalance of e = basis . theta, for coefficients
of a given size (minimax weights: Uehara, Huang and Jiang 2020). What imbalance is left enters the interval.

The weights and the estimate of e are cross-fitted. A row's next state enters both its TD error and the
equations, so weights that were fitted on it favour the rows whose luck does their balancing for them. That
hides what states are worth, the more so the slower they change: the bias of many weak instruments.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.marginal.basis import Columns, TimeBasis

_GROUPS = 12
_ROWS_AT_ONCE = 4096
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Balanced:
    weights: Floats
    """[rows]"""
    correction: Floats
    """[rows] The estimate of e: what to add to each state's value."""
    overfit: float
    """How far fitting both on the rows that they score would move the estimate. That is the part of the
    states' effect which too few rows leave to the value model."""
    imbalance: float
    """The length of the basis's remaining imbalance."""
    shift: float
    """How far the weights move the states: the length of the change in the basis's discounted sum."""


def balance(
    episodes: Episodes,
    basis: TimeBasis,
    ratios: Floats,
    initial: Floats,
    errors: Floats,
    noise_to_error: float,
) -> Balanced:
    """Add `ratios` * (basis . beta) to the `initial` weights. Both are 0 where the next state is unknown.

    `errors` are the value model's discounted TD errors, which only the correction depends on.
    `noise_to_error` is their standard deviation over the size that a coefficient of e may have.
    """
    width, share = basis(slice(1)).shape[1], episodes.row_mass / len(episodes.first)
    group = np.repeat(episodes.group % _GROUPS, episodes.lengths)
    moves, noise = np.zeros((_GROUPS, width, width)), np.zeros((width, width))
    imbalances, moments = np.zeros((2, _GROUPS, width))
    for rows, now, change in _pieces(episodes, basis):
        by_group = (group[rows] == np.arange(_GROUPS)[:, None]) * share[rows]
        imbalances += (by_group * (episodes.step[rows] == 0)) @ now - (by_group * initial[rows]) @ change
        moments += (by_group * ratios[rows] * errors[rows]) @ now
        now *= (share[rows] * ratios[rows])[:, None]
        for each, used in enumerate(by_group * ratios[rows] > 0):
            moves[each] += now[used].T @ change[used]
        now = (episodes.discount[rows, None] * now)[ratios[rows] > 0]
        noise += now.T @ now

    # In coordinates where each weight function adds unit variance, beta and theta solve ridge regressions.
    sizes = np.sqrt(noise.diagonal()).clip(min=1e-150)
    variances, axes = eigh(noise / np.outer(sizes, sizes))
    kept = variances > _RANK_TOLERANCE
    whitening = axes[:, kept] / sizes[:, None] / np.sqrt(variances[kept])
    sums = _Equations(whitening.T @ moves, imbalances, moments @ whitening)
    whole, ridge = sums.total(np.ones(_GROUPS)), noise_to_error**2 * np.eye(width)
    shares = np.asarray(np.bincount(group, share * (episodes.step == 0), _GROUPS), np.float64)
    betas, thetas = sums.cross_fit(shares, ridge)
    beta, theta = whole.solve(ridge)
    overfit = whole.adjustment(beta, theta) - sums.adjustment(betas, thetas)
    added, correction = np.empty((2, episodes.rows))
    betas = betas @ whitening.T
    for rows in _slices(episodes):
        now = basis(rows).astype(np.float64)
        added[rows] = ratios[rows] * np.einsum("rb,rb->r", now, betas[group[rows]])
        correction[rows] = np.einsum("rb,rb->r", now, thetas[group[rows]])
    # Standing in for cut-off rows scales a whole step's weights, which moves no state.
    weights, step = initial + added, episodes.step
    scale = np.bincount(step, share * weights) / np.bincount(step, share * ratios).clip(min=1e-300)
    moving = share * episodes.discount * (weights - ratios * scale[step])
    shift = np.sum([moving[rows] @ basis(rows) for rows in _slices(episodes)], axis=0)
    left = float(np.linalg.norm(whole.imbalance - whole.moves.T @ beta))
    moved = float(np.linalg.norm(shift[basis.time_functions :]))
    return Balanced(weights, correction, overfit, left, moved)


@dataclass(frozen=True)
class _Equations:
    """Sums over rows. With a further first axis, those of each group."""

    moves: Floats
    """[weight functions, basis] How much of each imbalance a weight function removes."""
    imbalance: Floats
    moments: Floats
    """[weight functions] The TD errors under each."""

    def total(self, counts: Floats) -> "_Equations":
        """Over the groups, each counted so many times."""
        return _Equations(np.tensordot(counts, self.moves, 1), counts @ self.imbalance, counts @ self.moments)

    def solve(self, ridge: Floats, caution: Floats | float = 0) -> tuple[Floats, Floats]:
        """beta and theta. `caution` keeps theta at 0 where `moves` is little more than chance."""
        gram = self.moves.T @ self.moves + ridge
        theta = np.asarray(np.linalg.solve(gram + caution, self.moments @ self.moves), np.float64)
        return self.moves @ np.linalg.solve(gram, self.imbalance), theta

    def cross_fit(self, shares: Floats, ridge: Floats) -> tuple[Floats, Floats]:
        """Each group's beta and theta, from the others. `shares` are the groups' shares of the episodes."""
        chance = (self.moves - shares[:, None, None] * self.moves.sum(0)).reshape(-1, len(ridge))
        caution = THRESHOLDS.correction_caution * (chance.T @ chance)
        others = (1 - np.eye(len(shares))) / (1 - shares[:, None]).clip(min=1e-9)
        betas, thetas = zip(*(self.total(each).solve(ridge, caution) for each in others), strict=True)
        return np.array(betas), np.array(thetas)

    def adjustment(self, beta: Floats, theta: Floats) -> float:
        """What they add to the estimate."""
        left = self.moments - (self.moves @ theta[..., None])[..., 0]
        return float(np.vdot(self.imbalance, theta) + np.vdot(beta, left))


def _slices(episodes: Episodes) -> list[slice]:
    return [
        slice(at, min(at + _ROWS_AT_ONCE, episodes.rows)) for at in range(0, episodes.rows, _ROWS_AT_ONCE)
    ]


def _pieces(episodes: Episodes, basis: TimeBasis) -> Iterator[tuple[slice, Floats, Floats]]:
    """Rows, their basis, and its discounted fall from each row to the next."""
    continues = np.append(episodes.step[1:] > 0, False)
    for rows in _slices(episodes):
        size, with_next = rows.stop - rows.start, slice(rows.start, rows.stop + 1)
        values: Columns = basis(with_next)
        discounted = episodes.discount[with_next, None] * values
        change = discounted[:size].copy()
        change[: len(values) - 1] -= continues[rows][: len(values) - 1, None] * discounted[1:]
        yield rows, values[:size].astype(np.float64), change
