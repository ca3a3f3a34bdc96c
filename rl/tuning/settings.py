"""The settings that `tune` adds to those of `train`."""

from typing import Annotated, Any

from pydantic import Field

from timeloom.pipeline.settings import Settings


class TuneSettings(Settings):
    """The settings of the search. Any other is one of `train`, and goes to every trial."""

    trials: Annotated[int, Field(ge=1, le=2_000)] = 20
    """The number of trials. The first is what `train` alone would do."""
    space: str | dict[str, Any] | None = None
    """What to search: for each algorithm, the ranges and choices of its settings. A mapping, or a YAML file.
    By default, a space for the kind of action."""
    prune: bool = True
    """Stop a network that scores below the median of earlier ones at a quarter or half of its steps."""
    workers: Annotated[int, Field(ge=1, le=1_024)] | None = None
    """The number of trials that run at once. By default 4, or this machine's cores if it has fewer."""
    master: str | None = None
    """Run each trial as a Spark task on this master."""
    conf: dict[str, Any] = {}
    """Spark settings for a new session. With any, trials run on Spark."""
