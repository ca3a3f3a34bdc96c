"""Which episodes of a log without end flags were cut off by its end. The times of their steps tell.

An episode that has been silent for as long as the episodes' longest usual gap has ended. The others may go
on. This takes one pass over the keys and the reward, and only histograms reach the driver.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from numpy.typing import NDArray
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F

from timeloom.pipeline.config.etl import ValidateSettings
from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.spark.episodes.filters import within
from timeloom.pipeline.spark.expressions import holds
from timeloom.pipeline.spark.session.restrictions import cached
from timeloom.pipeline.thresholds import THRESHOLDS

_EPOCH = date(1970, 1, 1)
_DAY = 86_400 * 10**6
_TIMESTAMPS = range(10**14, 10**16)
"""Sequence numbers that are microseconds, of the years 1973 to 2286."""
_BINS_PER_GAP, _MOST_BINS = 32, 4000
_NO_FLAGS = "the table has no end flags"
_ALL_TERMINAL = f"{_NO_FLAGS}, so each episode's last row is terminal (change that with --episode-end)"


@dataclass(frozen=True)
class _Clock:
    """What tells the time of a row: `ds` in days since 1970, or `sequence_number`."""

    column: str

    @property
    def is_daily(self) -> bool:
        return self.column == "ds"

    @property
    def time(self) -> Column:
        return (
            F.unix_date(F.expr("try_cast(ds AS date)")).cast("long") if self.is_daily else F.col(self.column)
        )

    def moment(self, time: int) -> str:
        if self.is_daily or time in _TIMESTAMPS:
            return str(_EPOCH + timedelta(time if self.is_daily else time // _DAY))
        return f"sequence number {time:,}"

    def duration(self, length: int, at: int) -> str:
        if self.is_daily or at in _TIMESTAMPS:
            days = length if self.is_daily else length / _DAY
            return f"{days:.3g} day{'s' * (days != 1)}"
        return f"{length:,} sequence number{'s' * (length != 1)}"


@dataclass(frozen=True)
class _Survey:
    """What the episodes show as a whole."""

    episodes: int
    lasting: int
    """Episodes that have steps at several times."""
    gap: int
    """The longest usual gap between two steps."""
    start: int
    stop: int
    counts_steps: bool
    """Nearly all episodes start at the same low number, so their times cannot be compared."""

    def is_one_day(self, clock: _Clock) -> bool:
        if clock.is_daily:
            return self.start == self.stop
        return self.start in _TIMESTAMPS and self.stop - self.start < _DAY


@dataclass(frozen=True)
class _LastSteps:
    """A histogram of the episodes' last steps, latest first."""

    time: NDArray[np.int64]
    episodes: NDArray[np.int64]
    rewards: NDArray[np.float64]
    """[bins, 4] Sums of the last step's absolute reward, its square, the earlier ones, and their number."""

    def between(self, after: int, until: int | None = None) -> int:
        return int(self.episodes[(self.time > after) & (until is None or self.time <= until)].sum())

    def log_end(self, gap: int) -> int:
        """The latest time, apart from a few stray rows that are dated after the rest."""
        so_far = np.cumsum(self.episodes)
        in_a_gap = so_far[np.searchsorted(-self.time, gap - self.time) - 1] - so_far + self.episodes
        return int(self.time[np.argmax(so_far >= THRESHOLDS.stray_share * in_a_gap.max())])

    def piles_up(self, at: int, width: int) -> bool:
        """Whether clearly more episodes stop in the `width` up to `at` than in the one before."""
        here, before = self.between(at - width, at), self.between(at - 2 * width, at - width)
        return bool(here - THRESHOLDS.ending_stderrs * here**0.5 > THRESHOLDS.ending_excess * before)

    def pays_at_the_end(self, after: int) -> bool:
        """Whether these episodes' last steps hold most of their reward, as only true ends do."""
        last, squares, earlier, steps = self.rewards[self.time > after].sum(axis=0)
        count = self.between(after)
        at_least = last - THRESHOLDS.ending_stderrs * max(0, squares - last**2 / count) ** 0.5
        return bool(steps and at_least > earlier * max(1, THRESHOLDS.ending_excess * count / steps))


def ended_by_time(
    rows: DataFrame, has_ds: bool, settings: ValidateSettings
) -> tuple[Column | bool, list[str]]:
    """Whether an episode's last row is terminal, and a note of what was assumed."""
    in_view = rows.where(within(settings.days_to_read()))
    end, notes = latest_end(lambda column: _episodes(in_view, _Clock(column)), has_ds, settings)
    return holds(_Clock(end[0]).time <= end[1]) if end else True, notes


def clocks(has_ds: bool) -> list[str]:
    """The columns that may tell time. The first with any values does."""
    return ["ds"] * has_ds + ["sequence_number"]


def latest_end(
    episodes_by: Callable[[str], DataFrame], has_ds: bool, settings: ValidateSettings
) -> tuple[tuple[str, int] | None, list[str]]:
    """The column that tells time and the latest time of a terminal row, if there is a limit; and a note.

    `episodes_by` gives what `_episodes` does, for such a column.
    """
    for clock in map(_Clock, clocks(has_ds)):
        with cached(episodes := episodes_by(clock.column)):
            if survey := _survey(episodes):
                latest, notes = _rule(episodes, survey, clock, settings)
                return None if latest is None else (clock.column, latest), notes
    return None, [_ALL_TERMINAL]


