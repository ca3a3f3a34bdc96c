"""The features of a log that the learner keeps."""

import numpy as np

from timeloom.rl.boosting.bins import Floats, Ints
from timeloom.rl.boosting.choices import Choices
from timeloom.rl.boosting.linear import Terms
from timeloom.rl.boosting.screening import association, is_significant, screen_features
from timeloom.rl.boosting.steps import Steps

_FEW_FEATURES, _MOST_FEATURES = 6, 32
_MOST_CELLS = 8_000_000
"""Rows times features that are screened."""
_CANDIDATE_TERMS = 24
_TRACE = 0.8


def relevant_features(steps: Steps, seed: int, threads: int) -> Ints:
    """Those that predict the reward, later rewards, the episode's end, the logged choice or its effect.

    The best evidence comes first.
    """
    width = steps.choices.state.width
    if width <= _FEW_FEATURES:
        return np.arange(width)
    random = np.random.default_rng(seed)
    rows = np.flatnonzero(random.random(steps.unit.max() + 1)[steps.unit] * len(steps) * width <= _MOST_CELLS)
    rows = rows if len(rows) else np.arange(len(steps))
    choices, weight, unit = steps.choices[rows], steps.weight[rows], steps.unit[rows]
    inverse = 1 / np.where(steps.probability > 0, steps.probability, 1)[rows]
    contrast, is_known = choice_contrast(choices), steps.probability[rows] > 0
    centred = contrast - weight @ contrast / weight.sum()
    evidence = [association(choices.state, weight[:, None] * centred, unit)]
    ahead = steps.sum_ahead(steps.reward - steps.reward.mean(), _TRACE)
    for target in (steps.reward[rows], ahead[rows], steps.ends[rows] * 1.0):
        if np.ptp(target):
            found, residual = screen_features(
                choices.state, target, weight, unit, steps.fold[rows] == 0, seed=seed % 2**30, threads=threads
            )
            balanced = np.where(is_known[:, None], contrast * np.minimum(inverse, 100)[:, None], centred)
            evidence += [found, association(choices.state, (weight * residual)[:, None] * balanced)]
    kept = np.flatnonzero(np.any([is_significant(each) for each in evidence], axis=0))
    return kept[np.argsort(-np.max(evidence, axis=0)[kept], kind="stable")][:_MOST_FEATURES]


def choice_contrast(choices: Choices) -> Floats:
    """[rows, terms] The taken choice's terms, less the mean of the allowed ones'."""
    contrast = choices.is_taken - choices.allowed / choices.allowed.sum(axis=1, keepdims=True)
    if choices.candidates is None:
        return np.asarray(contrast)
    terms = Terms.of(choices.candidates[choices.allowed], _CANDIDATE_TERMS)
    return np.asarray(np.einsum("rc,rct->rt", contrast, terms(choices.candidates)[..., 1:]))
