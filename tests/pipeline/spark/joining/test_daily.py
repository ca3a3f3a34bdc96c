"""Runs over a range of days."""

import numpy as np
import pandas as pd
import pytest

from timeloom.pipeline.errors import DataError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.spark import prepare
from timeloom.pipeline.spark.joining.days import Lateness, Span

START = pd.Timestamp("2026-03-01", tz="UTC")


def day(number):
    return f"2026-03-{number:02d}"


def events(rng, count):
    at = START + pd.to_timedelta(rng.integers(0, 12 * 86_400, count), "s")
    return pd.DataFrame({"user": rng.integers(0, 30, count), "at": at, "ds": at.strftime("%Y-%m-%d")})


def test_daily_runs_equal_a_backfill_and_open_only_their_days(stored, joined, spark, tmp_path):
    rng = np.random.default_rng(1)
    decisions = events(rng, 600).assign(n=range(600), action=rng.choice(["a", "b"], 600))
    outcomes = events(rng, 300).assign(amount=rng.normal(size=300))
    snapshots = events(rng, 200).drop(columns="at").drop_duplicates()
    snapshots["f_x"] = rng.normal(size=len(snapshots))
    tables = {"decisions": decisions, "outcomes": outcomes, "snapshots": snapshots}
    source, *others = (stored(name, table, "ds") for name, table in tables.items())
    settings = {"value": "amount", "window": "1d", "max_age": "2d", "snapshots": others[1]}
    settings["outcomes"] = [others[0], {"input": others[0], "credit": "even", "prefix": "even_"}]

    def run_on_its_days(number):
        """All other files are unreadable meanwhile."""
        needed = {"decisions": (-1, 1), "outcomes": (0, 1), "snapshots": (-3, -1)}
        spoiled = {
            file: file.read_bytes()
            for name, (first, last) in needed.items()
            for file in (tmp_path / name).glob("*/*")
            if not f"ds={day(number + first)}" <= file.parent.name <= f"ds={day(number + last)}"
        }
        for file in spoiled:
            file.write_bytes(b"not Parquet")
        found = joined(source, f"daily/ds={day(number)}", from_ds=day(number), to_ds=day(number), **settings)
        for file, content in spoiled.items():
            file.write_bytes(content)
        return found

    whole, backfill = joined(source, "backfill", from_ds=day(10), **settings)
    results, logs = zip(*map(run_on_its_days, (10, 11, 12)), strict=True)

    daily = pd.concat(logs[:2]).sort_values("n", ignore_index=True)
    pd.testing.assert_frame_equal(daily, backfill, check_exact=True)
    mature = decisions[
        (decisions["ds"] >= day(10)) & (decisions["at"] + pd.Timedelta("1D") <= outcomes["at"].max())
    ]
    assert list(backfill["n"]) == list(mature["n"])
    for key in ("decisions", "rows", "immature_rows", "unmatched_outcomes", "rows_without_snapshot"):
        assert sum(result[key] for result in results) == whole[key] > 0
    for key in ("rows", "credited", "immature"):
        assert sum(result["outcomes"][0][key] for result in results) == whole["outcomes"][0][key] > 0
    assert (results[2]["rows"], [each["check"] for each in results[2]["problems"]]) == (0, ["all_immature"])

    columns = {"mdp_id": "user", "sequence_number": "at", "reward": "amount"}
    prepared = prepare(tmp_path / "daily", tmp_path / "data", spark=spark, map=columns, features="f_*")
    assert (prepared["rows"], prepared["reward_sum"]) == (
        len(mature),
        pytest.approx(backfill["amount"].sum()),
    )
    assert Dataset.open(tmp_path / "data").manifest.ds_range == (day(10), day(11))

    next((tmp_path / "daily" / f"ds={day(10)}").glob("*.parquet")).unlink()
    with pytest.raises(DataError, match=r"the joined log is damaged: .* is missing"):
        prepare(tmp_path / "daily", tmp_path / "other", spark=spark, map=columns, features="f_*")


def test_lateness_counts_calendar_days():
    """In Paris, October 25 had 25 hours."""
    days = Span.of_days(("2026-10-26", "2026-10-26"), "Europe/Paris")
    times = days.before_arrival(Lateness(0, 1), "Europe/Paris")
    first, after = (pd.Timestamp(each).value // 1000 for each in ("2026-10-24 22:00Z", "2026-10-26 23:00Z"))
    assert times == Span(first, after - 1)
    assert times.partitions(Lateness(-1, 2), "Europe/Paris") == ("2026-10-24", "2026-10-28")


def test_rows_in_a_later_partition_than_their_time_are_found(stored, joined):
    def times(*texts):
        return pd.to_datetime([f"2026-03-{text}Z" for text in texts])

    decisions = {"n": [0, 1, 2], "user": [1, 1, 2], "at": times("02 23:00", "03 02:00", "02 22:00")}
    outcomes = {"user": [1, 1, 2, 1], "at": times("01 20:00", "02 23:30", "03 20:00", "05 01:00")}
    outcomes |= {"dt": [20260302, 20260303, 20260304, 20260305], "amount": [1, 2, 4, 8]}  # Days in Tokyo.

    result, log = joined(
        stored("decisions", decisions),
        outcomes={"input": stored("outcomes", outcomes, "dt"), "ds_column": "dt"},
        value="amount",
        window="1d",
        from_ds=day(2),
        to_ds=day(2),
        add_ds=True,
    )

    assert log[["n", "ds", "amount"]].to_numpy().tolist() == [[0, day(2), 2], [2, day(2), 4]]
    assert "from 0 to 1 days after" in result["notes"][0]


def test_lost_and_late_days_of_outcomes_do_not_pass_for_zeros(stored, joined):
    """Each hour has an order, but for the 5th, up to the 9th at 23:00. One is dated 2099."""
    hours = START + pd.to_timedelta(range(9 * 24), "h")
    orders = hours[hours.day != 5].append(pd.to_datetime(["2099-01-01 00:00Z"]))
    outcomes = pd.DataFrame({"user": 1, "at": orders, "ds": orders.strftime("%Y-%m-%d"), "amount": 1})
    decisions = pd.DataFrame({"n": range(len(hours)), "user": 1, "at": hours})
    table = {"input": stored("outcomes", outcomes, "ds"), "late_days": 2}
    settings = {"value": "amount", "window": "1h", "from_ds": day(2), "to_ds": day(9)}
    result, log = joined(stored("decisions", decisions), outcomes=table, **settings)
    assert log["at"].max() == pd.Timestamp("2026-03-07 22:00Z")
    [warning] = result["problems"]
    assert (warning["check"], day(5) in warning["message"]) == ("missing_outcomes", True)
