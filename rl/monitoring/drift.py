"""Holds one feature's later values against its training profile.

A change counts if chance cannot explain it, which decides in a small log, and if it is large enough to
matter, which decides in a large one. Chance is shared among all tests by Bonferroni's rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtri

from timeloom.pipeline.formats.problems import quoted
from timeloom.rl.cpe.data.discounting import Bools, Floats
from timeloom.rl.monitoring.profiles import (
    MOST_LABELS,
    Categories,
    Histogram,
    Numbers,
    Profile,
    histogram,
    labelled,
)
from timeloom.rl.monitoring.schema import Bin, DriftKind
from timeloom.rl.monitoring.series import Observed, Series
from timeloom.rl.monitoring.shares import Change, compare_shares
from timeloom.rl.report.rendering import number

_FOLD = 10
"""A set of values that becomes so many times as common or as rare needs that much less of `min_drift`."""
_REST_FACTOR = 3
"""Among the few values other than a usual one, a change must be so many times `min_drift`."""
_SAME_SHARE = 3
"""A category's new name is within this factor of its old share."""
_NOVEL_SHARE, _PILED_SHARE = 0.05, 0.25
"""No policy is excused for so many rows where training had none, or where it had under a tenth as many."""
_SHOWN_BINS = 6


@dataclass(frozen=True)
class Limits:
    alpha: float
    """The chance of a false alarm that one feature may take."""
    min_drift: float


@dataclass(frozen=True)
class Shift:
    kind: DriftKind
    size: float
    message: str
    may_be_policy: bool = False
    """The values are of a kind that training had, so acting otherwise could lead to them."""
    bins: list[Bin] = field(default_factory=list)


def shifts(profile: Profile, observed: Observed, limits: Limits) -> Iterator[Shift]:
    """At most one of its missing share, and one of its values."""
    tests = 1 + len(profile.numbers) + bool(profile.categories)
    limits = Limits(limits.alpha / tests, limits.min_drift)
    if missing := _missing(profile, observed, limits):
        yield missing
    found = []
    if profile.categories and len(observed.categories):
        found.append(_categories(profile.categories, observed, limits))
    for name, numbers in profile.numbers.items():
        if series := observed.numbers.get(name):
            found.append(_numbers(name, numbers, series, observed.match.learned.offset, limits))
    if moved := [each for each in found if each]:
        yield min(moved, key=lambda each: each.may_be_policy)


def percent(share: float) -> str:
    return f"{share:.0%}" if share == 0 or 0.095 <= share <= 0.99 or share == 1 else f"{100 * share:.3g}%"


def _is_clear(change: Change, alpha: float, tests: int | None = None) -> Bools:
    return np.asarray(change.deviance > chdtri(1, alpha / (tests or len(change.deviance))))


def _rose(before: Floats, now: Floats, least: float) -> Bools:
    return np.asarray((now >= _FOLD * before) & (now - before >= least))


def _is_large(change: Change, least: float) -> Bools:
    before, now = change.before, change.now
    is_large = np.abs(now - before) >= least
    for old, new in ((before, now), (now, before), (1 - before, 1 - now), (1 - now, 1 - before)):
        is_large |= _rose(old, new, least / _FOLD)
    return np.asarray(is_large)


def _is_novel(change: Change, is_clear: Bools) -> bool:
    """Whether many rows lie where training had next to none."""
    sides = ((change.before, change.now), (1 - change.before, 1 - change.now))
    novel = (((old == 0) & (new >= _NOVEL_SHARE)) | _rose(old, new, _PILED_SHARE) for old, new in sides)
    return any((each & is_clear).any() for each in novel)


