"""When a change in a feature counts as drift.

Chance must not explain it, which decides in a small log, and it must be large enough to matter, which decides
in a large one. Chance is shared among all tests by Bonferroni's rule.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtri

from timeloom.rl.cpe.data.discounting import Bools, Floats
from timeloom.rl.monitoring.schema import Bin, DriftKind
from timeloom.rl.monitoring.shares import FOLD, Change

SHOWN_BINS = 6

_NOVEL_SHARE, _PILED_SHARE = 0.05, 0.25
"""No policy is excused for so many rows where training had none, or where it had under a tenth as many."""


@dataclass(frozen=True)
class Limits:
    alpha: float
    """The chance of a false alarm that one feature may take."""
    min_drift: float


@dataclass(frozen=True)
class Shift:
    kind: DriftKind
    size: float
    message: str
    may_be_policy: bool = False
    """The values are of a kind that training had, so acting otherwise could lead to them."""
    bins: list[Bin] = field(default_factory=list)

    def precedence(self) -> tuple[bool, bool]:
        """Of several findings on one feature, the lowest is reported."""
        return self.may_be_policy, self.kind != "unit"


def percent(share: float) -> str:
    return f"{share:.0%}" if share == 0 or 0.095 <= share <= 0.99 or share == 1 else f"{100 * share:.3g}%"


def beyond_chance(change: Change, alpha: float, tests: int | None = None) -> Bools:
    return np.asarray(change.deviance > chdtri(1, alpha / (tests or len(change.deviance))))


def rose(before: Floats, now: Floats, least: float) -> Bools:
    return np.asarray((now >= FOLD * before) & (now - before >= least))


def large_enough(change: Change, least: float) -> Bools:
    """Values that become `FOLD` times as common or as rare need that much less."""
    before, now = change.before, change.now
    is_large = np.abs(now - before) >= least
    for old, new in ((before, now), (now, before), (1 - before, 1 - now), (1 - now, 1 - before)):
        is_large |= rose(old, new, least / FOLD)
    return np.asarray(is_large)


def is_novel(change: Change, is_clear: Bools) -> bool:
    """Whether many rows lie where training had next to none."""
    sides = ((change.before, change.now), (1 - change.before, 1 - change.now))
    novel = (((old == 0) & (new >= _NOVEL_SHARE)) | rose(old, new, _PILED_SHARE) for old, new in sides)
    return any((each & is_clear).any() for each in novel)
