"""The estimates that may stand for a part of a report: those that the log itself can correct."""

from timeloom.rl.cpe.data.episodes import Scores
from timeloom.rl.cpe.inference.bootstrap import Bootstrap
from timeloom.rl.cpe.inference.overlap import measure_overlap
from timeloom.rl.cpe.inference.reliability import EstimateChecker, Estimates
from timeloom.rl.cpe.settings import ReportSettings


def weighted_estimates(scores: Scores, settings: ReportSettings) -> Estimates:
    """`logged`, and the estimates by weights that can be a headline. Only `drl`, if that is reliable.

    A model's error is known only on average over the whole log, and for the policy that it was fitted to.
    """
    bootstrap = Bootstrap(scores.episodes, settings.seed)
    check = EstimateChecker(measure_overlap(scores.episodes, bootstrap), bootstrap, settings)
    if (marginal := check.by_marginal_weights(scores)) and not marginal.failed:
        return {"logged": check.logged(scores), marginal.estimator.name: marginal}
    return {
        name: each
        for name, each in check(scores).items()
        if name == "logged" or (each.estimator.is_weighted and each.estimator.headline_rank is not None)
    }
