"""The search for prices at which every limit holds with its margin, and the frontier around them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from timeloom.rl.boosting.bins import Floats
from timeloom.rl.training.budgets.limits import Limit, Reading
from timeloom.rl.training.budgets.prices import PriceSolver
from timeloom.rl.training.budgets.trials import Trials

ROUNDS, _SWEPT = 8, 4
_SLACK, _LEAST_SLACK = 0.1, 0.002
"""A limit that binds may be left unused by this share of its margin, plus this one of the logged cost."""
_SLOPES = (0.2, 10.0)
"""The range of a total's change, over that of its first-order total."""


@dataclass(frozen=True)
class Point:
    """A policy that was tried. Arrays and lists are [limits]."""

    multipliers: Floats
    levels: Floats
    readings: list[Reading]
    excess: Floats
    slack: Floats

    @property
    def is_within(self) -> bool:
        return bool((self.excess <= 0).all())


class Search:
    """First-order totals propose prices, and a trial shows how far off they were: the secant method."""

    def __init__(self, trials: Trials, limits: list[Limit], advance: Callable[[int], None]) -> None:
        self._trials, self.limits, self._advance = trials, limits, advance
        self.solver = PriceSolver(trials.rows, limits)
        self._units = np.array([trials.unit(each.output) for each in limits])

    def run(self) -> Point:
        """The least restrained policy within the limits. If there is none, the nearest to them."""
        tried, slopes = [self._try(np.zeros(len(self.limits)))], self._units
        for done in range(ROUNDS):
            last = tried[-1]
            if last.is_within and (last.excess >= -last.slack)[last.multipliers > 0].all():
                break
            is_late = done >= ROUNDS // 2 and not any(each.is_within for each in tried)
            aim = last.slack * (2.0 ** (done - ROUNDS // 2 + 1) if is_late else 0.5)
            targets = last.levels - (last.excess + aim) / slopes
            multipliers = self.solver.solve(_bracketed(targets, tried, aim))
            if any(np.array_equal(self.solver.levels(multipliers), each.levels) for each in tried):
                break
            tried.append(new := self._try(multipliers))
            moved, change = new.levels - last.levels, new.excess - last.excess
            is_clear = np.abs(moved * self._units) > last.slack
            secant = (change / np.where(is_clear, moved * self._units, 1)).clip(*_SLOPES) * self._units
            slopes = np.where(is_clear, secant, slopes)
        if not any(each.is_within for each in tried):
            # Margins vary, so the highest price need not be the safest.
            start = min(tried, key=_shortfall)
            unmet = int(np.argmax(start.excess > 0))
            tried += map(self._try, self.sweep(start.multipliers, unmet, _SWEPT))
        return min(tried, key=lambda each: (*_shortfall(each), -self.solver.reward(each.multipliers)))

    def gap(self, point: Point) -> float:
        """By what share of a cost the best prices miss a limit that binds, to first order around a trial."""
        targets = point.levels - point.excess / self._units
        multipliers = self.solver.solve(targets)
        excess = (self.solver.levels(multipliers) - targets) * self._units
        sizes = [max(abs(each.logged.value), abs(each.own.value)) or 1 for each in point.readings]
        return float((np.where(multipliers > 0, np.abs(excess), excess) / sizes).max())

    def sweep(self, multipliers: Floats, limit: int, count: int) -> list[Floats]:
        """So many multipliers that space a limit's cost evenly, from no price on it to the highest."""
        own = np.array([each.cost == self.limits[limit].cost for each in self.limits])
        is_varied, free = np.arange(len(own)) == limit, np.where(own, 0, multipliers)
        ends = [self.solver.levels(each) for each in (free, np.where(is_varied, self.solver.highest, free))]
        fixed = np.where(is_varied, np.nan, free)
        found = [free, *(self.solver.solve(each, fixed) for each in np.linspace(ends[0], ends[1], count)[1:])]
        return list({self.solver.levels(each).tobytes(): each for each in reversed(found)}.values())

    def _try(self, multipliers: Floats) -> Point:
        readings = self._trials(self.solver.prices(multipliers), [each.output for each in self.limits])
        pairs = list(zip(self.limits, readings, strict=True))
        excess = np.array([limit.excess(reading) for limit, reading in pairs])
        slack = np.array([_SLACK * a.margin(b) + _LEAST_SLACK * abs(b.logged.value) for a, b in pairs])
        self._advance(1)
        return Point(multipliers, self.solver.levels(multipliers), readings, excess, slack)


def _bracketed(targets: Floats, tried: list[Point], aim: Floats) -> Floats:
    """For a limit that was both kept and exceeded, the level between the latest two such trials."""
    targets = targets.copy()
    for limit in range(len(targets)):
        latest = {bool(each.excess[limit] > 0): (each.excess[limit], each.levels[limit]) for each in tried}
        if len(latest) == 2 and latest[False][1] < latest[True][1] and latest[False][0] < -aim[limit]:
            excess, levels = np.array([latest[False], latest[True]]).T
            targets[limit] = np.interp(-aim[limit], excess, levels)
    return targets


def _shortfall(point: Point) -> tuple[float, ...]:
    """Earlier limits come first."""
    return tuple(point.excess.clip(min=0))
