"""The kept steps of chunks, in the columns that `Densifier` turns into a dataset's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.spark.columns import FILE, FIRST_DS, HAS_NEXT, NEXT_THINNED, SPLIT, THINNED, UNIT
from timeloom.pipeline.spark.kernels.arrays import Ints, choose, is_true, ragged, take
from timeloom.pipeline.spark.kernels.chunks import Chunk
from timeloom.pipeline.spark.kernels.filing import Filing
from timeloom.pipeline.spark.kernels.step_inputs import Lookup, as_lists_of, can_bootstrap, choices, clicks

TRAIN, SELECT, EVAL = range(3)
"""Positions in `SPLITS`."""


def splits(chunk: Chunk, rows: Ints, eval_from_ds: str | None) -> Ints:
    """The part of each row: by the hash of its unit, unless its episode starts on `eval_from_ds` or later."""
    parts: Ints = chunk.at(SPLIT, rows).fill_null(TRAIN).to_numpy()
    if eval_from_ds:
        return np.where(is_true(pc.greater_equal(chunk.at(FIRST_DS, rows), eval_from_ds)), EVAL, parts)
    return parts


@dataclass(frozen=True)
class DatasetRows:
    kind: str
    names: list[str]
    """The dataset's columns, `SPLIT`, `FILE`, `ORDER`, and perhaps `THINNED` and `NEXT_THINNED`."""
    has_id_lists: bool
    filing: Filing
    files: list[int]
    """The rows of other files are left out."""
    multi_steps: int | None
    eval_from_ds: str | None

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        for chunk in chunks:
            files = self.filing.files_of(chunk, kept := chunk.kept())
            if (is_wanted := np.isin(files, self.files)).any():
                yield pa.RecordBatch.from_pydict(self._columns(chunk, kept[is_wanted], files[is_wanted]))

    def _columns(self, chunk: Chunk, kept: Ints, files: Ints) -> dict[str, pa.Array]:
        column = cache(partial(chunk.at, rows=kept))
        values = {name: column(name) for name in self.names if chunk.rows.has(name)} | {
            "unit": column(UNIT),
            "ds": column("ds").fill_null(""),
            "action_probability": column("action_probability").fill_null(np.nan),
            SPLIT: pa.array(splits(chunk, kept, self.eval_from_ds), pa.int32()),
            FILE: pa.array(files, pa.int32()),
        }
        values |= self._step(column, "", "") | self._next_step(chunk, kept, "")
        if self.kind == "slate":
            types = {
                "position_rewards": pa.float32(),
                "best_slate": pa.int32(),
                "logger_weights": pa.float64(),
            }
            values |= {name: as_lists_of(kind, column(name)) for name, kind in types.items()}
            values["clicks"] = as_lists_of(pa.bool_(), clicks(column))
        if THINNED in self.names:
            values[NEXT_THINNED] = take(
                (chunk.rows.shifted(THINNED, 1) & chunk.rows.col(HAS_NEXT)).get(), kept
            )
        if self.multi_steps:
            values |= self._window(chunk, kept, self.multi_steps)
        return values

    def _step(self, column: Lookup, step: str, prefix: str) -> dict[str, pa.Array]:
        state = column(f"{step}state_features")
        values = {"state": state.field("map")} | choices(self.kind, column, step)
        if state.field("values").null_count < len(state):
            values["usual_state"] = state.field("values")
        for unused in {"allowed", "candidates"} - {*self.names}:
            values.pop(unused, None)
        if self.has_id_lists:
            values["ids"] = column(f"{step}state_id_list_features")
            values["id_scores"] = column(f"{step}state_id_score_list_features")
        return {prefix + name: value for name, value in values.items()}

    def _next_step(self, chunk: Chunk, rows: Ints, prefix: str) -> dict[str, pa.Array]:
        has_next = is_true(chunk.at(HAS_NEXT, rows))
        column = cache(lambda name: choose([has_next], [chunk.at(name, rows)]))
        values = self._step(column, "next_", f"{prefix}next_")
        return values | {f"{prefix}has_next": pa.array(has_next & can_bootstrap(self.kind, column))}

    def _window(self, chunk: Chunk, kept: Ints, length: int) -> dict[str, pa.Array]:
        """Up to `length` steps from each row, which stop with the first that is terminal or truncated."""
        rows = chunk.rows
        is_terminal = is_true(rows["terminal"])
        ends = is_terminal | is_true(rows["truncated"]) | (np.diff(rows.episode, append=-1) != 0)
        end_rows = np.flatnonzero(ends)
        last = np.minimum(end_rows[np.searchsorted(end_rows, kept)], kept + length - 1)
        sizes = last - kept + 1
        steps = np.repeat(last + 1 - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        return self._next_step(chunk, last, "window_") | {
            "window_rewards": ragged(sizes, take(rows["reward"], steps)),
            "window_time_diffs": ragged(sizes, take(rows["time_diff"], steps)),
            "window_terminal": pa.array(is_terminal[last]),
        }
