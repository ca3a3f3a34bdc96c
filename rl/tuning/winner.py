"""Which trial to keep: the default, unless another beats it by more than luck among so many explains."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from scipy.special import stdtrit
from scipy.stats import median_abs_deviation

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.inference.bootstrap import student_factor
from timeloom.rl.tuning.records import DEFAULT, Difference, Trial
from timeloom.rl.tuning.scoring import Score

_FINALISTS, _FEWEST_FOR_A_PRIOR = 5, 5


def finalists(trials: Iterable[Trial]) -> list[Trial]:
    """The complete trials with the best scores, other than the default. Earlier ones win ties."""
    complete = [each for each in trials if each.state == "complete" and each.number != DEFAULT]
    return sorted(complete, key=lambda each: (each.standing, -each.number), reverse=True)[:_FINALISTS]


def difference(own: Score, default: Score, rivals: int) -> Difference | None:
    """The paired difference. The chance that any of `rivals` equal policies has a `lower` above 0 is 5%.

    That is Bonferroni's bound, and never narrower than a 95% interval. What the log does not show counts
    against a trial as far as it leans on more of that than the default does.
    """
    if own.estimate is None or default.estimate is None:
        return None
    paired = replace(own.estimate - default.estimate, unknown_below=0.0, unknown_above=0.0)
    tail = min(THRESHOLDS.interval_tail, 2 * THRESHOLDS.interval_tail / rivals)
    widening = stdtrit(paired.groups - 1, 1 - tail) / student_factor(paired.groups)
    below, above = (widening * abs(end - paired.value) for end in paired.interval())
    below += max(0.0, own.estimate.unknown_below - default.estimate.unknown_below)
    above += max(0.0, own.estimate.unknown_above - default.estimate.unknown_above)
    if not math.isfinite(paired.value + below + above):
        return None
    return Difference(value=paired.value, lower=paired.value - below, upper=paired.value + above)


def outlasts_shrinking(own: Score, default: Score, spread: float) -> bool:
    """Whether a trial is still expected to be better once its lead is shrunk for luck.

    The prior is normal, with the `spread` of the trials' scores less their noise, and centred one such spread
    below the default. A posterior mean needs no further allowance for being the best of many.
    """
    if not (plain := difference(own, default, 1)) or not own.estimate or not default.estimate:
        return False
    unknown = max(0.0, own.estimate.unknown_below - default.estimate.unknown_below)
    lead = plain.value - unknown
    noise = ((lead - plain.lower) / student_factor(own.estimate.groups)) ** 2
    prior = max(0.0, spread**2 - noise)
    return prior * lead - noise * math.sqrt(prior) > (prior + noise) * default.resolution


def choose(
    trials: Sequence[Trial], contenders: Sequence[Trial], score: Callable[[Trial], Score]
) -> tuple[int, str, dict[int, Difference | None]]:
    """The winner's number, why as a sentence, and each contender's difference from the default."""
    if trials[DEFAULT].state != "complete":
        why = "failed" if trials[DEFAULT].state == "failed" else "misses a limit"
        return contenders[0].number, f"The default {why}, so the trial with the best score is kept.", {}
    if not contenders:
        return DEFAULT, "No other trial is left to compare it with.", {}
    rivals, default = sum(each.state != "failed" for each in trials) - 1, score(trials[DEFAULT])
    scores = {each.number: score(each) for each in contenders}
    found = {number: difference(each, default, rivals) for number, each in scores.items()}
    luck = f", allowing for the luck of the best among {rivals:,}" if rivals > 1 else ""
    for number, each in found.items():
        if each and each.lower > default.resolution:
            return number, f"It beats the default on the select split{luck}.", found
    # Importance weights are too noisy for this, and on such logs the default was validated on all of train.
    known = [each.score for each in trials if each.state == "complete" and each.score is not None]
    if default.by_rollouts and len(known) >= _FEWEST_FOR_A_PRIOR:
        spread = float(median_abs_deviation(known, scale="normal"))
        for number, own in scores.items():
            if outlasts_shrinking(own, default, spread):
                return number, "Its rollouts beat the default's, also once shrunk for luck.", found
    if not any(found.values()):
        return DEFAULT, "The select split cannot estimate how the trials differ from it.", found
    return DEFAULT, f"No trial clearly beats it on the select split{luck}.", found
