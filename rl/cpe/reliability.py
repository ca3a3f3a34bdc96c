"""Each estimate with the errors that resampling cannot show, and the reason, if any, not to trust it."""

from dataclasses import dataclass, replace

import numpy as np

from timeloom.rl.cpe.episodes import Fit, Scores
from timeloom.rl.cpe.estimators import ESTIMATORS, Estimator, relative
from timeloom.rl.cpe.intervals import Bootstrap, Sampled
from timeloom.rl.cpe.overlap import Overlap

MIN_UNITS = 10
MAX_UNSEEN_SHARE = 0.05
_UNSEEN_SAMPLES = 3
"""The rule of three: an outcome that n samples never showed may still have a probability of 3/n."""
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Judged:
    sampled: Sampled
    possible: tuple[float, float]
    doubt: str | None

    def interval(self) -> tuple[float, float]:
        (lower, upper), (low, high) = self.sampled.interval(), self.possible
        if low <= self.sampled.value <= high:
            return float(np.maximum(lower, low)), float(np.minimum(upper, high))
        return lower, upper


def omitted_estimators(scores: Scores) -> dict[str, str]:
    """Why each estimator that cannot be computed is left out."""
    omitted = {}
    for name, estimator in ESTIMATORS.items():
        if estimator.rests_on == "weights" and scores.episodes.log_ratio is None:
            omitted[name] = (
                "weights need a true probability for every logged action, and actions that are not continuous"
            )
        elif absent := [column for column in estimator.columns if getattr(scores, column) is None]:
            omitted[name] = f"the scores have no {' and no '.join(absent)}"
    return omitted


def judge_estimates(scores: Scores, overlap: Overlap, bootstrap: Bootstrap) -> dict[str, Judged]:
    omitted = omitted_estimators(scores)
    judged = {
        name: _judge(estimator, bootstrap(estimator.statistic(scores)), scores, overlap)
        for name, estimator in ESTIMATORS.items()
        if name not in omitted
    }
    weights = overlap.episode_weights
    if "wdr" in judged and weights and weights.effective_units >= MIN_UNITS and not judged["dm"].doubt:
        lower, upper = (judged["wdr"].sampled - judged["dm"].sampled).interval()
        if max(lower, -upper) > _ROUNDING * np.ptp(judged["dm"].possible):
            judged["dm"] = replace(judged["dm"], doubt="the episodes that follow the policy contradict it")
    return judged


def _judge(estimator: Estimator, sampled: Sampled, scores: Scores, overlap: Overlap) -> Judged:
    episodes = scores.episodes
    low, high = _outcome_range(scores, estimator.per_step)
    doubts: list[str | None] = []
    samples, unsupported_margin = float(episodes.units), 0.0
    if estimator.rests_on != "log":
        doubts.append(overlap.doubt)
        unsupported = overlap.unsupported_mass if estimator.per_step else overlap.unsupported_episodes
        unsupported_margin = 0.0 if overlap.doubt else (unsupported or 0) * (high - low)
    if estimator.rests_on == "model":
        fit = scores.reward_fit if estimator.per_step else scores.value_fit
    else:
        fit = Fit(0, None) if estimator.per_step else _completion(scores, estimator.rests_on == "weights")
    if estimator.rests_on == "weights":
        weights = overlap.step_weights if estimator.per_step else overlap.episode_weights
        assert weights is not None
        samples = weights.effective_size
        doubts.append(weights.doubt)
    if episodes.units < MIN_UNITS:
        doubts.append(f"an interval needs {MIN_UNITS} independent episodes or users, not {episodes.units}")
    possible = _possible_range(scores, estimator.per_step)
    doubts += [fit.doubt, _impossibility(sampled.value, possible)]
    reach = 0 if estimator.rests_on == "model" else _UNSEEN_SAMPLES / (samples + _UNSEEN_SAMPLES)
    sampled = replace(
        sampled,
        margin=fit.margin + unsupported_margin,
        least_below=reach * (sampled.value - low),
        least_above=reach * (high - sampled.value),
    )
    return Judged(sampled, possible, "; ".join(dict.fromkeys(filter(None, doubts))) or None)


def _completion(scores: Scores, weighted: bool) -> Fit:
    """What it costs an estimate that some episodes were cut off before the horizon."""
    episodes = scores.episodes
    cut = episodes.unseen_steps > 0
    if not cut.any():
        return Fit(0, None)
    weights = relative(episodes.log_weight[episodes.last]) if weighted else np.ones(len(cut))
    shares = weights / max(weights.sum(), 1)
    fit = scores.value_fit if weighted else scores.logged_fit
    if not fit.doubt:
        return Fit(fit.margin * float(shares @ (cut * episodes.discount[episodes.last])), None)
    unseen = float(shares @ episodes.unseen_steps)
    worst = unseen * float(np.ptp([0, *scores.reward_range]))
    if unseen <= MAX_UNSEEN_SHARE * episodes.steps_left(0):
        return Fit(worst, None)
    return Fit(
        worst,
        f"{cut.sum():,} of {len(cut):,} episodes are cut off before the horizon, and no trusted model "
        "completes them: choose a horizon that the episodes reach",
    )


def _outcome_range(scores: Scores, per_step: bool) -> tuple[float, float]:
    """The worst and the best that one sample is known to bring."""
    if per_step:
        return scores.reward_range
    returns = scores.episodes.total(scores.payoff(scores.rest_logged))
    # A reward that only other rows show could have come in any of these episodes.
    low, high = scores.reward_range
    return returns.min() + low - scores.reward.min(), returns.max() + high - scores.reward.max()


def _possible_range(scores: Scores, per_step: bool) -> tuple[float, float]:
    low, high = scores.reward_range
    if not per_step:
        steps = float(scores.episodes.steps_left(0))
        low, high = min(low, low * steps), max(high, high * steps)
    rounding = _ROUNDING * max(abs(low), abs(high))
    return low - rounding, high + rounding


def _impossibility(value: float, possible: tuple[float, float]) -> str | None:
    low, high = possible
    if not np.isfinite(value):
        return "it has no value, because the weights are all 0 or too large for a number"
    if not low <= value <= high:
        return f"it lies outside {low:.4g} to {high:.4g}, the range that the logged rewards allow"
    return None
