"""A constraint's rule, and by how much an estimate and its margin exceed it."""

from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

from timeloom.pipeline.errors import UsageError
from timeloom.rl.limits import RULES, Guardrails, allowed_change


class Measured(NamedTuple):
    value: float
    margin: float = 0.0


@dataclass(frozen=True)
class Reading:
    """One outcome under a policy. Margins are half-widths of 95% intervals."""

    own: Measured
    difference: Measured
    logged: Measured
    reported: "Reading | None" = None
    """What a report on the eval split will estimate, if one can. The margins of `own` and `difference` then
    reach as far as its intervals do 19 times in 20."""
    doubt: str | None = None
    """Why a report would not rely on this estimate."""

    def moved(self, by: float) -> "Reading":
        own, difference = (Measured(each.value + by, each.margin) for each in (self.own, self.difference))
        return replace(
            self, own=own, difference=difference, reported=self.reported and self.reported.moved(by)
        )


@dataclass(frozen=True)
class Limit:
    metric: str
    rule: str
    limit: float | str
    cost: int
    """The metric's place among the constrained ones."""
    margin_factor: float
    proves: bool = True
    """Whether the margin is also that of a guardrail, and not only that of the estimate's own error."""

    @classmethod
    def all_of(cls, constraints: Guardrails, margin_factor: float) -> list["Limit"]:
        return [
            cls(metric, rule, limit, cost, margin_factor)
            for cost, (metric, rules) in enumerate(constraints.items())
            for rule, limit in rules.model_dump(exclude_none=True).items()
        ]

    @property
    def output(self) -> int:
        """The metric's place among the outcomes, of which the reward is the first."""
        return 1 + self.cost

    @property
    def side(self) -> int:
        """1 for an upper limit, and -1 for a lower."""
        return RULES[self.rule][2]

    def margin(self, reading: Reading) -> float:
        bounded = [self._bounded(each) for each in self._views(reading)]
        return self.margin_factor * max(self.side * (x.value - bounded[0].value) + x.margin for x in bounded)

    def excess(self, reading: Reading) -> float:
        """How far the estimate and its margin lie beyond the limit. It is met at 0 and below."""
        if isinstance(self.limit, str):
            return self._worst(reading) - allowed_change(self.limit, *self._baseline(reading))
        return self._worst(reading) - (self.limit if self._is_change else self.side * self.limit)

    def is_provable(self, reading: Reading) -> bool | None:
        """Whether it would pass as a guardrail. None if no report can judge it."""
        return replace(self, margin_factor=1, proves=True).excess(reading) <= 0 if reading.reported else None

    def nearest(self, reading: Reading, slack: float) -> float | str:
        """The tightest such limit that the reading meets with `slack` to spare, to three digits."""
        worst = self._worst(reading) + slack
        if isinstance(self.limit, str):
            lower, upper = self._baseline(reading)
            if (base := lower if worst > 0 else upper) > 0:
                return f"{_rounded(100 * worst / base, 1):g}%"
        return _rounded(worst, 1) if self._is_change else _rounded(self.side * worst, self.side)

    @property
    def _is_change(self) -> bool:
        return RULES[self.rule][1] == "difference"

    def _views(self, reading: Reading) -> list[Reading]:
        return [reading, reading.reported] if self.proves and reading.reported else [reading]

    def _bounded(self, reading: Reading) -> Measured:
        return reading.difference if self._is_change else reading.own

    def _worst(self, reading: Reading) -> float:
        return self.side * self._bounded(reading).value + self.margin(reading)

    def _baseline(self, reading: Reading) -> tuple[float, float]:
        """The logger's interval, of which a percentage is taken."""
        value, margin = self._views(reading)[-1].logged
        if value <= 0:
            raise UsageError(
                f"constraints.{self.metric}.{self.rule} is {self.limit}, but the logged {self.metric} is not "
                "above 0, so a percentage means nothing. Give a number."
            )
        return value - self.margin_factor * margin, value + self.margin_factor * margin


def _rounded(value: float, direction: int) -> float:
    rounding = ROUND_CEILING if direction > 0 else ROUND_FLOOR
    return float(Context(prec=3, rounding=rounding).create_decimal(repr(float(value)))) + 0.0
