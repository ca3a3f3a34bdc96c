"""Operations on Arrow's lists, maps and batches that its own compute functions lack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Batches = Iterable[pa.RecordBatch]
Bools = NDArray[np.bool_]
Ints = NDArray[np.integer[Any]]

_FEWEST_AT_ONCE = 8
_PIECE_BYTES = 4 * 2**10


def lengths(collections: pa.Array) -> Ints:
    """The number of entries in each list or map, and 0 for a null."""
    offsets: Ints = collections.offsets.to_numpy()
    return np.diff(offsets)


def entries_of(collections: pa.Array) -> pa.Array:
    """The entries of some lists or maps, end to end."""
    offsets = collections.offsets
    return collections.values[offsets[0].as_py() : offsets[-1].as_py()]


def owners(collections: pa.Array) -> Ints:
    """For each entry, the row that has it."""
    return np.repeat(np.arange(len(collections)), lengths(collections))


def offsets_of(sizes: Ints) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())


def ragged(sizes: Ints, values: pa.Array | NDArray[Any]) -> pa.ListArray:
    return pa.ListArray.from_arrays(offsets_of(sizes), values)


def compact(lists: pa.ListArray) -> pa.ListArray:
    """The lists without their null entries. A null list becomes empty."""
    entries = entries_of(lists)
    if not entries.null_count:
        return ragged(lengths(lists), entries)
    sizes = np.bincount(owners(lists)[is_valid(entries)], minlength=len(lists))
    return ragged(sizes, entries.drop_null())


def is_true(conditions: pa.Array) -> Bools:
    """Count with this too: `true_count` can crash pyarrow 14."""
    known = conditions.fill_null(False) if conditions.null_count else conditions
    bits = np.frombuffer(known.buffers()[1] or b"", np.uint8)  # Arrow would unpack them one by one.
    return np.unpackbits(bits, count=known.offset + len(known), bitorder="little")[known.offset :].view(bool)


def is_valid(values: pa.Array) -> Bools:
    return is_true(values.is_valid())


def take(values: pa.Array, rows: Ints) -> pa.Array:
    """The values at these positions, and null for a negative one."""
    if values.null_count == len(values):
        return pa.nulls(len(rows), values.type)
    matrix = _as_matrix(values)  # Arrow would take its numbers one by one.
    if matrix is None and not pa.types.is_struct(values.type):
        return values.take(pa.array(rows, mask=rows < 0) if (rows < 0).any() else rows)
    is_null = ~is_valid(values)[rows] | (rows < 0)
    if matrix is None:
        members = [take(member, rows) for member in values.flatten()]
        return pa.StructArray.from_arrays(members, fields=list(values.type), mask=pa.array(is_null))
    is_filled = lengths(values) > 0
    has_row = is_filled[rows] & ~is_null
    numbers = matrix.take((np.cumsum(is_filled) - 1)[rows[has_row]], axis=0).ravel()
    offsets = offsets_of(has_row * matrix.shape[1])
    return pa.ListArray.from_arrays(offsets, numbers, values.type, mask=pa.array(is_null))


def take_rows(batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    return pa.record_batch([take(column, rows) for column in batch.columns], schema=batch.schema)


def _as_matrix(values: pa.Array) -> NDArray[Any] | None:
    """The lists that are not empty, if they hold equally many numbers, and enough to be worth it."""
    if not (pa.types.is_list(values.type) and pa.types.is_floating(values.type.value_type)):
        return None
    sizes, numbers = lengths(values), entries_of(values)
    count, width = np.count_nonzero(sizes), int(sizes.max())
    is_regular = width >= _FEWEST_AT_ONCE and len(numbers) == count * width and not numbers.null_count
    return numbers.to_numpy().reshape(count, width) if is_regular else None


def choose(conditions: Sequence[Bools], options: Sequence[pa.Array]) -> pa.Array:
    """For each row, the option of the first condition that holds, or null. It takes any type."""
    size = len(options[0])
    rows, used, is_open = np.full(size, -1), list[pa.Array](), np.ones(size, bool)
    for condition, option in zip(conditions, options, strict=True):
        is_chosen = is_open & condition
        if is_chosen.all():
            return option
        if is_chosen.any() and option.null_count < size:
            rows[is_chosen] = np.flatnonzero(is_chosen) + size * len(used)
            used.append(option)
        is_open &= ~condition
    if not used:
        return pa.nulls(size, options[0].type)
    if len(used) == 1 and not (is_valid(used[0]) & (rows < 0)).any():
        return used[0]
    return take(pa.concat_arrays(used) if len(used) > 1 else used[0], rows)


def starts_of_runs(values: pa.Array) -> Bools:
    """Whether each value differs from the one before it. Null is a value like any other."""
    starts = np.ones(len(values), bool)
    differ = pc.not_equal(values[1:], values[:-1])
    starts[1:] = is_true(pc.coalesce(differ, pc.xor(values[1:].is_null(), values[:-1].is_null())))
    return starts


def groups(keys: pa.Array) -> tuple[list[Any], list[Ints]]:
    """The different keys, and the ascending positions of each."""
    coded = keys.dictionary_encode()
    codes = coded.indices.to_numpy().astype(np.min_scalar_type(len(coded.dictionary)))  # For a radix sort.
    places = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum())
    return coded.dictionary.to_pylist(), [*places[:-1]]


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers


def digests(maps: pa.MapArray, skip_zeros: bool = False) -> NDArray[np.uint64]:
    """A hash of each map of features in float32, whatever the order of its entries."""
    offsets, (keys, values) = maps.offsets.to_numpy(), entries_of(maps).flatten()
    with np.errstate(over="ignore"):
        numbers = values.fill_null(0 if skip_zeros else np.nan).to_numpy().astype(np.float32) + np.float32(0)
    entries = mixed(mixed(keys.to_numpy().astype(np.uint64)) + numbers.view(np.uint32))
    totals = np.cumsum(entries * (numbers != 0) if skip_zeros else entries)
    return np.asarray(np.diff(np.concatenate([np.zeros(1, np.uint64), totals])[offsets - offsets[0]]))


def concatenate(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.record_batch([pa.concat_arrays(pieces) for pieces in columns], schema=batches[0].schema)


def gathered(batches: Batches, size: int) -> Iterator[list[pa.RecordBatch]]:
    """The batches in groups of about `size` bytes."""
    waiting, total = [], 0
    for batch in batches:
        waiting.append(batch)
        total += batch.nbytes
        if total >= size:
            yield waiting
            waiting, total = [], 0
    if waiting:
        yield waiting


def in_pieces(content: pa.Buffer) -> pa.BinaryArray:
    """Bytes as small values. Spark sizes its batches by rows, and is slow to fill large ones."""
    cuts = np.array([*range(0, len(content), _PIECE_BYTES), len(content)], np.int32)
    return pa.Array.from_buffers(pa.binary(), len(cuts) - 1, [None, pa.py_buffer(cuts), content])


def joined(pieces: Sequence[pa.BinaryArray]) -> pa.Buffer:
    """The bytes of all values, copied to an address that is aligned, as Arrow's numbers must be."""
    return pa.concat_arrays(pieces).buffers()[2]


def conformed(columns: Iterable[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    """A batch of `schema`, from columns that may differ from it in nullability or in the width of offsets."""
    pairs = zip(columns, schema.types, strict=True)
    return pa.record_batch([each if each.type == to else each.cast(to) for each, to in pairs], schema=schema)
