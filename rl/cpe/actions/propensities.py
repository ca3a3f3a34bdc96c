"""Importance weights from logged or fitted propensities, and the actions that the logger never takes."""

from dataclasses import replace

import numpy as np

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.actions.kind import ActionKind, Weigher
from timeloom.rl.cpe.data.discounting import Bools, Floats
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.inference.overlap import log_ratios


class PropensityWeigher(Weigher):
    """What the weighers of discrete, parametric and continuous actions share.

    An action with a tiny fitted probability is suspected to be never taken. Rows that do take such actions
    refute that suspicion, in proportion to their importance weights.
    """

    def __init__(self, kind: ActionKind, rarest: float | None) -> None:
        super().__init__(kind.actions)
        self.columns = ["action_probabilities"] * kind.dataset.manifest.has_distributions
        self._rarest = rarest
        self._has_fitted_support = not (kind.actions.names or kind.dataset.manifest.has_distributions)

    def finish(self, episodes: Episodes, found: dict[str, Floats]) -> Episodes:
        episodes = replace(episodes, log_ratio=found["log_ratio"], is_fitted=self._rarest is None)
        if "suspected" not in found:
            return episodes
        return replace(
            episodes,
            has_fitted_support=self._has_fitted_support,
            unsupported=np.maximum(found.get("proven", 0.0), self._credence() * found["suspected"]),
            fitted_ratio=episodes.total(found["fitted_ratio"]) if "fitted_ratio" in found else None,
        )

    def _credence(self) -> float:
        """The share of the suspected probability that the log has not refuted."""
        tally = self.tally
        if not tally["suspected"] or tally["expected takes"] < THRESHOLDS.min_expected_takes:
            return 0.0
        refuted = tally["refuted"] + THRESHOLDS.refutation_stderrs * tally["refuted variance"] ** 0.5
        return max(0.0, 1 - float(refuted / tally["suspected"]))

    def _least(self, uniform: Floats) -> Floats:
        """The fitted probability below which an action is suspect. One as rare as a logged one is not."""
        most = np.inf if self._rarest is None else self._rarest / 2
        return np.minimum(THRESHOLDS.never_share * uniform, most)

    def _compare(
        self,
        batch: Batch,
        logged: Floats,
        fitted: Floats,
        target: Floats,
        least: Floats,
        suspected: Floats,
        was_suspect: Bools,
    ) -> dict[str, Floats]:
        """The columns to keep, from the logged action's probability: as `logged`, `fitted` and `target`.

        `suspected` is the policy's probability of a suspect action; `was_suspect` marks logged ones.
        """
        found = {"suspected": suspected}
        mass = batch.mass.numpy()
        self.tally["suspected"] += (mass * suspected).sum()
        if self._rarest is None:
            self.tally["expected takes"] = np.inf
            return found | {"log_ratio": log_ratios(np.maximum(fitted, least), target)}
        ratios = mass * was_suspect * target / logged
        self.tally["refuted"] += ratios.sum()
        self.tally["refuted variance"] += np.square(ratios).sum()
        self.tally["expected takes"] += suspected.sum() * min(self._rarest, 1)
        return found | {"log_ratio": log_ratios(logged, target), "fitted_ratio": fitted / logged}
