"""Spares an update the states of the days that it keeps, which are most of a wide log.

The dataset's files have them. The stored steps keep those that features are fitted to, and those of the last
days, and the ledger has the counts of the others.
"""

import json
from dataclasses import replace
from datetime import date, timedelta

from timeloom.pipeline.formats.dataset import Layout
from timeloom.pipeline.spark.audit.counts import Totals
from timeloom.pipeline.spark.dataset.chunked_steps import ChunkedSteps
from timeloom.pipeline.spark.dataset.sampling import rates_for
from timeloom.pipeline.spark.dataset.statistics import Statistics, Summary
from timeloom.pipeline.spark.kernels.samples import Sampler
from timeloom.pipeline.spark.kernels.stored_steps import TEXT, Thinning
from timeloom.pipeline.spark.preparing.ledger import Ledger, StaleError, Thinned

_FEWEST_FEATURES = 10
_WHOLE_DAYS = 2
"""The next day's rows are mostly linked to these, and late ones fall among them."""
_SPARE_SAMPLE = 1.5
"""A feature can become a third rarer before its sample needs a state that is gone."""


def with_thinned(statistics: Statistics, ledger: Ledger) -> Statistics:
    """The statistics with the counts and ranges of thinned states, which is all that dense features take."""
    states = statistics["state_features"]
    for day in ledger.thinned.values():
        for id, (count, low, high) in day.features.items():
            own = states.get(str(id))
            if not (own and own.count):
                states[str(id)] = Summary(count, low, high, 0, 0)
            elif count:
                states[str(id)] = replace(
                    own, count=own.count + count, low=min(own.low, low), high=max(own.high, high)
                )
    return statistics


def plan_thinning(
    steps: ChunkedSteps, totals: Totals, layout: Layout, statistics: Statistics, ledger: Ledger
) -> Thinning | None:
    """Which states to leave out from now on. Raises `StaleError` if one that is gone was needed."""
    dense = [feature for feature in layout.features if not feature.is_list]
    counts = {feature.id: statistics["state_features"][str(feature.id)].count for feature in dense}
    rates = rates_for(counts, steps.settings.normalization.sample_size)
    needs_all = (
        steps.source.is_timeline  # The audit compares each state with the one before.
        or steps.settings.table_check
        or totals.lowest_probability == 1
        or any(feature.is_sparse or feature.offset for feature in layout.features)
    )
    if ledger.has_thinned and (
        needs_all or any(rate > ledger.sampled_rates.get(id, 0) for id, rate in rates.items())
    ):
        raise StaleError("fitting the features needs more of the earlier days than it has stored")
    if needs_all or len(dense) < _FEWEST_FEATURES or not (ledger.filing and ledger.filing.days):
        return None
    spare = (
        ledger.sampled_rates
        if ledger.has_thinned
        else {id: _SPARE_SAMPLE * rate for id, rate in rates.items()}
    )
    first_whole = date.fromisoformat(str(totals.highest_day)) - timedelta(_WHOLE_DAYS - 1)
    sampler = Sampler(layout.actions.kind, steps.settings.eval_from_ds, "state_features", spare)
    return Thinning(first_whole.isoformat(), sampler)


def after_thinning(steps: ChunkedSteps, thinning: Thinning, ledger: Ledger) -> Ledger:
    """The ledger with the rows that `thinning` takes."""
    days = dict(ledger.thinned)
    for (text,) in steps.chunks.map(thinning.summaries, TEXT).collect():
        digests, features = json.loads(text)
        for day, digest in digests.items():
            before = days.get(day, Thinned())
            merged = dict(before.features)
            for id, (count, low, high) in features.get(day, {}).items():
                had, lowest, highest = merged.setdefault(int(id), (0, 0.0, 0.0))
                if count:
                    ends = (low, high, *((lowest, highest) if had else ()))
                    merged[int(id)] = had + int(count), min(ends), max(ends)
            days[day] = Thinned(digest=before.digest ^ digest, features=merged)
    return ledger.model_copy(update={"thinned": days, "sampled_rates": dict(thinning.sampler.rates)})
