"""What a model's manifest keeps of its `constraints`. All figures are estimates from the train split."""

from timeloom.pipeline.storage.artifacts import Record


class KeptLimit(Record):
    """One rule of one constraint, and where the policy stands."""

    metric: str
    rule: str
    limit: float | str
    met: bool
    value: float
    """The metric under the policy."""
    logged: float
    """The metric under the logger."""
    margin: float
    """How far within the limit the policy must stay."""
    price: float
    """The reward that the policy gives up to move the metric by 1. It is 0 if the limit does not bind."""
    provable: bool | None
    """Whether the margin lets it pass as a guardrail. None for a share, and without an eval split."""
    nearest: float | str | None = None
    """If it is not `met`, or else not `provable`, the nearest limit that is."""


class FrontierPoint(Record):
    price: float
    """What a unit of the metric is charged. Below 0, it is paid for."""
    cost: float
    value: float
    lower: float
    upper: float
    """`value` less and plus the 95% margin of its difference from the logger's."""
    chosen: bool


class LoggedPoint(Record):
    cost: float
    value: float


class Frontier(Record):
    """The value against one metric, as its price varies and any others stay."""

    metric: str
    logged: LoggedPoint
    points: list[FrontierPoint]
    """By rising cost."""


class Budget(Record):
    constraints: list[KeptLimit]
    frontier: list[Frontier]
