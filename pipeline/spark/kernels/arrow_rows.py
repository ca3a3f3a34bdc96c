"""The `Rows` of `episodes.linking` for an Arrow batch, with SQL's meaning of null."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.spark.kernels import arrays
from timeloom.pipeline.spark.kernels.arrays import Ints, is_true, is_valid, take
from timeloom.pipeline.spark.kernels.states import as_maps


class Lazy:
    """A column that is computed at its first use: a pass that only counts copies no state."""

    def __init__(self, compute: Callable[..., Any], *inputs: Any) -> None:
        self._compute, self._inputs, self._value = compute, inputs, None

    def get(self) -> Any:
        if self._value is None:
            inputs = (each.get() if isinstance(each, Lazy) else each for each in self._inputs)
            self._value = self._compute(*inputs)
        return self._value

    def __and__(self, other: Any) -> Lazy:
        return Lazy(pc.and_kleene, self, other)

    def __or__(self, other: Any) -> Lazy:
        return Lazy(pc.or_kleene, self, other)

    def __invert__(self) -> Lazy:
        return Lazy(pc.invert, self)

    def __eq__(self, other: Any) -> Lazy:  # type: ignore[override]
        return Lazy(_equal, self, other)

    def __ne__(self, other: Any) -> Lazy:  # type: ignore[override]
        return ~Lazy(_equal, self, other)

    def __gt__(self, other: Any) -> Lazy:
        return Lazy(pc.greater, self, other)

    def __le__(self, other: Any) -> Lazy:
        return Lazy(pc.less_equal, self, other)

    def __add__(self, other: Any) -> Lazy:
        return Lazy(pc.add, self, other)

    def __sub__(self, other: Any) -> Lazy:
        return Lazy(pc.subtract, self, other)

    def isNull(self) -> Lazy:
        return Lazy(pc.is_null, self)

    def isNotNull(self) -> Lazy:
        return Lazy(pc.is_valid, self)

    __hash__ = None  # type: ignore[assignment]


class ArrowRows:
    """`batch` is sorted by episode and step. A column of `schema` that it lacks is null.

    Its first episode has had `skipped` more sequence numbers than it shows.
    """

    def __init__(
        self, batch: pa.RecordBatch, schema: pa.Schema, usual_ids: Sequence[int] = (), skipped: int = 0
    ) -> None:
        self.size = len(batch)
        self._schema, self._usual_ids, self._skipped = schema, usual_ids, skipped
        self._columns = {field.name: Lazy(pa.nulls, self.size, field.type) for field in schema}
        self._columns |= {name: Lazy(batch.column, name) for name in batch.schema.names}
        self._is_start = arrays.starts_of_runs(batch["mdp_id"])
        self.episode: Ints = np.cumsum(self._is_start) - 1
        """The number of each row's episode."""
        self._start = np.flatnonzero(self._is_start)[self.episode]
        self._shifts: dict[int, Lazy] = {}
        self.witnesses: list[Lazy] = []
        """For each call of `first`, the row from which each row takes the value, or -1."""

    def __getitem__(self, name: str) -> pa.Array:
        return self._columns[name].get()

    def has(self, name: str) -> bool:
        return name in self._columns

    def col(self, name: str) -> Lazy:
        return self._columns[name]

    def lit(self, value: bool) -> Lazy:
        return Lazy(pa.repeat, value, self.size)

    def empty(self, name: str) -> Lazy:
        kind = self._schema.field(name).type
        return Lazy(take, pa.array(["" if kind == pa.string() else []], kind), np.zeros(self.size, np.int32))

    def shifted(self, name: str, by: int) -> Lazy:
        return Lazy(take, self.col(name), self._shifts.setdefault(by, Lazy(_shifted_rows, self.episode, by)))

    def first(self, value: Lazy) -> Lazy:
        self.witnesses.append(Lazy(_first_rows, value, self._start))
        return Lazy(take, value, self.witnesses[-1])

    def rank(self) -> Lazy:
        return Lazy(_ranks, self.col("sequence_number"), self._start, self._skipped)

    def case(self, *branches: tuple[Lazy, Any], otherwise: Any = None) -> Lazy:
        last = [] if otherwise is None else [(self.lit(True), otherwise)]
        return Lazy(_case, *(part for branch in (*branches, *last) for part in branch))

    def coalesce(self, *values: Any) -> Lazy:
        return Lazy(_coalesce, *values)

    def try_add(self, one: Lazy, other: Lazy) -> Lazy:
        return Lazy(partial(_unless_overflow, pc.add, pc.less), one, other)

    def try_subtract(self, one: Lazy, other: Lazy) -> Lazy:
        return Lazy(partial(_unless_overflow, pc.subtract, pc.greater), one, other)

    def has_entries(self, value: Lazy) -> Lazy:
        return Lazy(_has_entries, value)

    def differ(self, one: Lazy, other: Lazy) -> Lazy:
        return Lazy(_differ, one, other, self._usual_ids)

    def add_maps(self, one: Lazy, other: Lazy) -> Lazy:
        return Lazy(_add_maps, one, other)

    def assign(self, values: Mapping[str, Lazy]) -> None:
        self._columns |= values

    def flag(self, column: str, failures: Mapping[str, Lazy]) -> None:
        self._columns[column] = Lazy(_with_names, self.col(column), list(failures), *failures.values())


