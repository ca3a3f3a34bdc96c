"""Replay buffers to a published folder of timeline Parquet."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from timeloom.pipeline.artifacts import drafting
from timeloom.pipeline.collection.recording import Part
from timeloom.pipeline.collection.timelines import TimelineFormat
from timeloom.pipeline.replay.buffer import ReplayBuffer
from timeloom.pipeline.replay.links import Slots
from timeloom.pipeline.schema import TimelineManifest
from timeloom.pipeline.storage import Location, PathLike


def write_timeline(
    output: PathLike, overwrite: bool, form: TimelineFormat, parts: Iterable[Part], config: dict[str, Any]
) -> dict[str, Any]:
    """Write a file for each part as it comes, and return a summary."""
    totals: Counter[str] = Counter()
    reward_sum = 0.0
    with drafting(output, TimelineManifest, overwrite) as draft:
        for number, (buffer, slots) in enumerate(parts):
            _write_part(draft.folder / f"part-{number:06d}.parquet", form, buffer, slots)
            terminal, truncated = (
                int(buffer.links.terminal[slots].sum()),
                int(buffer.links.truncated[slots].sum()),
            )
            totals.update(rows=len(slots), episodes=terminal + truncated, terminal_rows=terminal)
            reward_sum += float(np.sum(buffer.field("reward", slots)))
        draft.publish(
            TimelineManifest(
                action_kind=form.kind,
                multi_steps=form.settings.multi_steps,
                rows=totals["rows"],
                episodes=totals["episodes"],
                environment=form.environment,
                config=config,
            )
        )
    return {**totals, "reward_sum": reward_sum, "mean_return": reward_sum / totals["episodes"]}


def _write_part(file: Location, form: TimelineFormat, buffer: ReplayBuffer, slots: Slots) -> None:
    with file.create() as stream, pq.ParquetWriter(stream, form.schema) as writer:
        for table in form.tables(buffer, slots):
            writer.write_table(table)
