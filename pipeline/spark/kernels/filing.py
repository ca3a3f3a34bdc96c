"""Which file of a dataset a row goes to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from timeloom.pipeline.spark.columns import ORDER
from timeloom.pipeline.spark.kernels.arrays import Ints
from timeloom.pipeline.spark.kernels.chunks import Chunk, times


@dataclass(frozen=True)
class Filing:
    """A hash deals the rows out among `files`. With `days`, each period of so many days has its own files."""

    files: int
    days: int | None = None

    def files_of(self, chunk: Chunk, rows: Ints) -> Ints:
        numbers: Ints = (chunk.at(ORDER, rows).to_numpy() & 0xFFFFFFFF) % self.files
        if self.days:
            periods = times(chunk.unlinked, "ds").take(rows - chunk.start).to_numpy() // self.days
            numbers = numbers + self.files * periods
        return numbers

    def files_for(self, days: Iterable[str]) -> set[int]:
        """The numbers of all files that may hold rows of these days."""
        periods = {
            (date.fromisoformat(day) - date(1970, 1, 1)).days // self.days if self.days else 0 for day in days
        }
        return {period * self.files + number for period in periods for number in range(self.files)}
