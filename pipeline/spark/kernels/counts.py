"""Counts the rows of chunks by what becomes of them, for each part of the dataset."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.spark.columns import (
    COPIES,
    DAY,
    FINGERPRINT,
    HAS_NEXT,
    IN_RANGE,
    ROUTINE_WARNINGS,
    THINNED,
    UNIT,
    WARNINGS,
)
from timeloom.pipeline.spark.kernels.arrays import Ints, groups, is_true, mixed, starts_of_runs
from timeloom.pipeline.spark.kernels.chunks import Chunk
from timeloom.pipeline.spark.kernels.dataset_rows import EVAL, TRAIN, splits

Counts = dict[str, Any]
"""Some fields of `Totals`, or those of `DayCounts`."""


@dataclass(frozen=True)
class Counter:
    """As JSON, partial counts with their part; and if `has_days`, those of the kept rows with their day.

    Rows that are not kept are counted with the training part.
    """

    schema: ClassVar[pa.Schema] = pa.schema({"counts": pa.string()})
    eval_from_ds: str | None
    has_days: bool

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        open_id, open_rows = None, 0
        for chunk in chunks:
            found: list[tuple[int | str, Counts]] = [(TRAIN, _count_others(chunk))]
            if len(kept := chunk.kept()):
                ids = chunk.at("mdp_id", kept)
                is_first = starts_of_runs(ids)
                episode = np.cumsum(is_first) - 1
                so_far = np.arange(len(kept)) - np.flatnonzero(is_first)[episode] + 1
                if ids[0] == open_id:
                    so_far[episode == 0] += open_rows
                open_id, open_rows = ids[-1], so_far[-1]
                found += self._of_kept(chunk, kept, so_far)
            yield pa.record_batch([[json.dumps(found, default=str)]], schema=self.schema)

    def _of_kept(self, chunk: Chunk, kept: Ints, so_far: Ints) -> Iterator[tuple[int | str, Counts]]:
        """`so_far` numbers each episode's kept rows from 1."""
        parts, identities = splits(chunk, kept, self.eval_from_ds), _identities(chunk, kept)
        if self.has_days:
            yield from _count_days(chunk, kept, parts, identities)
        for part in np.flatnonzero(np.bincount(parts)).tolist():
            own = np.flatnonzero(parts == part)
            of_episodes = {
                "episodes": int((so_far[own] == 1).sum()),
                "longest_episode": int(so_far[own].max()),
                "digest": digest_of(identities[own]),
            }
            yield part, _count_kept(chunk, kept[own]) | of_episodes


def has_warnings(warnings: pa.Array) -> pa.Array:
    """Whether a row has a warning other than a missing probability."""
    return pc.invert(pc.is_in(warnings, pa.array(ROUTINE_WARNINGS)))


def by_day(chunk: Chunk, rows: Ints) -> Iterator[tuple[str, Ints]]:
    """Each day of these rows, and the positions among them of its own."""
    return zip(*groups(chunk.at("ds", rows)), strict=True)


def digest_of(hashes: Any) -> int:
    """One hash of many, whatever their order."""
    return int(np.bitwise_xor.reduce(hashes).view(np.int64))


def placed(chunk: Chunk, rows: Ints, parts: Ints) -> Any:
    """A hash of each row's content and part."""
    return mixed(chunk.at(FINGERPRINT, rows).to_numpy().view(np.uint64) + parts.astype(np.uint64))


def _count_days(chunk: Chunk, kept: Ints, parts: Ints, identities: Any) -> Iterator[tuple[str, Counts]]:
    own, is_thinned = placed(chunk, kept, parts), is_true(chunk.at(THINNED, kept))
    dense = mixed(mixed(identities + own) + chunk.at("time_since_first", kept).to_numpy().view(np.uint64))
    units = chunk.at(UNIT, kept).cast(pa.binary()).dictionary_encode()  # An episode's first row decides them.
    checksums = np.fromiter(map(crc32, units.dictionary.to_pylist()), np.uint64)
    dense = mixed(dense + checksums[units.indices.to_numpy()])
    ordinals = chunk.at("sequence_number_ordinal", kept).to_numpy()
    for day, places in by_day(chunk, kept):
        counts = {
            "rows": np.bincount(parts[places], minlength=EVAL + 1).tolist(),
            "highest_ordinal": int(ordinals[places].max()),
            "digest": digest_of(dense[places]),
            "thinned": digest_of(own[places][is_thinned[places]]),
        }
        yield day, counts


def _count_others(chunk: Chunk) -> Counts:
    in_range = chunk.own(is_true(chunk.rows[IN_RANGE]))
    lost = {f"{name}_rows": len(chunk.own(chunk.has_status(name))) for name in ("quarantined", "filtered")}
    copies = int(chunk.at(COPIES, in_range).to_numpy().sum())
    return lost | {"duplicate_rows": copies - len(in_range), "bytes_read": chunk.unlinked.nbytes}


def _count_kept(chunk: Chunk, rows: Ints) -> Counts:
    reward, probability = chunk.at("reward", rows), chunk.at("action_probability", rows)
    counts = {
        "rows": len(rows),
        "terminal_rows": int(is_true(chunk.at("terminal", rows)).sum()),
        "rows_with_probability": len(rows) - probability.null_count,
        "rows_with_warnings": int(is_true(has_warnings(chunk.at(WARNINGS, rows))).sum()),
        "reward_sum": float(reward.to_numpy().sum()),
    }
    for name, values in {"reward": reward, "probability": probability, "day": chunk.at(DAY, rows)}.items():
        counts[f"lowest_{name}"], counts[f"highest_{name}"] = pc.min_max(values).as_py().values()
    return counts


def _identities(chunk: Chunk, kept: Ints) -> Any:
    """A hash of each row, the row after it, and its place in the episode."""
    rows, digest = chunk.rows, np.zeros(len(kept), np.uint64)
    own = (rows[name] for name in (FINGERPRINT, "terminal", "truncated", HAS_NEXT, "sequence_number_ordinal"))
    for column in (*own, rows.shifted(FINGERPRINT, 1).get()):
        digest = mixed(digest + column.cast(pa.int64()).fill_null(-1).to_numpy()[kept].view(np.uint64))
    return digest
