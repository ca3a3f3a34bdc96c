"""When each episode of some chunks starts, pauses and stops, for `episodes.log_end`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from timeloom.pipeline.spark.columns import COPIES, HUGE
from timeloom.pipeline.spark.kernels.arrays import is_true, is_valid, starts_of_runs
from timeloom.pipeline.spark.kernels.chunks import Chunk, times

_Episodes = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class EpisodeTimes:
    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("first", "last", "gap", "earlier_steps"), pa.int64())
        | dict.fromkeys(("last_reward", "earlier_rewards"), pa.float64())
    )
    column: str
    """What tells the time."""
    needs_day: bool
    """Whether rows without a `ds` are left out."""

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        open_id, opened = None, dict.fromkeys(self.schema.names, np.empty(0, np.int64))
        for chunk in chunks:
            episodes = opened
            if len(rows := self._usable(chunk.unlinked)):
                ids, episodes = rows["mdp_id"], self._episodes(rows)
                if ids[0] == open_id:
                    _continue(episodes, opened)
                else:
                    episodes = {name: np.append(opened[name], each) for name, each in episodes.items()}
                open_id = ids[-1]
            closed = {name: each if chunk.is_last else each[:-1] for name, each in episodes.items()}
            opened = {name: each[-1:] for name, each in episodes.items()}
            yield pa.RecordBatch.from_pydict(closed, self.schema)

    def _usable(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        time = times(rows, self.column)
        is_usable = is_true(pc.and_(pc.greater(time, -(2**62)), pc.less(time, 2**62)))
        is_usable &= is_true(pc.not_equal(rows["mdp_id"], ""))
        if self.needs_day:
            is_usable &= is_valid(rows["ds"])
        names = ["mdp_id", "sequence_number", "reward", COPIES]
        needed = pa.record_batch([*map(rows.column, names), time], [*names, "time"])
        return needed if is_usable.all() else needed.filter(pa.array(is_usable))

    def _episodes(self, rows: pa.RecordBatch) -> _Episodes:
        is_first = starts_of_runs(rows["mdp_id"])
        starts = np.flatnonzero(is_first)
        lasts = np.append(starts[1:], len(rows)) - 1
        time, copies = rows["time"].to_numpy(), rows[COPIES].to_numpy()
        step = rows["sequence_number"].fill_null(-(2**63)).to_numpy()
        size = np.abs(rows["reward"].fill_null(0).to_numpy())
        size = np.where(size <= HUGE, size, 0)
        if not (is_first[1:] | ((time[1:] >= time[:-1]) & (step[1:] > step[:-1]))).all():
            order = np.lexsort((size, step, time, np.cumsum(is_first)))
            time, size, copies = time[order], size[order], copies[order]
        earlier = copies.copy()
        earlier[lasts] -= 1
        return {
            "first": time[starts],
            "last": time[lasts],
            "gap": np.maximum.reduceat(np.where(is_first, 0, np.diff(time, prepend=0)), starts),
            "earlier_steps": np.add.reduceat(earlier, starts),
            "last_reward": size[lasts],
            "earlier_rewards": np.add.reduceat(earlier * size, starts),
        }


def _continue(episodes: _Episodes, opened: _Episodes) -> None:
    """Add to the first episode its steps in earlier chunks."""
    before = {name: each[0] for name, each in opened.items()}
    episodes["gap"][0] = max(episodes["gap"][0], before["gap"], episodes["first"][0] - before["last"])
    episodes["first"][0] = min(episodes["first"][0], before["first"])
    episodes["last"][0] = max(episodes["last"][0], before["last"])
    episodes["earlier_steps"][0] += before["earlier_steps"] + 1
    episodes["earlier_rewards"][0] += before["earlier_rewards"] + before["last_reward"]