def _equal(one: pa.Array, other: Any) -> pa.Array:
    same = pc.equal(one, other)
    if pa.types.is_floating(one.type):  # To Spark, NaN equals NaN.
        return pc.or_kleene(same, pc.and_(pc.is_nan(one), pc.is_nan(other)))
    return same


def _shifted_rows(episode: Ints, by: int) -> Ints:
    rows = np.arange(len(episode)) + by
    return np.where((rows < len(episode)) & (episode.take(rows, mode="clip") == episode), rows, -1)


def _first_rows(values: pa.Array, start: Ints) -> Ints:
    if not values.null_count:
        return start
    if values.null_count == len(values):
        return np.full(len(start), -1)
    rows = np.arange(len(start))
    next_valid = np.minimum.accumulate(np.where(is_valid(values), rows, len(rows))[::-1])[::-1]
    return np.where(next_valid[start] <= rows, next_valid[start], -1)


def _ranks(steps: pa.Array, start: Ints, skipped: int) -> pa.Array:
    so_far = np.cumsum(arrays.starts_of_runs(steps))
    return pa.array(so_far - so_far[start] + 1 + skipped * (start == 0))


def _case(*parts: Any) -> pa.Array:
    conditions, options = [*map(is_true, parts[::2])], parts[1::2]
    if isinstance(options[0], pa.Array) and pa.types.is_nested(options[0].type):
        return arrays.choose(conditions, options)
    first = next((at for at, condition in enumerate(conditions) if condition.any()), 0)
    if conditions[first].all():  # Often one branch decides all rows.
        option = options[first]
        return option if isinstance(option, pa.Array) else pa.repeat(option, len(parts[0]))
    chosen = None
    for condition, option in zip(parts[-2::-2], options[::-1], strict=True):
        chosen = pc.if_else(condition.fill_null(False), option, chosen)
    return chosen


def _coalesce(*values: Any) -> pa.Array:
    if pa.types.is_nested(values[0].type):
        return arrays.choose([*map(is_valid, values)], values)
    return pc.coalesce(*values)


def _unless_overflow(
    operation: Callable[..., pa.Array], shrinks: Callable[..., pa.Array], one: pa.Array, other: pa.Array
) -> pa.Array:
    """The result has wrapped around if it went the other way than the sign of `other` says."""
    result = operation(one, other)
    return pc.if_else(pc.equal(pc.less(result, one), shrinks(other, 0)), result, None)


def _has_entries(values: pa.Array) -> pa.Array:
    forms = values.flatten() if pa.types.is_struct(values.type) else [values]
    return pa.array(sum(map(arrays.lengths, forms)) > 0)


def _differ(one: pa.StructArray, other: pa.StructArray, usual_ids: Sequence[int]) -> pa.Array:
    hashes = [arrays.digests(as_maps(each, usual_ids)) for each in (one, other)]
    return pa.array(hashes[0] != hashes[1], mask=~(is_valid(one) & is_valid(other)))


def _add_maps(one: pa.MapArray, other: pa.MapArray) -> pa.MapArray:
    keys, values = pa.concat_arrays([arrays.entries_of(one), arrays.entries_of(other)]).flatten()
    rows = np.concatenate([arrays.owners(one), arrays.owners(other)])
    entries = pa.table({"row": rows, "key": keys, "value": values})
    sums = entries.group_by(["row", "key"], use_threads=False).aggregate([("value", "sum")]).sort_by("row")
    sizes = np.bincount(sums["row"].to_numpy(), minlength=len(one))
    added = (sums[name].combine_chunks() for name in ("key", "value_sum"))
    both = pa.MapArray.from_arrays(arrays.offsets_of(sizes), *added)
    return arrays.choose([is_valid(one) | is_valid(other)], [both])


def _with_names(earlier: pa.Array, names: list[str], *failures: pa.Array) -> pa.Array:
    listed = earlier.fill_null("")
    for name, fails in zip(names, failures, strict=True):
        if is_true(fails).any():
            longer = pc.if_else(pc.equal(listed, ""), name, pc.binary_join_element_wise(listed, name, ","))
            listed = pc.if_else(fails.fill_null(False), longer, listed)
    return listed
