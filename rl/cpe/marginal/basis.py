"""The functions of the state and the time that marginal weights balance.

A value model's error is taken to be a sum of them. Each is a hat function, or a product of such and scores
within -1 and 1, times a prior scale, so that a coefficient of 1 is a large error.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.data.episodes import Episodes

Columns = NDArray[np.float32]

_FINE = (0, 0.02, 0.16, 0.5, 0.84, 0.98, 1)
"""Knots in the tails show when a policy leads where the log is thin."""
_COARSE = (0, 0.5, 1)
_LEVEL = (0, 0.3, 0.7, 0.95, 1)
_FEW_VALUES = 8
_STAGES = (0, 0.45, 0.8, 1)
_TIMES = 24
_KNOT_ROWS = 100_000


@dataclass(frozen=True)
class Hats:
    """Piecewise linear functions, each 1 at its own knot and 0 at the others."""

    knots: Floats

    @classmethod
    def at_quantiles(cls, values: Floats | Columns, shares: tuple[float, ...]) -> "Hats":
        distinct = np.unique(values)
        is_few = len(distinct) <= (_FEW_VALUES if shares == _FINE else len(shares))
        return cls(np.asarray(distinct if is_few else np.unique(np.quantile(values, shares)), np.float64))

    def __call__(self, values: Floats | Columns) -> Columns:
        place = np.interp(values, self.knots, np.arange(len(self.knots))).astype(np.float32)
        return np.asarray(
            (1 - np.abs(place[:, None] - np.arange(len(self.knots), dtype=np.float32))).clip(min=0)
        )


class TimeBasis:
    """Functions of the time alone. Called on a slice of the rows, it gives [rows, functions]."""

    def __init__(self, episodes: Episodes) -> None:
        self._elapsed, self._some = episodes.elapsed, slice(None, None, 1 + episodes.rows // _KNOT_ROWS)
        self._times = self._time_hats(np.linspace(0, 1, _TIMES))
        self.time_functions = len(self._times.knots)

    def __call__(self, rows: slice) -> Columns:
        return THRESHOLDS.time_scale * self._times(self._elapsed[rows])

    def _time_hats(self, shares: ArrayLike) -> Hats:
        ticks = np.unique(self._elapsed[self._some])
        return Hats(np.unique(np.quantile(ticks, np.asarray(shares, np.float64), method="nearest")))


class Basis(TimeBasis):
    """Those of the time, and then functions of the state, each for a few stages of the episode."""

    def __init__(
        self,
        episodes: Episodes,
        level: Floats,
        scores: Floats | Columns,
        responding: Columns,
        is_staged: bool = True,
    ) -> None:
        """`level` is the logger's value per step, and `scores` say where and how the policy departs from it.

        `responding` holds what actions change, the most important first.
        """
        super().__init__(episodes)
        self._responding, some = responding, self._some
        self._level = (2 * rankdata(level) / len(level) - 1).astype(np.float32)
        self._scores = (scores / np.abs(scores).max(0, initial=1e-30)).astype(np.float32)
        self._stages = self._time_hats(_STAGES if is_staged else [0])
        self._levels = Hats.at_quantiles(self._level[some], _LEVEL)
        columns = responding[some].T
        self._fine = [Hats.at_quantiles(each, _FINE) for each in columns[: THRESHOLDS.fine_features]]
        self._coarse = [Hats.at_quantiles(each, _COARSE) for each in columns[: THRESHOLDS.coarse_features]]

    def __call__(self, rows: slice) -> Columns:
        level, scores, responding = self._level[rows, None], self._scores[rows], self._responding[rows]
        parts = [self._levels(level[:, 0]), scores, level * scores[:, :2]]
        scale, kinds = THRESHOLDS.product_scale, np.hstack([level, scores[:, :2], level * scores[:, :1]])
        for place, coarse in enumerate(self._coarse):
            values, is_fine = responding[:, place], place < THRESHOLDS.fine_features
            parts.append(self._fine[place](values) if is_fine else coarse(values))
            if is_fine:
                parts.append(scale * _products(coarse(values), kinds))
            else:
                parts.append(scale * level * values[:, None])
        parts.append(scale * _products(responding[:, 1:2], responding[:, 2:4]))
        staged = _products(np.hstack(parts), self._stages(self._elapsed[rows]))
        rest = scale * responding[:, THRESHOLDS.coarse_features :]
        return np.hstack([super().__call__(rows), staged, rest])


def _products(left: Columns, right: Columns) -> Columns:
    return (left[:, :, None] * right[:, None]).reshape(len(left), left.shape[1] * right.shape[1])
