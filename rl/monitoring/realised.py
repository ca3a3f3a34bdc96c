"""What the served episodes earned: against the report's promise, by day, and against a held-out group."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from timeloom.rl.cpe.data.discounting import Bools, Discounting
from timeloom.rl.monitoring.holdout import HeldOutRows, MarkedRows
from timeloom.rl.monitoring.returns import Cohort, Mean, row_mean
from timeloom.rl.monitoring.schema import Contrast, Day, Holdout, Outcome, Realised
from timeloom.rl.monitoring.steps import Steps
from timeloom.rl.report.schema import Findings, Interval, Report

_LEAST_UNITS = 10
_MOST_MIXED = 0.01
_MOST_DAYS = 400


@dataclass(frozen=True)
class _Output:
    """The reward, or a metric."""

    name: str
    column: int
    promise: Findings | None
    largest: float = 0.0


def realise(
    steps: Steps,
    metrics: tuple[str, ...],
    discounting: Discounting,
    report: Report | None,
    held_out: HeldOutRows | None,
    largest_reward: float,
) -> tuple[Realised | None, list[str]]:
    """The realised figures, unless every episode is held out, and notes on them."""
    order, episodes = steps.episodes(discounting)
    held_out_rows = episodes.total(steps.is_held_out[order].astype(np.float64))
    served, others, notes = Cohort(episodes, held_out_rows == 0), Cohort(episodes, held_out_rows > 0), []
    if not served.is_own.any():
        return None, ["Every episode has held-out rows, so there is no realised value."]
    marker = held_out if isinstance(held_out, MarkedRows) else None
    is_mixed = others.is_own & (held_out_rows < episodes.lengths)
    has_holdout = min(len(np.unique(episodes.unit[each.is_own])) for each in (served, others)) >= _LEAST_UNITS
    if marker and is_mixed.sum() > _MOST_MIXED * others.is_own.sum():
        # Long episodes are the likelier to have a held-out row, so neither group stands for the whole.
        notes.append(
            f"{marker.name} changes within episodes, so the realised value is of all of them together."
        )
        served, has_holdout = Cohort(episodes, np.ones(len(held_out_rows), bool)), False
    elif marker and not has_holdout:
        notes.append(
            f"holdout={marker.setting} leaves a group of under {_LEAST_UNITS} units, too few to compare."
        )
    followed = [each.followed_for() for each in (served, others)[: 1 + has_holdout]]
    horizon = min(filter(None, [*followed, discounting.horizon]), default=None)
    is_comparable = horizon == discounting.horizon and served.is_own.sum() >= _LEAST_UNITS
    if report and horizon != discounting.horizon:
        unit = "time units" if discounting.time_unit else "decisions"
        span = f"{report.horizon:,} {unit}" if report.horizon else "whole episodes"
        notes.append(
            f"The report's promise is of {span}, and this log follows episodes for {horizon:,} {unit}, "
            f"so the two are not compared. Monitor more days, or evaluate again with --horizon {horizon}."
        )
    outputs = [_Output("reward", 0, report, largest_reward)] + [
        _Output(name, at, report.metrics.get(name) if report else None)
        for at, name in enumerate(metrics, 1)
        if not (marker and marker.name == name)
    ]

    def mean(cohort: Cohort, output: _Output) -> Mean:
        return cohort.mean_return(steps.outcomes[order, output.column], horizon, output.largest)

    own = [mean(served, each) for each in outputs]
    reward, *rest = (
        _outcome(found, each.promise.headline if each.promise else None, is_comparable)
        for found, each in zip(own, outputs, strict=True)
    )
    holdout = None
    if has_holdout:
        theirs = [mean(others, each) for each in outputs]
        gain, *changes = (
            Contrast(
                held_out=b.interval,
                difference=_outcome(a - b, each.promise.difference if each.promise else None, is_comparable),
            )
            for a, b, each in zip(own, theirs, outputs, strict=True)
        )
        holdout = Holdout(
            **dict(gain),
            marker=marker.setting if marker else None,
            episodes=int(others.is_own.sum()),
            metrics={each.name: found for each, found in zip(outputs[1:], changes, strict=True)},
        )
    realised = Realised(
        **dict(reward),
        gamma=discounting.gamma,
        horizon=horizon,
        time_unit=discounting.time_unit,
        episodes=int(served.is_own.sum()),
        rows=int(episodes.lengths[served.is_own].sum()),
        sampled_share=steps.sampled_share,
        cut_off_share=float(served.is_cut.sum() / served.is_own.sum()),
        metrics={each.name: found for each, found in zip(outputs[1:], rest, strict=True)},
        by_day=list(_days(steps, outputs)),
        holdout=holdout,
    )
    return realised, notes


def _outcome(found: Mean, promised: Interval | None, is_comparable: bool) -> Outcome:
    outcome = Outcome(**dict(found.interval))
    if promised is None or promised.lower is None or promised.upper is None:
        return outcome
    status = None
    if is_comparable and math.isfinite(found.margin):
        slack = found.margin + 1e-9 * abs(found.value)
        status = (
            "below"
            if found.value + slack < promised.lower
            else "above"
            if found.value - slack > promised.upper
            else "within"
        )
    plain = Interval(value=promised.value, lower=promised.lower, upper=promised.upper)
    return outcome.model_copy(update={"promised": plain, "status": status})


def _days(steps: Steps, outputs: list[_Output]) -> Iterator[Day]:
    def mean(rows: Bools, output: _Output) -> Interval:
        return row_mean(
            steps.outcomes[rows, output.column], steps.unit[rows], steps.weight[rows], output.largest
        ).interval

    for day, place in sorted((day, place) for place, day in enumerate(steps.days) if day)[-_MOST_DAYS:]:
        served, others = ((steps.day == place) & (steps.is_held_out == each) for each in (False, True))
        if served.any():
            yield Day(
                ds=day,
                rows=int(served.sum()),
                reward=mean(served, outputs[0]),
                metrics={each.name: mean(served, each) for each in outputs[1:]},
                held_out_reward=mean(others, outputs[0]) if others.any() else None,
            )
