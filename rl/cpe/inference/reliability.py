"""Computes each estimate, widens its interval by what resampling cannot show, and checks its reliability."""

from dataclasses import dataclass, replace

import numpy as np

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.data.episodes import MarginalScores, ModelError, Scores
from timeloom.rl.cpe.estimators import statistics as stats
from timeloom.rl.cpe.estimators.estimator import Estimator
from timeloom.rl.cpe.estimators.registry import ESTIMATORS
from timeloom.rl.cpe.inference.additivity import UNDECLARED, check_additivity
from timeloom.rl.cpe.inference.bootstrap import Bootstrap, BootstrapEstimate
from timeloom.rl.cpe.inference.model_errors import check_values, completion_error, disagreement, hidden_causes
from timeloom.rl.cpe.inference.overlap import Overlap, effective_size
from timeloom.rl.cpe.settings import ReportSettings

_ROUNDING = 1e-6
_HIDDEN_STATE = FailedCheck("hidden_state", "the features do not hold the state, as its model assumes")


@dataclass(frozen=True)
class CheckedEstimate:
    estimator: Estimator
    estimate: BootstrapEstimate
    possible: tuple[float, float]
    """The range that the logged rewards allow."""
    failed: tuple[FailedCheck, ...]
    """The checks that it failed. It is reliable if there are none."""
    is_needless: bool = False
    """It corrects a model where the weights alone are nearly all 1, so that the model only adds noise."""

    @property
    def reason(self) -> str | None:
        return "; ".join(each.message for each in self.failed) or None

    def interval(self) -> tuple[float, float]:
        (lower, upper), (low, high) = self.estimate.interval(), self.possible
        if low <= self.estimate.value <= high:
            return float(np.maximum(lower, low)), float(np.minimum(upper, high))
        return lower, upper


Estimates = dict[str, CheckedEstimate]


def omitted_estimators(scores: Scores) -> dict[str, str]:
    """Why each estimator that cannot be computed is left out."""
    omitted, episodes = {}, scores.episodes
    for name, estimator in _applicable(scores).items():
        if estimator.is_weighted and episodes.log_ratio is None:
            omitted[name] = "the log lacks true probabilities of its slates: log action_probability"
        elif estimator.rests_on == "positions" and isinstance(episodes.pseudo_inverse, str):
            omitted[name] = episodes.pseudo_inverse
        elif estimator.rests_on == "positions" and not (estimator.per_step or episodes.is_one_step):
            omitted[name] = "it takes episodes of one step"
        elif estimator.rests_on == "states" and scores.why_no_marginal:
            omitted[name] = scores.why_no_marginal
        elif "simulated" in estimator.needs and scores.simulated is None:
            omitted[name] = scores.why_not_simulated
        elif absent := [column for column in estimator.needs if getattr(scores, column) is None]:
            omitted[name] = f"the scores have no {' and no '.join(absent)}"
    return omitted


def _applicable(scores: Scores) -> dict[str, Estimator]:
    has_states = bool(scores.marginal or scores.why_no_marginal)
    has = {"positions": scores.episodes.pseudo_inverse is not None, "states": has_states}
    return {name: each for name, each in ESTIMATORS.items() if has.get(each.rests_on, True)}