def _missing(profile: Profile, observed: Observed, limits: Limits) -> Shift | None:
    change = compare_shares(profile.missing, observed.raw.share(observed.is_missing))
    before, now = float(change.before[0]), float(change.now[0])
    size = abs(now - before) / max(
        1 - before, 1 - now, 1e-300
    )  # Of the values, which a sparse one has few of.
    is_large = size >= limits.min_drift or _is_large(change, limits.min_drift)[0]
    if not (is_large and _is_clear(change, limits.alpha)[0]):
        return None
    if observed.match.stored is None:
        return Shift(
            "absent",
            1.0,
            f"has no value in this log, and had one in {percent(1 - before)} of the training rows",
        )
    word = "empty" if observed.match.learned.is_list else "missing"
    message = f"is {word} in {percent(now)} of the rows, against {percent(before)} in training"
    return Shift("missing", size, message, now < before, [Bin(label=word, before=before, now=now)])


def _numbers(name: str, before: Numbers, series: Series, offset: float, limits: Limits) -> Shift | None:
    parts = [(name, before.whole, series, limits.min_drift)]
    if before.rest and before.usual is not None and (rest := series[series.values != before.usual]):
        least = limits.min_drift * min(_REST_FACTOR, 1 / before.rest_share)
        parts.append((f"{name} other than {number(before.usual + offset)}", before.rest, rest, least))
    found = []
    for what, old, values, least in parts:
        new = histogram(values, offset, old.edges)
        change = compare_shares(old.shares, new.shares)
        is_clear = _is_clear(change, limits.alpha / len(parts))
        if (moved := is_clear & _is_large(change, least)).any():
            size = float(np.abs(change.now - change.before)[moved].max())
            message = _describe(what, old, new, change, size, offset)
            found.append(
                Shift(
                    "distribution", size, message, not _is_novel(change, is_clear), _bins(old, change, offset)
                )
            )
    return min(found, key=lambda each: (each.may_be_policy, -each.size), default=None)


def _describe(what: str, old: Histogram, new: Histogram, change: Change, size: float, offset: float) -> str:
    outside = float(change.now[0] + 1 - change.now[len(old.edges) - 1])
    was, now = (" to ".join(dict.fromkeys(map(number, each.middle))) for each in (old, new))
    message = f"has {percent(size)} of its {what} elsewhere"
    if was != now:
        message += f": the middle 80% are {now}, against {was} in training"
    if outside >= size / 2:
        span = f"{number(old.lowest)} to {number(old.edges[-1] + offset)}"
        message += f", and {percent(outside)} lie outside the training range of {span}"
    if old.magnitudes and new.magnitudes:
        ratios = np.divide(new.magnitudes, old.magnitudes)
        if ratios.max() < 1.5 * ratios.min() and not 0.5 < (factor := float(np.median(ratios))) < 2:
            message += f". They are about {number(float(f'{factor:.2g}'))} times what they were"
            message += ", as after a change of unit"
    return message


def _bins(old: Histogram, change: Change, offset: float) -> list[Bin]:
    """A few ranges with about equal shares in training, and those outside it if they now have rows."""
    count = len(old.edges)
    below = change.before[:count]
    cuts = np.unique([0, *np.searchsorted(below, np.arange(1, _SHOWN_BINS) / _SHOWN_BINS - 1e-6), count - 1])
    ends = [f"{old.edges[at] + offset:.4g}" for at in cuts]
    labels = ["below the range", *(f"up to {end}" for end in ends[1:]), "above the range"]
    before, now = (np.diff([0, *each[cuts], 1]).clip(0, 1) for each in (change.before, change.now))
    return [
        Bin(label=a, before=b, now=c) for a, b, c in zip(labels, before, now, strict=True) if max(b, c) > 1e-6
    ]


