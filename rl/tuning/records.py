"""What is stored of a search: its trials, and in the end tuning.json."""

from typing import Any, Literal

from timeloom.pipeline.storage.artifacts import Record

DEFAULT = 0
"""The number of the trial that is `train` alone."""


class Difference(Record):
    """A trial's paired difference from the default, with bounds that allow for the number of trials."""

    value: float
    lower: float
    upper: float


class Trial(Record):
    number: int
    settings: dict[str, Any]
    """`algorithm` and what was drawn for it, by dotted key. The default has none."""
    algorithm: str | None = None
    state: Literal["running", "complete", "pruned", "infeasible", "failed"] = "running"
    score: float | None = None
    """Its cautious value on the select split when it ended. None if nothing can estimate that."""
    interim_scores: tuple[float | None, ...] = ()
    """At each stop before the end, where it could be pruned."""
    seconds: float = 0.0
    error: str | None = None
    difference: Difference | None = None
    """Only finalists have one."""
    result: dict[str, Any] = {}
    """That of `train`, if it is complete."""

    @property
    def standing(self) -> tuple[int, int, float]:
        """Orders finished trials: by how far they got, and then by their score."""
        score = -float("inf") if self.score is None else self.score
        if self.state == "pruned":
            return 1, len(self.interim_scores), score
        return (2, 0, score) if self.state == "complete" else (0, 0, 0.0)


class Importance(Record):
    setting: str
    algorithm: str | None
    """Whose setting it is. None for the choice of algorithm."""
    importance: float


class Findings(Record):
    """The content of tuning.json."""

    format_version: int = 1
    search_id: str
    trials: list[Trial]
    best: int
    reason: str
    by_rollouts: bool
    """Whether scores are returns in learned dynamics."""
    importance: list[Importance]
    space: dict[str, dict[str, Any]]
    shared: dict[str, Any]
    """The settings of `train` that every trial got."""

    @property
    def winner(self) -> Trial:
        return next(each for each in self.trials if each.number == self.best)
