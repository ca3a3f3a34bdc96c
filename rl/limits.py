"""The rules that limit a metric. A guardrail checks a policy by them, and a constraint trains one."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from timeloom.pipeline.settings import Settings

RULES = {
    "max_rise": ("may rise by at most", "difference", 1),
    "max_fall": ("may fall by at most", "difference", -1),
    "at_most": ("must be at most", "headline", 1),
    "at_least": ("must be at least", "headline", -1),
}
"""For each rule: its wording, the interval that it bounds, and 1 for an upper limit or -1 for a lower."""
REPRICING = (
    "To explore within its constraints, run train again with --resume --set policy.epsilon=0.1, which only "
    "searches new prices."
)


def _as_change(limit: float | str) -> float | str:
    if isinstance(limit, str) and not re.fullmatch(r"[+-]?(\d{1,9}(\.\d*)?|\.\d+) ?%?", limit):
        raise ValueError("it must be a number, or a percentage such as 1%")
    return limit if isinstance(limit, str) and limit.endswith("%") else float(limit)


Change = Annotated[float | str, AfterValidator(_as_change)]


class Guardrail(Settings):
    max_rise: Change | None = None
    """How far the metric may rise: a number, or a percentage of its baseline value, such as `1%`."""
    max_fall: Change | None = None
    """How far the metric may fall: a number, or a percentage of its baseline value."""
    at_most: float | None = None
    """The highest value that the metric may have under the new policy."""
    at_least: float | None = None
    """The lowest value that the metric may have under the new policy."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if all(limit is None for _, limit in self):
            raise ValueError(f"a guardrail needs one of {', '.join(RULES)}")
        return self


Guardrails = dict[str, Guardrail]
"""The limits, by the name of the metric."""


def allowed_change(percentage: str, lower: float, upper: float) -> float:
    """A percentage of a baseline. That is an estimate too, so the stricter of its bounds counts."""
    share = float(percentage[:-1]) / 100
    return min(share * max(lower, 0), share * upper)
