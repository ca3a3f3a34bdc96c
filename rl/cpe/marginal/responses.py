"""What past actions change: the features that respond to them, and any state that the features leave out.

Both tests use an action's innovation: the logged action less what the logger was expected to do. It is random
given all that came before, so whatever it predicts, it caused.
"""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from scipy.special import ndtri

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.marginal.logger_values import LoggedSteps
from timeloom.rl.cpe.marginal.regression import Inputs, fit_trees
from timeloom.rl.cpe.marginal.sequences import following, is_complete, mean_of_earlier, z_scores

_HISTORY_DECAYS = (0.5, 0.8, 0.95)
"""Past actions are summarised over about 2, 5 and 20 steps, and counted over the whole episode."""

_MAIN_ENTRIES = 2
_RANK_ROWS, _RANK_KNOTS = 30_000, 33
_MISSING_RANK = -0.25
_MOST_CAUSES, _MOST_RESPONDING = 8, 48
_LEAST_SURPRISE = 0.2


def main_entries(actions: Inputs) -> Ints:
    """The entries of the action vector that vary most. Of a one-hot vector, one tells nothing new."""
    return np.argsort(-actions.var(0), kind="stable")[: min(_MAIN_ENTRIES, max(1, actions.shape[1] - 1))]


def innovations(steps: LoggedSteps, seed: int) -> Floats:
    """[rows, action entries] Trees predict the main entries, and those predictions the others."""
    fitted = steps.fit_each(steps.states, steps.actions[:, main_entries(steps.actions)], seed)
    expected = np.column_stack([np.ones(steps.episodes.rows), *(each(steps.states) for each in fitted)])
    return np.asarray(steps.actions - expected @ np.linalg.lstsq(expected, steps.actions)[0])


@dataclass(frozen=True)
class Ranks:
    """Some raw features, each on a scale of 0 to 1 by its quantiles. Missing values lie below 0."""

    columns: Ints
    knots: tuple[Floats, ...]

    @classmethod
    def of(cls, raw: Inputs) -> "Ranks":
        some = raw[:: 1 + len(raw) // _RANK_ROWS].T
        present = (each[np.isfinite(each)] for each in some)
        shares = np.linspace(0, 1, _RANK_KNOTS)
        knots = (
            np.unique(np.quantile(x, shares, method="nearest")) if len(x) else np.zeros(1) for x in present
        )
        return cls(np.arange(raw.shape[1]), tuple(knots))

    def __call__(self, raw: Inputs) -> Inputs:
        found = np.empty((len(raw), len(self.columns)), np.float32, "F")
        for place, (column, knots) in enumerate(zip(self.columns, self.knots, strict=True)):
            values = raw[:, column]
            ranks = np.interp(values, knots, np.linspace(0, 1, len(knots)))
            found[:, place] = np.where(np.isfinite(values), ranks, _MISSING_RANK)
        return found

    def take(self, places: Ints) -> "Ranks":
        return replace(self, columns=self.columns[places], knots=tuple(self.knots[at] for at in places))


def responding_features(episodes: Episodes, raw: Inputs, innovations: Floats) -> Ranks:
    """The features whose change from one step to the next follows the last action, or the last few."""
    ranks = Ranks.of(raw)
    changes = ranks(raw)
    changes = following(episodes, changes) - changes
    changes[episodes.last] = 0
    innovations = innovations[:, np.argsort(-innovations.var(0))[:_MOST_CAUSES]]
    causes = np.hstack([innovations, mean_of_earlier(episodes, innovations, _HISTORY_DECAYS[1])])
    evidence = np.abs([z_scores(episodes, cause[:, None] * changes) for cause in causes.T.astype(np.float32)])
    evidence = evidence.max(0)
    order = np.argsort(-evidence, kind="stable")[:_MOST_RESPONDING]
    return ranks.take(
        order[evidence[order] > _critical(changes.shape[1] * causes.shape[1], THRESHOLDS.response_alpha)]
    )


def surprising_moves(steps: LoggedSteps, ranks: Inputs, seed: int) -> Floats:
    """[rows, columns] What the state and the action leave unexplained of the next `ranks`, and of the end.

    A little noise is added, so that a small misfit of a move that has none does not count as a finding.
    """
    episodes, inputs = steps.episodes, np.hstack([steps.states, steps.actions])
    ends, goes_on = np.zeros(episodes.rows), np.ones(episodes.rows)
    ends[episodes.last], goes_on[episodes.last] = episodes.terminal, 0
    inputs, found = np.column_stack([inputs, episodes.elapsed.astype(np.float32)]), []
    moves = ((each, goes_on) for each in (following(episodes, ranks) - ranks).T.astype(np.float64))
    for target, known in chain([(ends, 1.0 * is_complete(episodes))], moves):
        sample = steps.sample(inputs, target)
        fitted = fit_trees(replace(sample, weight=sample.weight * known), seed)
        noise = np.random.default_rng(seed).normal(0, _LEAST_SURPRISE * target.std(), len(target))
        found.append(known * (target - fitted(inputs) + noise))
    return np.column_stack(found)


def hides_state(episodes: Episodes, innovations: Floats, errors: Floats) -> bool:
    """The test of the Markov assumption: if the features hold the state, no past action predicts TD errors.

    `errors` is [rows, columns]: the TD errors, times anything that is known before their reward. The test
    also fails if the logger acts on some lasting trait that bears on rewards and is no feature.
    """
    recent = (mean_of_earlier(episodes, innovations, decay) for decay in _HISTORY_DECAYS)
    pasts = chain(recent, [np.column_stack([episodes.running_sum(each) - each for each in innovations.T])])
    found = np.abs([z_scores(episodes, past * each[:, None]) for past in pasts for each in errors.T])
    return bool(found.max() > _critical(found.size, THRESHOLDS.markov_alpha))


def _critical(tests: int, alpha: float) -> float:
    """Bonferroni's two-sided critical value."""
    return float(-ndtri(alpha / 2 / max(tests, 1)))
