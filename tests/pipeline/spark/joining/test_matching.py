"""Which outcome and snapshot goes to which decision. Each key of a table is a case of its own."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from timeloom.pipeline.spark import build_log

START = pd.Timestamp("2026-03-01", tz="UTC")
HOUR = pd.Timedelta(hours=1)
CASES = 400


def hours(*numbers):
    return [START + number * HOUR for number in numbers]


def events(rng, most, distinct):
    """Up to `most` rows for each case, on so few hours that ties and exact window ends are common."""
    counts = rng.integers(0, most + 1, CASES)
    rows = pd.DataFrame({"user": np.repeat(np.arange(CASES), counts)})
    rows["at"] = START + pd.to_timedelta(rng.integers(0, 30, len(rows)), "h")
    rows["at"] += pd.to_timedelta(rng.choice([0, 0, 0, 1, -1], len(rows)), "us")
    rows = rows.drop_duplicates() if distinct else rows
    return rows.sample(frac=1, random_state=0, ignore_index=True).assign(n=lambda rows: rows.index)


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    decisions, outcomes, snapshots = events(rng, 8, True), events(rng, 10, False), events(rng, 6, True)
    outcomes["amount"] = np.where(rng.random(len(outcomes)) < 0.1, np.nan, rng.normal(5, 5, len(outcomes)))
    snapshots["f_x"] = np.where(rng.random(len(snapshots)) < 0.3, np.nan, rng.normal(size=len(snapshots)))
    return decisions, outcomes.drop(columns="n"), snapshots.rename(columns={"n": "f_id"})


def test_it_equals_merge_asof(tables, stored, joined):
    decisions, outcomes, snapshots = (table.sort_values("at") for table in tables)
    owners = pd.merge_asof(outcomes, decisions.assign(decided=decisions["at"]), on="at", by="user")
    owners["delay"] = owners["at"] - owners["decided"]
    credited = pd.merge_asof(outcomes, decisions, on="at", by="user", tolerance=4 * HOUR)
    expected = pd.merge_asof(decisions, snapshots, on="at", by="user", tolerance=6 * HOUR)
    expected["amount"] = expected["n"].map(credited.groupby("n")["amount"].sum()).fillna(0)
    expected = expected[expected["at"] + 4 * HOUR <= outcomes["at"].max()].sort_values("n", ignore_index=True)

    result, log = joined(
        stored("decisions", tables[0]),
        outcomes=stored("outcomes", tables[1]),
        value="amount",
        window="4h",
        snapshots=stored("snapshots", tables[2]),
        snapshot_time="at",
        max_age="6h",
    )

    assert list(log) == ["user", "at", "n", "amount", "f_id", "f_x"]
    pd.testing.assert_frame_equal(log, expected[list(log)], check_dtype=False, rtol=1e-12)
    assert (expected["f_id"].notna() & expected["f_x"].isna()).sum() > 100
    assert (owners["delay"] == 4 * HOUR).sum() > 10
    assert [
        result[key] for key in ("rows", "immature_rows", "unmatched_outcomes", "rows_without_snapshot")
    ] == [
        len(expected),
        len(decisions) - len(expected),
        credited["n"].isna().sum(),
        expected["f_id"].isna().sum(),
    ]
    (table,) = result["outcomes"]
    is_written = credited["n"].isin(expected["n"])
    assert (table["rows"], table["credited"]) == (len(outcomes), is_written.sum())
    ends = ["15m", "30m", "1h", "2h", "3h", "4h", "6h", "8h", "16h"]
    edges = [-HOUR, *(pd.Timedelta(end.replace("m", "min")) for end in ends), 99 * HOUR]
    delays = pd.cut(owners["delay"][is_written | credited["n"].isna()], edges).value_counts(sort=False)
    assert [tuple(each.values()) for each in table["delays"]] == [
        *zip([*ends, None], delays, [True] * 6 + [False] * 4, strict=True)
    ]


def test_first_and_even_credit_equal_a_range_join(tables, stored, joined):
    decisions, outcomes, _ = tables
    pairs = outcomes.reset_index().merge(decisions, on="user", suffixes=("", "_decided"))
    pairs["delay"] = pairs["at"] - pairs["at_decided"]
    short, long = (pairs[pairs["delay"].between(0 * HOUR, length * HOUR)] for length in (4, 7))
    first = short.loc[short.groupby("index")["delay"].idxmax()]
    shares = long["amount"] / long.groupby("index")["n"].transform("size")

    source = stored("outcomes", outcomes)
    result, log = joined(
        stored("decisions", decisions),
        outcomes=[
            {"input": source, "credit": "first", "prefix": "first_"},
            {"input": source, "credit": "even", "prefix": "even_", "window": "7h"},
        ],
        value="amount",
        window="4h",
        until="2026-03-09",
    )

    assert len(log) == len(decisions)
    for name, sums in (("first", first.groupby("n")["amount"]), ("even", shares.groupby(long["n"]))):
        np.testing.assert_allclose(log[f"{name}_amount"], log["n"].map(sums.sum()).fillna(0), atol=1e-12)
    assert [each["credited"] for each in result["outcomes"]] == [len(first), long["index"].nunique()]
    assert result["outcomes"][0]["delays"][5]["outcomes"] == (first["delay"] > 3 * HOUR).sum()


def test_ties_do_not_depend_on_the_order_of_the_input(spark):
    users = np.repeat(np.arange(40), 3)
    decisions = pd.DataFrame({"user": users, "at": START, "n": np.arange(120)})
    snapshots = pd.DataFrame({"user": users, "at": START, "f_x": np.arange(120)})
    outcomes = pd.DataFrame({"user": np.arange(40), "at": START})

    def log(step):
        given = [
            spark.createDataFrame(pa.Table.from_pandas(table[::step]))
            for table in (decisions, outcomes, snapshots)
        ]
        settings = {"key": "user", "time": "at", "window": "0s", "snapshot_time": "at"}
        return sorted(build_log(given[0], outcomes=given[1], snapshots=given[2], **settings).collect())

    assert (forwards := log(1)) == log(-1)
    assert [row.user for row in forwards if row.outcomes] == list(range(40))
    assert {row.n % 3 for row in forwards if row.outcomes} == {0, 1, 2}
    assert all(row.f_x // 3 == row.user for row in forwards)


def test_events_duplicates_ids_and_several_keys(stored, joined):
    decisions = {
        "n": [0, 1, 1, 2, 3],
        "user": ["a", "a", "a", "b", "b"],
        "item": [7, 8, 8, None, 7],
        "at": hours(0, 2, 2, 1, 30),
        "extra": [{"x": 1}] * 5,
    }
    orders = pd.DataFrame(
        [
            ("a", 3, "o1", "buy", 10.0, 0),  # It names the earlier decision.
            ("a", 4, "o1", "buy", 10.0, 0),  # Delivered again.
            ("a", 5, "o1", "refund", -4.0, 0),  # Another event of that order.
            ("a", 3, "o2", "buy", 1.0, None),  # It goes to the last decision.
            ("a", 6, "o2", "buy", 99.0, None),
            ("b", 2, None, "buy", 2.0, None),  # Without an id, equal rows both count.
            ("b", 2, None, "buy", 2.0, None),
            ("b", 2, "o3", "buy", 50.0, 9),  # There is no such decision.
            ("b", 20, "o4", "buy", 60.0, 2),  # Too late.
            ("b", 31, "o5", "buy", 70.0, 3),
            (None, 32, "v", "view", np.inf, None),
        ],
        columns=["user", "at", "order", "type", "amount", "n"],
    )
    orders["at"] = hours(*orders["at"])
    prices = {"sku": ["007", "7", "8", "8"], "ds": ["2026-02-27", "2026-02-28", "2026-02-28", "2026-03-01"]}

    result, log = joined(
        stored("decisions", decisions),
        outcomes=stored("orders", orders),
        decision_id="n",
        outcome_id="order",
        event_column="type",
        event=["buy", "refund", "veiw"],
        value="amount",
        window="12h",
        snapshots={
            "input": stored("prices", prices | {"price": [1, 2, 3, 4]}),
            "key": "sku",
            "decision_key": "item",
        },
    )

    assert log.drop(columns=["user", "item", "at", "extra", "veiw", "veiw_amount"]).fillna(-1).to_dict(
        "list"
    ) == {
        "n": [0, 1, 2],
        "amount": [6, 1, 4],
        "buy": [1, 1, 2],
        "buy_amount": [10, 1, 4],
        "refund": [1, 0, 0],
        "refund_amount": [-4, 0, 0],
        "price": [2, 3, -1],
    }
    counts = ("decisions", "rows", "immature_rows", "duplicate_rows", "rows_without_snapshot")
    assert [result[key] for key in counts] == [5, 3, 1, 1, 1]
    fates = {"credited": 5, "immature": 1, "unmatched": 2, "duplicate": 2, "ignored": 1, "quarantined": 0}
    assert result["outcomes"][0].items() >= (fates | {"rows": 11, "conflicting": 1}).items()
    assert [each["check"] for each in result["problems"]] == [
        "absent_event",
        "duplicate",
        "conflicting_outcomes",
    ]
    assert 'Did you mean "view"?' in result["problems"][0]["message"]