def _rule(
    episodes: DataFrame, survey: _Survey, clock: _Clock, settings: ValidateSettings
) -> tuple[int | None, list[str]]:
    is_cut = settings.has_dates or settings.ended_after is not None  # That needs no evidence.
    if settings.has_dates and not settings.ended_after and survey.is_one_day(clock):
        raise UsageError(
            f"{_NO_FLAGS}, and one day cannot show whether episodes go on. Add --lookahead-days, or say what "
            "a last row is: --episode-end truncated if episodes may go on, or --episode-end terminal."
        )
    gap = settings.ended_after or survey.gap
    if not gap or not (is_cut or _may_be_endless(survey, clock)):
        return None, [_ALL_TERMINAL]
    stops = _last_steps(episodes, gap)
    end = stops.log_end(gap)
    latest = end - gap  # The last step of an episode that has ended is no later.
    if clock.is_daily and not settings.ended_after and latest > survey.start and stops.piles_up(latest, 1):
        latest -= 1  # The last day is incomplete.
    cut = stops.between(latest)
    found = f"{cut:,} of {survey.episodes:,} episodes run into the log's end at {clock.moment(end)}"
    if not is_cut:
        share, piles_up = cut / survey.episodes, stops.piles_up(end, end - latest)
        if not (share > 0.5 or piles_up) or stops.pays_at_the_end(latest):
            return None, [_ALL_TERMINAL]
        if share < THRESHOLDS.min_cut_off_share:
            return None, [_ALL_TERMINAL, f"{found}. If they go on, --set ended_after={end - latest}"]
    silence = clock.duration(end - latest, end)
    others = f" The others had no step in its last {silence}, and are terminal." * (cut < survey.episodes)
    return latest, [
        f"{_NO_FLAGS}, and {found}, so they count as cut off (truncated).{others} "
        "If every episode truly ends, use --episode-end terminal"
    ]


def _may_be_endless(survey: _Survey, clock: _Clock) -> bool:
    if survey.episodes < THRESHOLDS.min_endless_episodes or survey.is_one_day(clock):
        return False
    tells_time = not survey.counts_steps and 2 * survey.gap <= survey.stop - survey.start
    return 2 * survey.lasting > survey.episodes and (clock.is_daily or tells_time)


def _episodes(rows: DataFrame, clock: _Clock) -> DataFrame:
    """Each episode's first and last time, its longest gap, and the sizes of its rewards."""
    time, order = F.col("time"), Window.partitionBy("mdp_id").orderBy("time", "sequence_number", "size")
    size = F.when(F.abs("reward") <= 1e20, F.abs("reward")).otherwise(0.0)
    steps = rows.select("mdp_id", "sequence_number", clock.time.alias("time"), size.alias("size"))
    steps = steps.where((F.col("mdp_id") != "") & time.between(1 - 2**62, 2**62 - 1))
    steps = steps.withColumn("gap", F.lead(time).over(order) - time)
    is_last = F.isnull("gap")
    return steps.groupBy("mdp_id").agg(
        F.min(time).alias("first"),
        F.max(time).alias("last"),
        F.coalesce(F.max("gap"), F.lit(0)).alias("gap"),
        F.sum(F.when(is_last, F.col("size"))).alias("last_reward"),
        F.sum(F.when(is_last, 0.0).otherwise(F.col("size"))).alias("earlier_rewards"),
        F.count("gap").alias("earlier_steps"),
    )


def _survey(episodes: DataFrame) -> _Survey | None:
    first, gap = F.col("first"), F.col("gap")
    origins = {"from_0": first == 0, "from_1": first == 1, "from_gap": first == gap}
    bins: list[Row] = (
        episodes.groupBy(F.ceil(F.log2(gap + 1) * _BINS_PER_GAP))
        .agg(
            F.count("*").alias("episodes"),
            F.max(gap).alias("gap"),
            F.min(first).alias("start"),
            F.max("last").alias("stop"),
            *(F.count_if(starts_there & (gap > 0)).alias(name) for name, starts_there in origins.items()),
        )
        .collect()
    )
    if not bins:
        return None
    bins.sort(key=lambda each: each.gap)
    count, lasting = sum(each.episodes for each in bins), sum(each.episodes for each in bins if each.gap)
    # Where few episodes last, those few do not set the gap.
    longer = count - np.cumsum([each.episodes for each in bins])
    unusual = 1 - THRESHOLDS.usual_share
    usual = 0 if lasting <= unusual * count else bins[np.argmax(longer <= unusual * lasting)].gap
    alike = max(sum(each[name] for each in bins) for name in origins)
    start, stop = min(each.start for each in bins), max(each.stop for each in bins)
    return _Survey(count, lasting, usual, start, stop, alike >= THRESHOLDS.usual_share * lasting)


def _last_steps(episodes: DataFrame, gap: int) -> _LastSteps:
    width, reward = max(1, gap // _BINS_PER_GAP), F.col("last_reward")
    sums = map(F.sum, (reward, reward * reward, F.col("earlier_rewards"), F.col("earlier_steps")))
    bins = episodes.groupBy((F.col("last") - F.pmod("last", F.lit(width))).alias("bin"))
    latest = bins.agg(F.max("last"), F.count("*"), *sums).orderBy(F.desc("bin")).take(_MOST_BINS)
    _, time, counts, *rewards = zip(*latest, strict=True)
    return _LastSteps(np.array(time), np.array(counts), np.array(rewards, np.float64).T)