def _categories(known: Categories, observed: Observed, limits: Limits) -> Shift | None:
    names, change, tests = _category_change(known, observed)
    feature, (before, now, _), least = observed.match.learned, change, limits.min_drift
    is_clear, rest = _is_clear(change, limits.alpha / 2, tests), len(known.labels)
    is_clear[rest] &= now[rest] > before[rest]  # Its share in training is only an upper bound.
    # Items come and go, so in a list only a large change counts.
    floor = least if feature.is_list else least / _FOLD
    new, gone = is_clear & _rose(before, now, floor), is_clear & _rose(now, before, floor)
    new[rest] = is_clear[rest] and (new[rest] or now[rest] - before[rest] >= least)
    if not feature.is_list and (pair := _renamed(change, rest, limits.alpha / 2 / tests**2, floor / _FOLD)):
        gone[pair[0]] = new[pair[1]] = True
    is_number = not (feature.categories or feature.is_list)
    moved = new | gone | (is_clear & (np.abs(now - before) >= least) & (not is_number))
    if not moved.any() or (is_number and feature.type not in ("enum", "binary") and not new.any()):
        return None
    if (new[rest + 1 :] * now[rest + 1 :]).sum() >= now[rest] - before[rest] - floor:
        new[rest] = moved[rest] = False  # The new ones that have a name account for it.
    gain = np.where(moved & ((np.arange(len(now)) <= rest) | ~moved[rest]), now - before, 0)
    order = [at for at in np.argsort(-np.abs(now - before), kind="stable") if moved[at]]
    parts = [
        f"{names[at]} has {percent(now[at])} of the values, against {percent(before[at])}" for at in order[:3]
    ]
    lead = "has other ids" if feature.is_list else "has other values" if is_number else "has other categories"
    is_mix = not (new | gone).any()
    message = f"{'has another mix' if is_mix else lead}: {'; '.join(parts)} in training"
    message += f"; and {len(order) - 3:,} more moved" * (len(order) > 3)
    shown = [*order, *(at for at in np.argsort(-before[:rest], kind="stable") if not moved[at])][:_SHOWN_BINS]
    return Shift(
        "distribution" if is_mix or (is_number and feature.type not in ("enum", "binary")) else "categories",
        float(min(1, max(gain.clip(min=0).sum(), -gain.clip(max=0).sum()))),
        message,
        not (new[rest:].any() or _is_novel(change, moved)),
        [Bin(label=names[at].strip('"'), before=before[at], now=now[at]) for at in shown],
    )


def _category_change(known: Categories, observed: Observed) -> tuple[list[str], Change, int]:
    """The sets are the known labels, all others together, and the commonest of those. Also counts tests."""
    series, (labels, place) = observed.categories, labelled(observed)
    cells = {label: at for at, label in enumerate(known.labels)}
    rest = len(cells)
    cell = np.array([cells.get(label, rest) for label in labels.tolist()])
    unknown = np.flatnonzero(cell == rest)
    named = unknown[np.argsort(-np.bincount(place, series.weight)[unknown], kind="stable")[:MOST_LABELS]]
    cell[named] = rest + 1 + np.arange(len(named))
    sets = np.eye(rest + 1 + len(named), dtype=bool)
    sets[rest, rest:] = True
    before = known.shares.padded(np.full(len(named), known.largest_unlisted))
    show = quoted if observed.match.learned.categories else str
    names = [*map(show, known.labels), "the rare or new", *map(show, labels[named].tolist())]
    return names, compare_shares(before, series.shares(cell[place], sets)), known.distinct + len(unknown) + 1


def _renamed(change: Change, rest: int, alpha: float, least: float) -> tuple[int, int] | None:
    """A category that is gone and a new one of about its share, which together are clear, if neither is."""
    before, now = change.before[:rest, None], change.now[rest + 1 :]
    are_alike = (now <= _SAME_SHARE * before) & (before <= _SAME_SHARE * now) & (now >= least)
    are_alike &= (change.now[:rest, None] == 0) & (change.before[rest + 1 :] <= now / _FOLD)
    together = np.where(are_alike, change.deviance[:rest, None] + change.deviance[rest + 1 :], 0)
    if together.max(initial=0) <= chdtri(2, alpha):
        return None
    gone, new = divmod(int(together.argmax()), len(now))
    return gone, rest + 1 + new
