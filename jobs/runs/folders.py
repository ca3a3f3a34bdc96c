"""The folders in a run's output."""

from typing import NamedTuple, Self

from timeloom.pipeline.storage.kinds import JOINED_LOG, MONITORING, RUN_FOLDERS
from timeloom.pipeline.storage.location import Location

KIND_BY_FOLDER = RUN_FOLDERS | {"log": JOINED_LOG, "monitor": MONITORING}


class RunFolders(NamedTuple):
    log: Location
    timeline: Location
    dataset: Location
    monitor: Location
    model: Location
    report: Location

    @classmethod
    def under(cls, output: Location) -> Self:
        return cls(*(output / name for name in cls._fields))
