"""A policy's scores on some of the held-out episodes, as if the log held no others."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from timeloom.rl.cpe.data.discounting import Bools
from timeloom.rl.cpe.data.episodes import ModelError, Scores
from timeloom.rl.cpe.scoring.policy_scores import ScoredPolicy


def scores_within(scored: ScoredPolicy, chosen: Bools) -> Scores:
    """Of the reward, in the `chosen` episodes.

    Marginal weights are balanced anew. Those of the whole log lead to the policy's states from all first
    states together, so on a subset the estimate would be right only if the value model is.
    """
    whole, episodes = scored.reward, scored.reward.episodes
    rows = np.repeat(chosen, episodes.lengths)

    def arrays(record: Any) -> dict[str, Any]:
        values = {each.name: getattr(record, each.name) for each in fields(record)}
        found = {name: each for name, each in values.items() if isinstance(each, np.ndarray)}
        return {name: each[rows if len(each) == len(rows) else chosen] for name, each in found.items()}

    def widened(fit: ModelError) -> ModelError:
        """A model has learned of these episodes from only their share of the rows."""
        return replace(fit, margin=fit.margin / float(np.sqrt(chosen.mean())))

    lengths, unit = episodes.lengths[chosen], np.unique(episodes.unit[chosen], return_inverse=True)[1]
    scores = replace(
        whole,
        **arrays(whole),
        episodes=replace(replace(episodes, **arrays(episodes)), first=lengths.cumsum() - lengths, unit=unit),
        value_fit=widened(whole.value_fit),
        logged_fit=widened(whole.logged_fit),
        marginal=None,
        logged_marginal=None,
        other_rewards=whole.reward_range,
    )
    if not scored.marginal:
        return scores
    return scored.marginal.with_marginal(
        scores, 0, {name: each[rows] for name, each in scored.described.items()}
    )
