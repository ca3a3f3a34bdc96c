"""Prices at which first-order totals keep given levels. It takes milliseconds, on a sample of the rows."""

from collections.abc import Sequence

import numpy as np

from timeloom.rl.boosting.bins import Floats
from timeloom.rl.training.budgets.costs import PricedRows
from timeloom.rl.training.budgets.limits import Limit

_MOST_ROWS, _MOST_CHOICES = 20_000, 120_000
_LOWEST, _HIGHEST = 0.02, 1e3
"""The range of a price that is searched in equal ratios, over that at which a cost weighs as the reward."""
_PRECEDENCE = 10.0
"""How much higher a limit's price may go than the next one's."""
_STEPS, _FINEST = 120, 2e-3
"""A finer step could end on a tie between choices, which another runtime would round the other way."""


class PriceSolver:
    """Each limit has a multiplier of 0 or more. A cost's price sums its limits', with their sides."""

    def __init__(self, rows: PricedRows, limits: Sequence[Limit]) -> None:
        count, choices = rows.allowed.shape
        size = min(_MOST_ROWS, _MOST_CHOICES // choices + 1)
        counting = np.flatnonzero(rows.weight.numpy())
        self._rows = rows.sample(np.random.default_rng(count).permutation(counting)[:size])
        self._cost = np.array([each.cost for each in limits])
        self._side = np.array([each.side for each in limits])
        reward, *costs = self._rows.spreads()
        reward = max(reward, 1e-3 * rows.algorithm.reward_scale)
        self._unit = _LOWEST * reward / np.array([each or 1.0 for each in costs])[self._cost]
        self._top = np.arcsinh(_HIGHEST / _LOWEST * _PRECEDENCE ** np.arange(len(limits))[::-1].clip(max=3))

    @property
    def highest(self) -> Floats:
        """[limits] Multipliers at which the reward no longer counts."""
        return np.asarray(self._unit * np.sinh(self._top))

    def prices(self, multipliers: Floats) -> Floats:
        return np.asarray(np.bincount(self._cost, self._side * multipliers), np.float64)

    def levels(self, multipliers: Floats) -> Floats:
        """[limits] Each one's first-order total, times its side."""
        return self._totals(multipliers)[1]

    def reward(self, multipliers: Floats) -> float:
        """The reward's first-order total."""
        return self._totals(multipliers)[0]

    def solve(self, targets: Floats, fixed: Floats | None = None) -> Floats:
        """The multipliers with the most reward at `levels` within the `targets`, or those that come nearest.

        Where targets conflict, the earlier wins. Multipliers that are not NaN in `fixed` stay as they are.
        This is dual ascent with the steps of Rprop (Riedmiller and Braun 1993), which need only signs.
        """
        fixed = np.full(len(targets), np.nan) if fixed is None else fixed
        is_free, found = np.isnan(fixed), []
        place, step, last = np.zeros(len(targets)), np.full(len(targets), 0.5), np.zeros(len(targets))
        for _ in range(_STEPS):
            multipliers = np.where(is_free, self._unit * np.sinh(place), fixed)
            reward, levels = self._totals(multipliers)
            excess = np.where(is_free, levels - targets, 0).clip(min=0)
            found.append(((*excess, -reward), multipliers))
            sign = np.where(excess > 0, 1.0 * (place < self._top), -1.0 * (place > 0))
            step = (step * np.select([sign * last > 0, sign * last < 0], [1.2, 0.5], 1)).clip(max=1)
            if not (np.abs(sign) * step > _FINEST).any():
                break
            place, last = (place + sign * step.clip(min=_FINEST)).clip(0, self._top), sign
        return min(found, key=lambda each: each[0])[1]

    def _totals(self, multipliers: Floats) -> tuple[float, Floats]:
        totals = self._rows.totals(self._rows.policy(self.prices(multipliers)))
        return float(totals[0]), self._side * totals[1 + self._cost]