@dataclass(frozen=True)
class EstimateChecker:
    """Computes and checks one policy's estimates, for the reward or for a metric."""

    overlap: Overlap
    bootstrap: Bootstrap
    settings: ReportSettings

    def __call__(self, scores: Scores) -> Estimates:
        """Every estimate that the scores allow, by the estimator's name."""
        overlap, bootstrap, trusts = self.overlap, self.bootstrap, self.settings.trusts
        logged = self.logged(scores)
        errors, checked = self._model_errors(scores, logged), {"logged": logged}
        completion = completion_error(scores, weighted=scores.episodes.log_ratio is not None)
        refuted = check_additivity(scores, overlap, bootstrap) if overlap.position_weights else None
        skipped = {"logged", *omitted_estimators(scores)}
        for name, estimator in _applicable(scores).items():
            if name in skipped:
                continue
            if estimator.rests_on == "model":
                fit = next((errors[column] for column in estimator.needs if column in errors), ModelError())
            elif estimator.rests_on == "states" and scores.marginal:
                checked[name] = self._with_noise(estimator, scores, scores.marginal)
                continue
            elif estimator.rests_on == "positions":
                fit = ModelError(0, refuted or (None if trusts("additivity") else UNDECLARED))
            else:
                fit = ModelError(0, None) if estimator.per_step else completion
                if "q_logged" in estimator.needs and not fit.failed:
                    fit = replace(fit, failed=check_values(scores, bootstrap))
            checked[name] = self._check(estimator, scores, fit)
        for name, each in checked.items():
            # Smoothed weights correct the model near the policy's action, not at it.
            if scores.episodes.smoothing and (model := each.estimator.corrects):
                margin = each.estimate.margin + abs(each.estimate.value - checked[model.name].estimate.value)
                checked[name] = replace(each, estimate=replace(each.estimate, margin=margin))
            if bound := each.estimator.bounded_by:
                checked[name] = _reaching(checked[name], *checked[bound.name].estimate.interval())
        checked = _cross_checked(checked, overlap)
        is_checkable = scores.episodes.is_one_step and not trusts("extrapolation")
        return _no_surer_than_the_weights(checked, overlap) if is_checkable else checked

    def by_marginal_weights(self, scores: Scores) -> CheckedEstimate | None:
        """`drl` alone, if the scores allow it."""
        return self._with_noise(ESTIMATORS["drl"], scores, scores.marginal) if scores.marginal else None

    def logged(self, scores: Scores) -> CheckedEstimate:
        if (marginal := scores.logged_marginal) and not marginal.fit.failed:
            return self._with_noise(ESTIMATORS["logged"], scores, marginal)
        return self._check(ESTIMATORS["logged"], scores, completion_error(scores, weighted=False))

    def _with_noise(self, estimator: Estimator, scores: Scores, own: MarginalScores) -> CheckedEstimate:
        checked, episodes = self._check(estimator, scores, own.fit), scores.episodes
        noise = own.noise * (own.weights * episodes.row_mass / len(episodes.first))[:, None]
        estimate = replace(checked.estimate, noise=noise)
        if estimator.is_weighted:
            margin = float(np.hypot(estimate.margin, disagreement(scores, own, self.bootstrap)))
            estimate = replace(estimate, margin=margin, least_below=0, least_above=0)
        return replace(checked, estimate=estimate)

    def _check(self, estimator: Estimator, scores: Scores, fit: ModelError) -> CheckedEstimate:
        estimate = self.bootstrap(estimator.statistic(scores))
        episodes, overlap, trusts = scores.episodes, self.overlap, self.settings.trusts
        low, high = _outcome_range(scores, estimator.per_step)
        failed: list[FailedCheck | None] = []
        samples = episodes.units * effective_size(episodes.mass) / len(episodes.first)
        unsupported_margin, missing = 0.0, np.zeros(2)
        by_position = estimator.rests_on == "positions"  # It needs no row with the policy's whole slate.
        if estimator.is_weighted or (estimator.rests_on == "model" and not trusts("extrapolation")):
            is_exempt = trusts("probabilities") or by_position
            failed.append(overlap.check_support() or (None if is_exempt else overlap.check_missing_weight()))
            unsupported = overlap.unsupported_mass if estimator.per_step else overlap.unsupported_episodes
            unsupported_margin = 0.0 if failed[0] else (unsupported or 0) * (high - low)
        if estimator.is_weighted:
            by_step = estimator.per_step or estimator.rests_on == "states"
            weights = overlap.step_weights if by_step else overlap.episode_weights
            weights = overlap.position_weights if by_position else weights
            assert weights is not None
            samples = weights.effective_size
            if episodes.may_lack_more:  # Missing weight may belong to actions that the log never shows.
                missing = 1 - weights.mean.value + np.array([weights.mean.stderr, 0])  # A gain needs more.
            failed.append(weights.check_size() or (None if trusts("probabilities") else weights.check_mean()))
            failed.append(None if trusts("probabilities") else overlap.check_probabilities())
            if episodes.smoothing and not estimator.corrects:
                why = f"it is of the policy with its actions blurred by a noise of {episodes.smoothing:.2g}"
                failed.append(FailedCheck("smoothed", why))
        if episodes.units < (needed := THRESHOLDS.min_units):
            why = f"an interval needs {needed} independent episodes or users, not {episodes.units}"
            failed.append(FailedCheck("few_units", why))
        possible = _possible_range(scores, estimator.per_step)
        if _needs_whole_state(estimator, scores):
            failed.append(scores.unread_state)
        failed += [fit.failed, _check_range(estimate.value, possible)]
        unseen = THRESHOLDS.unseen_samples / (samples + THRESHOLDS.unseen_samples)
        down, up = np.fmax(unseen, missing).tolist()
        estimate = replace(
            estimate,
            margin=fit.margin + unsupported_margin,
            least_below=down * (estimate.value - low),
            least_above=up * (high - estimate.value),
            unknown_below=fit.below,
            unknown_above=fit.above,
        )
        is_near = samples >= THRESHOLDS.near_logger_share * effective_size(episodes.mass)
        reasons = tuple(dict.fromkeys(filter(None, failed)))
        return CheckedEstimate(estimator, estimate, possible, reasons, is_near and bool(estimator.corrects))

    def _model_errors(self, scores: Scores, logged: CheckedEstimate) -> dict[str, ModelError]:
        """The error of the model behind each field of the scores.

        The dynamics are tested on the logger, whose value is known. If they pass, they bound the values too.
        """
        value, simulation = scores.value_fit, scores.simulation_fit
        if scores.replayed is not None:
            replay = scores.replay_fit
            replayed = self.bootstrap(stats.simulated_mean(scores.episodes, scores.replayed))
            gap = replace(replayed, margin=replay.margin) - logged.estimate
            lower, upper = np.nan_to_num(gap.interval())
            simulation = replace(simulation, margin=simulation.margin + max(lower, -upper, 0))
            if self.settings.trusts("extrapolation"):
                simulation = replace(simulation, below=0, above=0)
            elif not simulation.failed:
                if (scores.unknown or 0) > THRESHOLDS.max_unknown_share:
                    strays = "of the policy's simulated episodes soon come to steps unlike the log's"
                    failed = FailedCheck("unknown_steps", f"{scores.unknown:.0%} {strays}")
                    simulation = replace(simulation, failed=failed)
                if replay.below + replay.above <= THRESHOLDS.max_replay_width * np.ptp(logged.possible):
                    value = replace(simulation, margin=value.margin, failed=value.failed or simulation.failed)
            below, above = hidden_causes(scores, self.bootstrap)
            simulation = replace(simulation, below=simulation.below + below, above=simulation.above + above)
        if scores.marginal and scores.marginal.hides_state and not self.settings.trusts("extrapolation"):
            value, simulation = (
                replace(each, failed=each.failed or _HIDDEN_STATE) for each in (value, simulation)
            )
        return {"v_target": value, "simulated": simulation, "reward_target": scores.reward_fit}


