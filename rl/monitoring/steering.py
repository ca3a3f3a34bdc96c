"""Finds the features that a new policy, or a log of shorter episodes, moves without any fault."""

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.loading.decoding import matrix, padded, vector
from timeloom.rl.monitoring.alignment import Alignment

STEERING_COLUMNS = ("next_state", "has_next", "action")

_MOST_ROWS, _LEAST_ROWS = 20_000, 20
_MOST_ACTIONS = 20
_BINS = 20
_ALPHA = 0.01


def steered_features(alignment: Alignment, table: pa.Table) -> list[bool]:
    """For each of the policy's inputs: does its step from one row to the next depend on the action, or drift?

    Steps are in ranks. Each is taken less the mean step from where it starts, so that a feature does not
    count merely because the logger acted on it.
    """
    table = table.take(np.flatnonzero(vector(table, "has_next"))[:_MOST_ROWS])
    if len(table) < _LEAST_ROWS:
        return [False] * len(alignment.inputs)
    actions = _action_terms(alignment, table)
    critical = -ndtri(_ALPHA / 2 / (actions.shape[1] + 1))
    now, following = (alignment.stored_state(table, name) for name in ("state", "next_state"))
    found = []
    for match in alignment.inputs:
        if match.learned.is_list or match.of_candidates:  # A list is mostly of what a user was shown.
            found.append(match.learned.is_list)
            continue
        before, after = _ranks(np.append(match.values(now), match.values(following))).reshape(2, -1)
        step, start = after - before, (before * _BINS).astype(np.int64)
        residual = step - (np.bincount(start, step) / np.bincount(start).clip(min=1))[start]
        sums = np.append(residual @ actions, step.sum())
        variances = np.append(residual**2 @ actions**2, step @ step)
        found.append(bool((np.abs(sums) > critical * np.sqrt(variances) + 1e-9).any()))
    return found


def _ranks(values: Floats) -> Floats:
    """From 0 to 1, with equal ranks for ties. Missing values come last."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(((counts.cumsum() - counts / 2) / len(values))[place])


def _action_terms(alignment: Alignment, table: pa.Table) -> Floats:
    """[rows, terms] with mean 0: flags of the commonest actions, or the ranks of an action's entries."""
    actions = alignment.layout.actions
    if actions.kind == "discrete":
        taken = vector(table, "action")
        terms = (taken[:, None] == np.argsort(-np.bincount(taken))[:_MOST_ACTIONS]).astype(np.float64)
    else:
        if actions.slates:  # By its first item.
            first = padded(table, "action", 1)[0][:, 0, 0]
            vectors = padded(table, "candidates", len(actions.features))[0][np.arange(len(table)), first]
        else:
            vectors = matrix(table, "action", len(actions.features))
        terms = np.column_stack([_ranks(each) for each in vectors.T[:_MOST_ACTIONS]])
    return np.asarray(terms - terms.mean(0))
