"""Cuts the rows into cells by their features: by one, by its change since the last step, or by two."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from timeloom.pipeline.features.id_slots import list_entries, positions_in
from timeloom.pipeline.features.sparse import sparse_feature, sparse_names
from timeloom.pipeline.leakage.sample import Array, Sample

MOST_VALUES = 255
"""A feature with no more values than this has a cell for each."""
_TAIL = 2.0 ** np.arange(-12, -6)
_LEVELS = np.concatenate([_TAIL, np.arange(1, 64) / 64, 1 - _TAIL])
_ROWS_FOR_CORRELATION = 2_000
MOST_PAIRED = 512
"""Pairs are sought among this many features."""
_MOST_DIFFERENCES = 16
_PREFIXES = np.arange(2**16, dtype=np.uint32) << 16
_UNDECIDED = 2**16 - 1


@dataclass(frozen=True)
class Partition:
    features: tuple[str, ...]
    """The features that decide a row's cell."""
    cell: Array
    """For each row, a small whole number. Neighbouring cells hold neighbouring values."""


def cells_of(values: Array) -> Array:
    """Quantile bins that get finer towards both ends. A common value has its own, and so has NaN."""
    ordered = np.sort(values)
    present = ordered[: np.searchsorted(ordered, np.nan)]
    edges = present[1:][present[1:] != present[:-1]]
    if len(edges) >= MOST_VALUES:
        lag = max(2, len(present) // 1024)
        common = np.unique(present[lag:][present[lag:] == present[:-lag]])
        counts = np.searchsorted(present, common, "right") - np.searchsorted(present, common)
        common = common[np.argsort(-counts, kind="stable")[:MOST_VALUES]]
        quantiles = present[(_LEVELS * len(present)).astype(int)]
        edges = np.unique(np.concatenate([quantiles, common, np.nextafter(common, np.inf)]))
    edges = np.append(edges, np.array(np.nan, values.dtype))  # NaN sorts last.
    return _binned(values, edges)


def _binned(values: Array, edges: Array) -> Array:
    """How many edges each value reaches. For most of many float32s, their first 16 bits tell."""
    if values.dtype != np.float32 or len(values) < len(_PREFIXES):
        return np.searchsorted(edges, values, "right").astype(np.uint16)
    near, far = (np.searchsorted(edges, (_PREFIXES | rest).view(np.float32), "right") for rest in (0, 0xFFFF))
    cell = np.where(near == far, near, _UNDECIDED).astype(np.uint16).take(values.view(np.uint32) >> 16)
    undecided = np.flatnonzero(cell == _UNDECIDED)
    cell[undecided] = np.searchsorted(edges, values[undecided], "right")
    return cell


def coarsened(cell: Array, most: int) -> Array:
    """At most `most` cells of about equal size, if there are over twice as many."""
    sizes = np.bincount(cell)
    if len(sizes) <= 2 * most:
        return cell.astype(np.intp)
    return np.asarray(((np.cumsum(sizes) - sizes / 2) * most // (len(cell) + 1)).astype(np.intp)[cell])


def dense_names(sample: Sample) -> list[str]:
    return [feature.name for feature in sample.layout.features if not feature.is_list]


def by_value(sample: Sample) -> list[Partition]:
    return _for_each_feature(sample, cells_of)


def by_change(sample: Sample) -> list[Partition]:
    """A counter that includes this very step tells little by its value, and all by its change."""

    def cells(values: Array) -> Array:
        return cells_of(np.where(sample.follows, _minus(values, np.roll(values, 1)), np.nan))

    return _for_each_feature(sample, cells) if sample.follows.mean() > 0.2 else []


def _for_each_feature(sample: Sample, cells: Callable[[Array], Array]) -> list[Partition]:
    with ThreadPoolExecutor() as threads:  # NumPy sorts and searches without the interpreter's lock.
        found = zip(dense_names(sample), threads.map(cells, sample.state), strict=True)
        return [Partition((name,), cell) for name, cell in found]


def by_difference(sample: Sample) -> Iterator[Partition]:
    """Two features that nearly agree may be one quantity, before the decision and after it."""
    names = dense_names(sample)[:MOST_PAIRED]
    if len(names) < 2:
        return
    some = sample.state[:MOST_PAIRED, :: 1 + len(sample) // _ROWS_FOR_CORRELATION]
    with np.errstate(all="ignore"):
        correlation = np.triu(np.nan_to_num(np.corrcoef(np.nan_to_num(some))), 1)
    for first, second in top_pairs(correlation - 0.7, _MOST_DIFFERENCES):
        yield Partition(
            (names[first], names[second]), cells_of(_minus(sample.state[first], sample.state[second]))
        )


def _minus(left: Array, right: Array) -> Array:
    """Half the difference, which has the same cells and cannot overflow."""
    return left / 2 - right / 2


def crossed(first: Partition, second: Partition) -> Partition:
    major, minor = coarsened(first.cell, 8), coarsened(second.cell, 8)
    return Partition(first.features + second.features, major * 16 + minor)


def top_pairs(scores: Array, most: int) -> Sequence[tuple[int, int]]:
    """The places of a square matrix's largest positive entries."""
    best = np.argsort(-scores, axis=None)[:most]
    return [divmod(int(place), len(scores)) for place in best if scores.flat[place] > 0]


@dataclass(frozen=True)
class IdList:
    """One id-list feature, as its entries end to end."""

    name: str
    row: Array
    id: Array
    """Renumbered from 0, with the most common id first."""
    score: Array

    def summaries(self, rows: int) -> Iterator[Partition]:
        """Partitions by the list's length, its total score, its first id and its last."""
        lengths = np.bincount(self.row, minlength=rows)
        ends, ids = np.cumsum(lengths), np.append(self.id, 0)
        first, last = (np.where(lengths > 0, ids[place], np.nan) for place in (ends - lengths, ends - 1))
        for values in (lengths, np.bincount(self.row, self.score, rows), first, last):
            yield Partition((self.name,), cells_of(values.astype(np.float32)))


def id_lists(sample: Sample) -> Iterator[IdList]:
    if not (names := [feature.name for feature in sample.layout.features if feature.is_list]):
        return
    counts, ids, scores = sample.matrix("id_counts"), sample.lists("ids")[0], sample.lists("id_scores")[0]
    row, owner = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(names))
    for position, name in enumerate(names):
        if (own := owner == position).any():
            yield IdList(name, row[own], by_frequency(ids[own]), scores[own])


@dataclass(frozen=True)
class SparseValues:
    """The entries of the sparse features that a model would read."""

    names: Sequence[str]
    row: Array
    feature: Array
    """A position in `names`."""
    value: Array
    level: Array
    """Whether the value is low, usual or high for its feature: 0, 1 or 2."""

    @classmethod
    def of(cls, sample: Sample) -> "SparseValues | None":
        if not (sparse := sparse_feature(sample.layout.features)) or not sparse.vocabulary:
            return None
        counts, ids, scores = sample.matrix("id_counts"), sample.lists("ids")[0], sample.lists("id_scores")[0]
        entries = list_entries(counts, ids, scores, counts.shape[1] - 1)
        feature = positions_in(sparse.vocabulary, entries.ids)
        (row, _, value), feature = entries.take(feature >= 0), feature[feature >= 0]
        standard = (value - np.take(sparse.centres, feature)) / np.take(sparse.scales, feature)
        return cls(sparse_names(sparse), row, feature, value, np.digitize(standard, (-0.4, 0.4)))

    def by_value(self, feature: int, rows: int) -> Partition:
        """The partition that the feature would have if it were dense."""
        values, own = np.full(rows, np.nan, np.float32), self.feature == feature
        values[self.row[own]] = self.value[own]
        return Partition((self.names[feature],), cells_of(values))


def by_frequency(values: Array) -> Array:
    """Each value's rank: 0 for the most common."""
    _, code, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(np.argsort(np.argsort(-counts, kind="stable"))[code])
