"""The estimators, as pure float64 functions of the scores. Time and memory are linear in the rows.

Each returns a `Statistic`, so that one pass over the rows serves the estimate and all of its resamples.
Notation: p_t = target / logged probability, W_t = p_0 ... p_t, and r_t is discounted to the start.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from timeloom.rl.cpe.clock import Floats, Ints
from timeloom.rl.cpe.episodes import Episodes, Scores

Statistic = Callable[[Floats], Floats]
"""From how often each group of episodes is counted, [samples, groups], to the estimates, [samples]."""

_LARGEST_EXPONENT = 700


def logged(scores: Scores) -> Statistic:
    """The mean of the logged returns."""
    return episode_mean(scores.episodes, scores.episodes.total(scores.payoff(scores.rest_logged)))


def importance_sampling(scores: Scores) -> Statistic:
    """The mean of W_last * return."""
    episodes = scores.episodes
    returns = episodes.total(scores.payoff(scores.rest_target))
    return episode_mean(episodes, np.exp(episodes.log_weight[episodes.last]) * returns)


def weighted_importance_sampling(scores: Scores) -> Statistic:
    """sum(W_last * return) / sum(W_last)."""
    episodes = scores.episodes
    weights = relative(episodes.log_weight[episodes.last])
    return _quotient(episodes, weights * episodes.total(scores.payoff(scores.rest_target)), weights)


def per_decision(scores: Scores) -> Statistic:
    """The mean of sum_t W_t r_t (Precup, Sutton and Singh 2000)."""
    return _weighted_sum(scores.episodes, scores.payoff(scores.rest_target))


def weighted_per_decision(scores: Scores) -> Statistic:
    """sum_t (sum W_t r_t / sum W_t), where a finished episode keeps its last weight."""
    return _normalised_sum(scores.episodes, scores.payoff(scores.rest_target))


def direct(scores: Scores) -> Statistic:
    """The mean of V(s_0)."""
    assert scores.v_target is not None
    return episode_mean(scores.episodes, scores.v_target[scores.episodes.first])


def doubly_robust(scores: Scores) -> Statistic:
    """`direct`, plus `per_decision` of the model's errors (Jiang and Li 2016)."""
    return _plus(direct(scores), _weighted_sum(scores.episodes, bellman_errors(scores)))


def weighted_doubly_robust(scores: Scores) -> Statistic:
    """`direct`, plus `weighted_per_decision` of the model's errors (Thomas and Brunskill 2016)."""
    return _plus(direct(scores), _normalised_sum(scores.episodes, bellman_errors(scores)))


def step_direct(scores: Scores) -> Statistic:
    """The mean over rows of the reward that the model expects of the target."""
    assert scores.reward_target is not None
    return row_mean(scores.episodes, scores.reward_target)


def step_inverse_propensity(scores: Scores) -> Statistic:
    """The mean over rows of p * reward."""
    return row_mean(scores.episodes, ratios(scores.episodes) * scores.reward)


def step_self_normalised(scores: Scores) -> Statistic:
    """sum(p * reward) / sum(p)."""
    episodes = scores.episodes
    assert episodes.log_ratio is not None
    weights = relative(episodes.log_ratio)
    return _quotient(episodes, episodes.total(weights * scores.reward), episodes.total(weights))


def step_doubly_robust(scores: Scores) -> Statistic:
    """`step_direct`, plus the mean of p * the reward model's error (Dudik, Langford and Li 2011)."""
    assert scores.reward_logged is not None
    errors = ratios(scores.episodes) * (scores.reward - scores.reward_logged)
    return _plus(step_direct(scores), row_mean(scores.episodes, errors))


@dataclass(frozen=True)
class Estimator:
    statistic: Callable[[Scores], Statistic]
    rests_on: Literal["log", "weights", "model"]
    columns: tuple[str, ...] = ()
    """The optional scores that it needs."""
    per_step: bool = False


