"""The settings of `monitor`."""

import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from timeloom.pipeline.settings import Day, Fraction, Seed, Settings
from timeloom.rl.cpe.settings import ExplorationSettings


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Path = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class MonitorSettings(Settings):
    report: Path | None = None
    """The report that the model was launched on: its folder, or its report.json."""
    policy: ExplorationSettings = ExplorationSettings()
    """The exploration that was served. By default the report's or the model's, with the `epsilon` or `noise`
    that the logged probabilities show."""
    holdout: Annotated[str, Field(min_length=1)] | None = None
    """What marks the rows that another policy served: `NAME` for a metric or feature that is not 0 there, or
    `NAME=VALUE`. By default one that is named `holdout`."""
    served: bool = True
    """Whether the model served this log. If not, as before a launch, only drift is checked."""
    from_ds: Day | None = None
    """The first day to look at."""
    to_ds: Day | None = None
    """The last day to look at."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """Features whose drift is listed without an alert, by name or pattern."""
    training_data: Path | None = None
    """A dataset whose train split stands for the training rows, as for a model that stores no statistics."""
    min_drift: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of a feature's values that must move to count as drift. A tenth of it is enough for values
    that become ten times as common or as rare."""
    max_skew: Fraction = 0.01
    """The share of the served decisions that may differ from the model's without an alert."""
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The chance of an alert that the tests of drift allow for, over all features, if nothing has changed."""
    max_rows: Annotated[int, Field(ge=1000)] = 2_000_000
    """The realised value comes from a sample of episodes with about so many rows, which bounds memory."""
    seed: Seed = 0
    """The seed of the samples."""

    @model_validator(mode="after")
    def _days_are_in_order(self) -> Self:
        if self.from_ds and self.to_ds and self.from_ds > self.to_ds:
            raise ValueError(f"from_ds, {self.from_ds}, is after to_ds, {self.to_ds}")
        return self
