"""Which searches for prices are made: with or without a guardrail's margin, and with or without chance."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from timeloom.rl.boosting.bins import Floats
from timeloom.rl.models.budget import KeptLimit
from timeloom.rl.settings import PolicySettings
from timeloom.rl.training.budgets.limits import Limit, Measured, Reading
from timeloom.rl.training.budgets.search import Point, Search
from timeloom.rl.training.budgets.trials import REWARD, Trials

_WIDEST_GAP = 0.05
"""The share of a cost by which prices alone may miss its limit."""
_TEMPERATURE = 0.04
"""Of the softmax that breaks ties, as a share of how much the choices' effects differ."""


@dataclass(frozen=True)
class Solution:
    search: Search
    point: Point
    kept: list[KeptLimit]
    policy: PolicySettings
    reward: float
    """Its first-order total."""

    @property
    def prices(self) -> Floats:
        return self.search.solver.prices(self.point.multipliers)

    def beats(self, other: "Solution") -> bool:
        return self.point.is_within and (not other.point.is_within or self.reward > other.reward)


def solve(trials: Trials, limits: list[Limit], advance: Callable[[int], None]) -> Solution:
    """A guardrail's margin is given up where it would leave a policy that is worse than the logger."""
    found = _untied(trials, limits, advance)
    if found.point.is_within and any(each.provable for each in found.kept) and needless_loss(trials, found):
        unproved = _untied(trials, [replace(each, proves=False) for each in limits], advance)
        found = unproved if unproved.beats(found) else found
    trials.set_policy(found.policy)
    return found


def needless_loss(trials: Trials, found: Solution) -> Reading | None:
    """The reward, if the prices make it less than that of a logger which keeps all the limits itself."""
    pairs = zip(found.search.limits, found.point.readings, strict=True)
    excesses = (
        replace(a, margin_factor=0).excess(Reading(b.logged, Measured(0), b.logged)) for a, b in pairs
    )
    if not found.point.multipliers.any() or max(excesses) > 0:
        return None
    (reward,) = trials(found.prices, [REWARD])
    return reward if reward.difference.value < 0 else None


def _untied(trials: Trials, limits: list[Limit], advance: Callable[[int], None]) -> Solution:
    """A price moves all users with equal effects at once. A sharp softmax can then serve a part of them."""
    found = _searched(trials, limits, advance)
    if found.policy.kind == "greedy" and (gap := found.search.gap(found.point)) > _WIDEST_GAP:
        scale = trials.rows.algorithm.reward_scale
        spread = np.clip(trials.rows.spreads()[REWARD], 1e-3 * scale, scale)
        sharp = {"kind": "softmax", "temperature": float(f"{_TEMPERATURE * spread:.2g}")}
        trials.set_policy(found.policy.model_copy(update=sharp))
        if found.search.gap(found.point) < gap / 2:
            mixed = _searched(trials, limits, advance)
            found = mixed if mixed.beats(found) else found
    trials.set_policy(found.policy)
    return found


def _searched(trials: Trials, limits: list[Limit], advance: Callable[[int], None]) -> Solution:
    """A limit that no policy would pass as a guardrail is kept by the estimate's own margin alone."""
    provable: dict[int, float | str] = {}
    while True:
        point = (search := Search(trials, limits, advance)).run()
        nearest = {
            place: limits[place].nearest(point.readings[place], float(point.slack[place]))
            for place in np.flatnonzero(point.excess > 0).tolist()
        }
        given_up = [at for at in nearest if limits[at].proves and point.readings[at].reported]
        if not given_up:
            break
        provable |= {place: nearest[place] for place in given_up}
        limits = [replace(each, proves=each.proves and at not in given_up) for at, each in enumerate(limits)]
    kept = []
    for place, (limit, reading) in enumerate(zip(limits, point.readings, strict=True)):
        if not limit.proves and reading.reported and not limit.is_provable(reading):
            provable.setdefault(
                place, replace(limit, proves=True).nearest(reading, float(point.slack[place]))
            )
        kept.append(
            KeptLimit(
                metric=limit.metric,
                rule=limit.rule,
                limit=limit.limit,
                met=place not in nearest,
                value=reading.own.value,
                logged=reading.logged.value,
                margin=limit.margin(reading),
                price=point.multipliers[place],
                provable=limit.is_provable(reading),
                nearest=(provable | nearest).get(place),
            )
        )
    return Solution(search, point, kept, trials.policy, search.solver.reward(point.multipliers))
