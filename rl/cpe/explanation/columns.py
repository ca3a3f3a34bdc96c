"""One feature of the first states in bins, and the conditions that can split it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array
from scipy.special import comb

from timeloom.pipeline.formats.feature import Feature
from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.policies.frames import logged_values
from timeloom.rl.report.schema import Condition

_BINS = 250
_LONGEST_LIST = 12
_ORDERING_ACTIONS = 3
_PRIOR_EPISODES = 10
"""A value's mean is shrunk by so many average episodes, so that no list is filled with rare lucky ones."""
_ROUNDER_DIGITS = 4
_ROUND_BONUS = 0.005
"""A split scores so much more for each digit that its threshold saves."""
_LIST_PENALTY = 0.01
"""And so much less for each value that it lists."""


@dataclass(frozen=True)
class Splits:
    """The conditions on one feature that are tried in one node."""

    feature: str
    sums: Floats
    """[splits, terms] Over the episodes that meet each."""
    preference: Floats
    """[splits] A factor near 1, which favours those that read well."""
    luck: Floats
    """[splits] What a chi-square gains by chance from the choice of so many values."""
    cuts: Floats
    lists: list[list[str | float]]

    def condition(self, place: int) -> Condition:
        """There is each cut and then each list, first without the missing values and then with them."""
        or_missing, place = divmod(place, len(self.cuts) + len(self.lists))
        operator: Literal["<=", "in"] = "<=" if place < len(self.cuts) else "in"
        values = [float(self.cuts[place])] if operator == "<=" else self.lists[place - len(self.cuts)]
        return Condition(feature=self.feature, operator=operator, values=values, or_missing=bool(or_missing))


class Column:
    """Numbers are cut at round thresholds. Text, flags and codes are split by their values."""

    def __init__(self, feature: Feature, stored: NDArray[np.float32]) -> None:
        self.feature, self._labels = feature, list[str | float]()
        self._cuts = self._saved_digits = np.zeros(0)
        is_known = ~np.isnan(stored)
        distinct, counts = np.unique(stored[is_known], return_counts=True)
        if feature.categories:  # The most frequent ones, and a bin for all others.
            edges = np.sort(distinct[np.argsort(-counts, kind="stable")[:_BINS]])
            bins = np.where(np.isin(stored, edges), np.searchsorted(edges, stored), len(edges))
            self._labels = logged_values(feature, edges).tolist()
        else:
            if len(distinct) > _BINS:
                ranks = np.linspace(1, is_known.sum(), _BINS)
                distinct = np.unique(distinct[np.searchsorted(counts.cumsum(), ranks)])
            elif feature.type == "enum" or len(distinct) == 2:
                self._labels = logged_values(feature, distinct).tolist()
            values = logged_values(feature, distinct)
            cuts, digits = _roundest(values[:-1], values[1:])
            bins = np.searchsorted((cuts - feature.offset).astype(np.float32), stored)
            if len(distinct) > 2:
                self._cuts, self._saved_digits = cuts, digits
        self._bins = np.where(is_known, bins, _BINS + 1).astype(np.uint8)

    def splits(self, episodes: Ints, terms: Floats, actions: slice) -> Splits:
        """Of these `episodes`. Their `terms` begin with mass and mass * gain, and hold mass * `actions`."""
        count = len(episodes)
        one_hot = csc_array((np.ones(count), self._bins[episodes], np.arange(count + 1)), (_BINS + 2, count))
        by_bin = one_hot @ terms
        present = np.flatnonzero(by_bin[: len(self._labels), 0])
        lists = [[], *([at] for at in present)]
        if self.feature.categories and len(present) > 3:
            # The best lists are runs in the order of a mean: the gain's, or that of an action that varies.
            mass, lengths = by_bin[present, 0], range(2, min(_LONGEST_LIST, len(present) - 2) + 1)
            gains, chosen = by_bin[present, 1] / mass, by_bin[present, actions] / mass[:, None]
            varying = np.argsort(-mass @ np.square(chosen - np.average(chosen, 0, mass)))[:_ORDERING_ACTIONS]
            prior = _PRIOR_EPISODES * terms[:, 0].mean()
            for means in (gains, *chosen.T[varying]):
                shrunk = (means - np.average(means, weights=mass)) * mass / (mass + prior)
                order = present[np.argsort(shrunk, kind="stable")].tolist()
                lists += [sorted(ends[:length]) for ends in (order, order[::-1]) for length in lengths]
        sums = np.vstack([by_bin[: len(self._cuts)].cumsum(0), *(by_bin[each].sum(0) for each in lists)])
        lengths_of_lists = np.array([len(each) for each in lists])
        preference = 1 + np.append(_ROUND_BONUS * self._saved_digits, -_LIST_PENALTY * lengths_of_lists)
        ways = comb(len(present), lengths_of_lists) / max(len(present), 1)
        luck = np.append(np.zeros(len(self._cuts)), 2 * np.log(ways.clip(min=1)))
        if by_bin[-1, 0]:
            luck = np.tile(luck, 2)
            sums = np.vstack([sums, sums + by_bin[-1]])
            preference = np.append(preference, preference - _LIST_PENALTY * np.any(by_bin[:-1, 0]))
        labels = [[self._labels[at] for at in each] for each in lists]
        return Splits(self.feature.name, sums, preference, luck, self._cuts, labels)


def _roundest(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The number with the fewest digits from each `low` to just below its `high`, and the digits saved."""
    found, saved = low.copy(), np.zeros(len(low))
    with np.errstate(all="ignore"):
        finest = np.floor(np.log10(high - low))
        for digits in range(_ROUNDER_DIGITS + 1):
            # A power of ten below 1 is not exact, and its inverse is.
            up, down = 10 ** np.maximum(finest + digits, 0), 10 ** np.maximum(-finest - digits, 0)
            rounded = np.ceil(np.round(low / up * down, 6)) * up / down
            fits = (low <= rounded) & (rounded < high)
            found[fits], saved[fits] = rounded[fits], digits
    return found, saved