ESTIMATORS = {
    "logged": Estimator(logged, "log"),
    "is": Estimator(importance_sampling, "weights"),
    "pdis": Estimator(per_decision, "weights"),
    "wis": Estimator(weighted_importance_sampling, "weights"),
    "pdwis": Estimator(weighted_per_decision, "weights"),
    "dm": Estimator(direct, "model", ("v_target",)),
    "sequential_dr": Estimator(doubly_robust, "weights", ("q_logged", "v_target")),
    "wdr": Estimator(weighted_doubly_robust, "weights", ("q_logged", "v_target")),
    "step_dm": Estimator(step_direct, "model", ("reward_target",), per_step=True),
    "step_ips": Estimator(step_inverse_propensity, "weights", per_step=True),
    "step_snips": Estimator(step_self_normalised, "weights", per_step=True),
    "step_dr": Estimator(step_doubly_robust, "weights", ("reward_logged", "reward_target"), per_step=True),
}


def episode_mean(episodes: Episodes, values: Floats) -> Statistic:
    return _quotient(episodes, values, np.ones_like(values))


def row_mean(episodes: Episodes, values: Floats) -> Statistic:
    return _quotient(episodes, episodes.total(values), episodes.lengths.astype(np.float64))


def ratios(episodes: Episodes) -> Floats:
    assert episodes.log_ratio is not None
    return np.exp(episodes.log_ratio)


def relative(log_weights: Floats) -> Floats:
    """Weights as shares of the largest, which cannot overflow."""
    return np.exp(log_weights - float(np.nan_to_num(log_weights.max(), neginf=0)))


def bellman_errors(scores: Scores) -> Floats:
    """r_t + V(s_t+1) - Q(s_t, a_t), each discounted to the episode's start."""
    assert scores.q_logged is not None
    assert scores.v_target is not None
    episodes = scores.episodes
    next_value = np.roll(episodes.discount * scores.v_target, -1)
    next_value[episodes.last] = 0
    return scores.payoff(scores.rest_target) + next_value - episodes.discount * scores.q_logged


def _plus(left: Statistic, right: Statistic) -> Statistic:
    return lambda counts: left(counts) + right(counts)


def _quotient(episodes: Episodes, above: Floats, below: Floats) -> Statistic:
    numerator, denominator = (np.bincount(episodes.group, values) for values in (above, below))
    return lambda counts: (counts @ numerator) / (counts @ denominator)


def _weighted_sum(episodes: Episodes, values: Floats) -> Statistic:
    return episode_mean(episodes, episodes.total(np.exp(episodes.log_weight) * values))


def _normalised_sum(episodes: Episodes, values: Floats) -> Statistic:
    """A step at which every weight is 0 adds nothing."""
    log_weight, step, last = episodes.log_weight, episodes.step, episodes.last
    group = np.repeat(episodes.group, episodes.lengths)
    weighted, scale = _by_group_and_step(group, step, log_weight, values)
    running, _ = _by_group_and_step(group, step, log_weight, 1.0)
    ending, ending_scale = _by_group_and_step(episodes.group, step[last], log_weight[last], 1.0)

    def statistic(counts: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            log_total = np.log(counts @ running) + scale
            log_ended = np.logaddexp.accumulate(np.log(counts @ ending) + ending_scale, axis=1)
        log_total[:, 1:] = np.logaddexp(log_total[:, 1:], log_ended[:, :-1])
        shares = np.exp(np.minimum(scale - log_total, _LARGEST_EXPONENT))
        return np.asarray(((counts @ weighted) * shares).sum(axis=1))

    return statistic


def _by_group_and_step(
    group: Ints, step: Ints, log_weight: Floats, values: Floats | float
) -> tuple[csr_array, Floats]:
    """Sums of weight * value, [groups, steps], each step in units of its largest weight; and those logs."""
    scale = np.full(step.max() + 1, -np.inf)
    np.maximum.at(scale, step, log_weight)
    scale[np.isneginf(scale)] = 0
    return csr_array((np.exp(log_weight - scale[step]) * values, (group, step))), scale