def _needs_whole_state(estimator: Estimator, scores: Scores) -> bool:
    """Only weights from true probabilities correct a model that lacks some features. Marginal ones do not.

    Nor do any where those features may hide that the logger never takes an action.
    """
    episodes = scores.episodes
    is_marginal = estimator.rests_on == "states" and not episodes.is_one_step
    needs_logger = estimator.is_weighted and (episodes.is_fitted or episodes.has_fitted_support)
    return estimator.rests_on == "model" or is_marginal or needs_logger


def _cross_checked(checked: Estimates, overlap: Overlap) -> Estimates:
    """A model fails if a doubly robust headline contradicts it. The others' intervals reach one another."""
    ranked = {name: each for name, each in checked.items() if each.estimator.headline_rank is not None}
    has_weights = overlap.episode_weights and overlap.episode_weights.effective_units >= THRESHOLDS.min_units
    corrected = [each for each in ranked.values() if has_weights and each.estimator.corrects]
    trusted = {}
    for name, each in ranked.items():
        if each.estimator.rests_on != "model" or each.failed:
            continue
        gaps = ((other.estimate - each.estimate).interval() for other in corrected)
        if any(max(lower, -upper) > _ROUNDING * np.ptp(each.possible) for lower, upper in gaps):
            failed = FailedCheck("contradicted", "the episodes that follow the policy contradict it")
            checked[name] = replace(each, failed=(failed,))
        else:
            trusted[name] = each.estimate.value
    values = trusted.values()
    return checked | {name: _reaching(checked[name], min(values), max(values)) for name in trusted}


def _no_surer_than_the_weights(checked: Estimates, overlap: Overlap) -> Estimates:
    """One-step logs: where few rows follow the policy, each model's interval covers the doubly robust one.

    A policy and a reward model can memorise the same lucky rewards, and only those rows would show it.
    """
    checks = [
        each
        for each in checked.values()
        if each.estimator.corrects and each.estimator.headline_rank is not None
    ]
    if not (checks and overlap.episode_weights and overlap.episode_weights.check_size()):
        return checked
    ends = checks[0].interval()
    low, high = ends if np.isfinite(ends).all() else checks[0].possible
    models = [name for name, each in checked.items() if each.estimator.rests_on == "model"]
    return checked | {name: _reaching(checked[name], low, high) for name in models}


def _reaching(checked: CheckedEstimate, low: float, high: float) -> CheckedEstimate:
    """The estimate with an interval that covers `low` and `high`."""
    own = checked.estimate
    below, above = max(own.least_below, own.value - low), max(own.least_above, high - own.value)
    return replace(checked, estimate=replace(own, least_below=below, least_above=above))


def _outcome_range(scores: Scores, per_step: bool) -> tuple[float, float]:
    """The lowest and the highest outcome of one sample, as far as the log shows."""
    if per_step:
        return scores.reward_range
    returns = scores.returns(scores.rest_logged)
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


def _check_range(value: float, possible: tuple[float, float]) -> FailedCheck | None:
    low, high = possible
    if not np.isfinite(value):
        why = "it has no value, because the weights are all 0 or too large for a number"
        return FailedCheck("no_value", why)
    if not low <= value <= high:
        why = f"it lies outside {low:.4g} to {high:.4g}, the range that the logged rewards allow"
        return FailedCheck("out_of_range", why)
    return None
