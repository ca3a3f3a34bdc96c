"""What a log's states predict by themselves: the usual reward, and the size and the noise of rewards."""

import numpy as np

from timeloom.rl.algorithms.effects.caution import FOLDS
from timeloom.rl.boosting.bins import Floats, Ints
from timeloom.rl.boosting.forest import Forest
from timeloom.rl.boosting.linear import Terms
from timeloom.rl.boosting.regression import fit_regression
from timeloom.rl.boosting.shrinkage import Equations
from timeloom.rl.boosting.steps import Steps

_MOST_TERMS, _NEWTON_STEPS, _ROUNDS = 64, 3, 40
_LEVELS, _ROWS_PER_LEVEL, _WIDEST_RATIO = 8, 500, 4


def usual_rewards(steps: Steps, seed: int, threads: int) -> list[Floats]:
    """For each fold, the logger's mean reward in each of `steps.states`, learned without that fold.

    Linear terms come first, since trees that stop early shrink weak trends. Features multiply a reward that
    is never negative and varies widely, such as a click or a purchase, and add to any other.
    """
    terms, rows = Terms.of(steps.states, _MOST_TERMS), len(steps)
    values = terms(steps.states)
    multiplies = bool(steps.reward.min() >= 0 and steps.reward.std() > steps.reward.mean() / 2)
    found = []
    for fold in range(FOLDS):
        usual = linear_fit(values, terms.owner, steps.reward, steps.weight * (steps.fold != fold), multiplies)
        if multiplies:
            rest = _fit(
                steps, steps.reward / usual[:rows], steps.weight * usual[:rows], fold, True, seed, threads
            )
            found.append(usual * np.exp(rest(steps.states)))
        else:
            rest = _fit(steps, steps.reward - usual[:rows], steps.weight, fold, False, seed, threads)
            found.append(usual + rest(steps.states))
    return found


def reward_size(steps: Steps, seed: int, threads: int) -> Forest:
    """The logarithm of a state's mean absolute reward, over that of the log."""
    size = np.abs(steps.reward) + 1e-6
    return _fit(steps, size / np.average(size, weights=steps.weight), steps.weight, 0, True, seed, threads)


def precisions(residual: Floats, size: Floats, weight: Floats) -> Floats:
    """[rows] One over the variance of `residual` among rows of about the same `size`, around 1."""
    levels = int(np.clip(len(size) // _ROWS_PER_LEVEL, 1, _LEVELS))
    level = np.searchsorted(np.quantile(size, np.arange(1, levels) / levels), size)
    variance = np.bincount(level, weight * residual**2) / np.bincount(level, weight).clip(min=1e-30)
    relative = variance / (np.average(residual**2, weights=weight) or 1)
    return np.asarray(1 / relative.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)[level])


def linear_fit(values: Floats, group: Ints, target: Floats, weight: Floats, log_link: bool) -> Floats:
    """A linear or a Poisson regression on the first rows of `values`, and what it predicts for all."""
    rows = len(target)
    mean = max(float(weight @ target / (weight.sum() or 1)), 1e-9 if log_link else -np.inf)
    score, usual = np.zeros(len(values)), np.full(len(values), mean)
    for _ in range(_NEWTON_STEPS if log_link else 1):
        residual, slope = weight * (target - usual[:rows]), weight * (usual[:rows] if log_link else 1)
        noise = max(float(residual @ residual / (slope.sum() or 1)), 1e-12)
        gram = values[:rows].T @ (values[:rows] * slope[:, None].astype(np.float32))
        moment = (residual + slope * score[:rows]).astype(np.float32) @ values[:rows]
        coefficients, _ = Equations(gram / np.float64(noise), moment / np.float64(noise), group).solve()
        change = values @ coefficients.astype(np.float32) - score
        score += change.clip(-2, 2) if log_link else change
        usual = mean * np.exp(score) if log_link else mean + score
    return usual


def _fit(
    steps: Steps, target: Floats, weight: Floats, fold: int, log_link: bool, seed: int, threads: int
) -> Forest:
    return fit_regression(
        steps.choices.state,
        target,
        weight,
        steps.fold == fold,
        rounds=_ROUNDS,
        rate=0.5 if log_link else 0.25,  # LightGBM halves the steps of a Poisson regression.
        smooth=True,
        log_link=log_link,
        seed=seed + fold,
        threads=threads,
    )
