"""The `loop` section of a run."""

from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Literal

from pydantic import Field

from timeloom.pipeline.config.source import OneOrMany
from timeloom.pipeline.settings import Day, Settings
from timeloom.rl.serving.settings import Path

AlertKind = Literal["drift", "skew", "value", "metric", "holdout", "missing_outcomes"]


class LoopSettings(Settings):
    """Makes a run one turn of a daily loop, which monitors the published policy and tries to beat it."""

    days: Annotated[int, Field(ge=1, le=36_500)]
    """How many days of the log to take, up to `to_ds`."""
    to_ds: Day | None = None
    """The last of those days. By default yesterday, in UTC."""
    releases: Path | None = None
    """The folder that keeps each published model with its report. By default `NAME-releases`, beside the
    published `NAME.onnx`."""
    switch_days: Annotated[int, Field(ge=0, le=36_500)] = 1
    """For how many days after `to_ds` the previous policy may still serve. They can only show drift."""
    monitor_days: Annotated[int, Field(ge=1, le=36_500)] = 7
    """How many of the log's last days to monitor, as far as the published policy served them."""
    hold_on: Annotated[tuple[AlertKind, ...], OneOrMany] = ("drift", "skew", "missing_outcomes")
    """The kinds of alert that end the run before training. After any other it goes on, and may publish.
    `missing_outcomes` is that warning of `join`."""


def shifted(day: str, days: int) -> str:
    """The day so many days later, or the calendar's end."""
    number = date.fromisoformat(day).toordinal() + days
    return date.fromordinal(min(max(number, 1), date.max.toordinal())).isoformat()


def yesterday() -> str:
    return (datetime.now(UTC).date() - timedelta(1)).isoformat()
