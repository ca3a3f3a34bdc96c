"""Rare rewards of widely varying size, such as purchases: whether one came, times its expected amount."""

import numpy as np
from scipy import stats

from timeloom.rl.algorithms.effects.caution import FOLDS
from timeloom.rl.boosting.baselines import linear_fit
from timeloom.rl.boosting.bins import Binned, Floats, Ints
from timeloom.rl.boosting.choices import Choices
from timeloom.rl.boosting.linear import Terms
from timeloom.rl.boosting.regression import fit_regression
from timeloom.rl.boosting.relevance import choice_contrast
from timeloom.rl.boosting.screening import association
from timeloom.rl.boosting.steps import Steps
from timeloom.rl.networks.trees import BINS

_FEWEST_AMOUNTS, _MOST_TERMS, _ROUNDS = 200, 160, 60
_LARGEST_SHARE, _LEAST_VARIATION = 0.5, 0.5
_SIGNIFICANCE = 0.1


def expected_amounts(steps: Steps, seed: int, threads: int) -> Floats:
    """[rows] The rewards, with each amount replaced by its mean given the state and the choice.

    This hurdle model keeps each choice's mean reward as far as the amounts can show it, and drops their
    noise: log-normal ones with a sigma of 1 cost 2.7 times the rows. Other rewards are left as they are,
    and so are amounts on which a choice's effect depends on the state.
    """
    rows = np.flatnonzero(steps.reward)
    amount, weight, choices = steps.reward[rows], steps.weight[rows], steps.choices[rows]
    is_rare = _FEWEST_AMOUNTS <= len(rows) <= _LARGEST_SHARE * len(steps) and amount.min() > 0
    if not is_rare or amount.std() < _LEAST_VARIATION * amount.mean():
        return steps.reward
    if choices.candidates is None and choices.allowed.shape[1] >= BINS:  # No bins could tell them apart.
        return steps.reward
    taken = Binned(choices.taken[:, None].astype(np.uint8) + 1, np.ones(1, bool))
    if choices.candidates is not None:
        taken = choices.candidates[np.arange(len(rows)), choices.taken]
    features = taken.beside(choices.state)
    terms = Terms.of(features, _MOST_TERMS)
    linear = linear_fit(terms(features), terms.owner, amount, weight, log_link=True)
    if _has_interaction(choices, np.log(amount / linear), weight, steps.unit[rows]):
        return steps.reward
    rests = (
        fit_regression(
            features,
            amount / linear,
            weight,
            steps.fold[rows] == fold,
            rounds=_ROUNDS,
            rate=0.5,
            log_link=True,
            seed=seed + fold,
            threads=threads,
        )(features)
        for fold in range(FOLDS)
    )
    expected = np.zeros(len(steps))
    expected[rows] = linear * np.exp(sum(rests) / FOLDS)
    return expected


def _has_interaction(choices: Choices, residual: Floats, weight: Floats, unit: Ints) -> bool:
    """Whether a choice changes the amount differently for different states, which the model would blur."""
    contrast, share = choice_contrast(choices), weight / weight.sum()
    scores = (weight * (residual - share @ residual))[:, None] * (contrast - share @ contrast)
    evidence = association(choices.state, scores, unit)
    return bool(evidence.max(initial=0) > stats.norm.isf(_SIGNIFICANCE / max(len(evidence), 1)))
