"""Tests whether a share of rows differs between two logs, where the rows of one unit are not independent.

It is a likelihood-ratio test of two binomials, on effective sample sizes (Rao and Scott). Each size comes
from the intraclass correlation of that very indicator, so a flag that is fixed for a user counts users, and
one that is drawn afresh counts rows.

A few heavy users can leave a small log next to no effective size. So a set that becomes ten times as common
is also tested with one vote for each unit. Lesser changes are not: that share depends on the log's length.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.special import rel_entr

from timeloom.pipeline.storage.artifacts import Record
from timeloom.rl.cpe.data.discounting import Bools, Floats, Ints

FOLD = 10

_DECIMALS = 8
_MORE_VOTERS = 2
"""A later log of more units may be a sample of rows, whose units are the heavy ones. It needs no vote."""


class Shares(Record):
    """The weighted shares of some sets of values, and what their variance depends on."""

    share: tuple[float, ...]
    first_of_pair: tuple[float, ...]
    both_of_pair: tuple[float, ...]
    """Of the pairs of rows within a unit, the shares in which the first row is in the set, and both are."""
    rows: float
    units: float
    """The effective sample size if rows are independent, and if all rows of a unit are alike."""
    vote: tuple[float, ...]
    voters: float
    """The shares if all units weigh the same, and the effective number of those."""

    def padded(self, share: ArrayLike) -> "Shares":
        """With further sets, of which only the `share` is known."""
        more = np.asarray(share, np.float64)
        added = {"share": more, "vote": more, "first_of_pair": more, "both_of_pair": more**2}
        return self.model_copy(update={key: (*getattr(self, key), *added[key].tolist()) for key in added})


class Change(NamedTuple):
    """[sets] The shares in two logs, and the statistic that is chi-squared if only chance parts them."""

    before: Floats
    now: Floats
    deviance: Floats


def count_shares(cell: Ints, sets: Bools, unit: Ints, weight: Floats) -> Shares:
    """Each row has a `cell`, a `unit` and a `weight`. `sets` is [sets, cells]: the cells that each holds."""
    weight, cells, members = weight / weight.sum(), sets.shape[1], sets.astype(np.float64)
    is_paired = np.bincount(unit)[unit] > 1
    pairs = np.zeros((cells, cells))
    if is_paired.any():
        own_cell, own_weight = cell[is_paired], weight[is_paired]
        by_unit = csr_array((own_weight, (unit[is_paired], own_cell)), (unit.max() + 1, cells))
        pairs = (by_unit.T @ by_unit).toarray() - np.diag(np.bincount(own_cell, own_weight**2, cells))
        pairs /= max(pairs.sum(), 1e-300)
    firsts, votes = members @ pairs, unit_votes(unit, weight)
    return Shares(
        share=_stored(members @ np.bincount(cell, weight, cells)),
        first_of_pair=_stored(firsts.sum(1)),
        both_of_pair=_stored((firsts * members).sum(1)),
        rows=effective_size(weight),
        units=effective_size(sums_by(unit, weight)),
        vote=_stored(members @ np.bincount(cell, votes / votes.sum(), cells)),
        voters=effective_size(sums_by(unit, votes)),
    )


def unit_votes(unit: Ints, weight: Floats) -> Floats:
    """[rows] Weights by which a unit counts as one of its rows does."""
    return weight / np.bincount(unit)[unit]


def sums_by(group: Ints, values: Floats, groups: int = 0) -> Floats:
    return np.asarray(np.bincount(group, values, groups), np.float64)


def effective_size(weights: Floats) -> float:
    """Kish's, lowered by the third moment: else one huge unit with a rare value would pass for several."""
    squares = weights * weights
    return float(weights.sum() * squares.sum() / (squares @ weights))


def compare_shares(before: Shares, now: Shares, may_follow_activity: bool = True) -> Change:
    """`may_follow_activity`: a set may hold the heaviest units alone, which a small log can lack."""
    sides = (before, now)
    shares = [np.array(each.share) for each in sides]
    common = np.average(shares, 0, [each.units for each in sides])
    # A log that has few rows in a set cannot show how they cluster, so the other's correlation counts too.
    correlation = np.maximum(*(_correlation(each, common) for each in sides))
    sizes = [1 / ((1 - correlation) / each.rows + correlation / each.units) for each in sides]
    votes = [np.array(each.vote) for each in sides]
    is_gross = (shares[1] >= FOLD * shares[0]) & (votes[1] >= FOLD * votes[0])
    is_gross |= (1 - shares[1] >= FOLD * (1 - shares[0])) & (1 - votes[1] >= FOLD * (1 - votes[0]))
    is_gross &= not may_follow_activity or now.voters <= _MORE_VOTERS * before.voters
    by_votes = _deviance(votes, [np.full(len(common), each.voters) for each in sides])
    return Change(shares[0], shares[1], np.maximum(_deviance(shares, sizes), by_votes * is_gross))


def _deviance(shares: list[Floats], sizes: list[Floats]) -> Floats:
    common = np.average(shares, 0, sizes)
    return binomial_deviance(shares[0], common, sizes[0]) + binomial_deviance(shares[1], common, sizes[1])


def binomial_deviance(share: Floats | float, expected: Floats | float, size: Floats | float) -> Floats:
    expected = np.clip(expected, 1e-15, 1 - 1e-15)
    return np.asarray(2 * size * (rel_entr(share, expected) + rel_entr(1 - share, 1 - expected)))


def _correlation(shares: Shares, mean: Floats) -> Floats:
    """That of two rows of one unit, around the `mean` of both logs. It is 1 if no unit has two rows."""
    if shares.units >= shares.rows * (1 - 1e-9):
        return np.ones(len(mean))
    covariance = np.array(shares.both_of_pair) - 2 * mean * np.array(shares.first_of_pair) + mean**2
    return np.asarray((covariance / (mean * (1 - mean)).clip(min=1e-300)).clip(0, 1))


def _stored(shares: Floats) -> tuple[float, ...]:
    return tuple(shares.clip(0, 1).round(_DECIMALS).tolist())
