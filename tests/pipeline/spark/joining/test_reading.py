"""Times, keys and values as warehouses store them, and rows that are wrong."""

import json
from datetime import UTC, date, datetime

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from timeloom.pipeline.config.join import JoinSettings, ReadSettings
from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.spark import build_log
from timeloom.pipeline.spark.joining.columns import IS_DAY, TIME
from timeloom.pipeline.spark.joining.keys import matching_keys
from timeloom.pipeline.spark.joining.times import Spelling, end_of_day, with_time
from timeloom.pipeline.spark.sources.files.raw_table import RawTable

NOON = 1_774_785_600
"""2026-03-29 12:00 UTC, which was 14:00 in Paris. That day began there at 23:00 UTC, and had 23 hours."""
MIDNIGHT = NOON - 13 * 3600


@pytest.fixture
def foreign_session(spark):
    changed = {"spark.sql.session.timeZone": "America/New_York", "spark.sql.timestampType": "TIMESTAMP_NTZ"}
    before = {key: spark.conf.get(key) for key in changed}
    for key, value in changed.items():
        spark.conf.set(key, value)
    yield spark
    for key, value in before.items():
        spark.conf.set(key, value)


def read_times(rows, **settings):
    (field,) = RawTable(rows, "").fields()
    rows = with_time(rows, field, ReadSettings(time_zone="Europe/Paris", **settings), Spelling(False, "dmy"))
    return rows.select(F.col(TIME) / 10**6, IS_DAY)


def test_every_spelling_of_a_time(foreign_session):
    instants = [
        "2026-03-29 14:00:00",
        "2026-03-29T12:00:00Z",
        "2026-03-29 08:00:00.000-04:00",
        "29.03.2026 14:00",
    ]
    instants += ["Mar 29, 2026 2:00 pm", "20260329T140000", "2026-03-29 14:00", f"{NOON}.0", f" {NOON}000"]
    days = ["2026-03-29", "20260329", "29/03/2026", "March 29, 2026", "29 Mar 2026", "2026/3/29"]
    wrong = ["2026-02-30", "9999-12-31", "12", "202603291400", "soon", "1e99", None]
    texts = {**dict.fromkeys(instants, (NOON, False)), **dict.fromkeys(days, (MIDNIGHT, True))}
    numbers = {NOON * 1000**power: (NOON, False) for power in range(4)} | {20260329: (MIDNIGHT, True)}
    cases = [
        ("string", texts | dict.fromkeys(wrong), {}),
        ("long", numbers | dict.fromkeys([0, 20261399, 2**63 - 1]), {}),
        ("double", {NOON + 0.25: (NOON + 0.25, False), float("nan"): None, 1e300: None}, {}),
        ("int", {20541: (MIDNIGHT, True), 20260329: None}, {"epoch_unit": "d"}),
        ("date", {date(2026, 3, 29): (MIDNIGHT, True)}, {}),
        ("timestamp_ntz", {datetime(2026, 3, 29, 14): (NOON, False)}, {}),
        ("timestamp_ltz", {datetime(2026, 3, 29, 12, tzinfo=UTC): (NOON, False)}, {}),
    ]
    for kind, expected, settings in cases:
        rows = foreign_session.createDataFrame([(value,) for value in expected], f"`a.b` {kind}").coalesce(1)
        found = [None if row[0] is None else tuple(row) for row in read_times(rows, **settings).collect()]
        assert dict(zip(expected, found, strict=True)) == expected
    ended = foreign_session.range(1).select(end_of_day(F.lit(MIDNIGHT * 10**6), "Europe/Paris"))
    assert ended.first()[0] == (MIDNIGHT + 23 * 3600) * 10**6


def test_keys_of_different_types(spark):
    literals = {
        "int": "7",
        "double": "7D",
        "decimal": "7.00BD",
        "padded": "'007'",
        "pandas": "'7.0'",
        "text": "'7'",
        "large": "12345678901234D",
        "digits": "'12345678901234'",
        "a": "'a'",
        "a7": "'a7'",
        "empty": "''",
    }
    row = spark.range(1).selectExpr(*(f"{value} AS `{name}`" for name, value in literals.items()))
    fields = {field.name: field for field in RawTable(row, "").fields()}
    expected = {f"int {other}": True for other in ("double", "decimal", "padded", "pandas", "text")}
    expected |= {"large digits": True, "text padded": False, "int large": False, "a,text a7,empty": False}
    keys = [[[fields[name] for name in key.split(",")] for key in pair.split()] for pair in expected]
    equal = [left == right for left, right in (matching_keys(pair, from_text=False) for pair in keys)]
    assert dict(zip(expected, row.select(*equal).first(), strict=True)) == expected


def test_text_files_and_their_bad_rows(tmp_path, joined):
    (tmp_path / "decisions.csv").write_text(
        "n;user;at;f_bid\n0;7;13.03.2026 10:00;1.234,5\n1;8;14.03.2026 00:00;0,5\n"
        "2;;13.03.2026 10:00;1\n3;7;never;1\n4;7;;1\n5;7\n"
    )
    outcomes = [
        ("7.0", "2026-03-13T11:00:00Z", 2.5),
        (7, "2026-03-13T11:00:00Z", "much"),
        (8, 1773446400, "NaN"),
    ]
    lines = (json.dumps(dict(zip(("user", "at", "amount"), row, strict=True))) for row in outcomes)
    (tmp_path / "outcomes.jsonl").write_text("\n".join(lines))
    (tmp_path / "snapshots.csv").write_text(
        "user,ds,f_plan\n7,2026-03-12,free\n7,2026-03-13,pro\n8,2026-03-13,pro\n"
    )
    settings = {
        "outcomes": tmp_path / "outcomes.jsonl",
        "value": "amount",
        "window": "2h",
        "until": "2026-03-15",
    }
    settings |= {"snapshots": tmp_path / "snapshots.csv"}

    result, log = joined(tmp_path / "decisions.csv", on_bad_rows="quarantine", **settings)

    assert log.drop(columns="n").to_numpy().tolist() == [
        ["7", pd.Timestamp("2026-03-13 10:00Z"), "1234.5", 2.5, "free"],
        ["8", pd.Timestamp("2026-03-14 00:00Z"), "0.5", 0, "pro"],
    ]
    assert (result["decisions"], result["quarantined_rows"], result["outcomes"][0]["quarantined"]) == (
        6,
        4,
        2,
    )
    aside = {name: pq.read_table(f"{result['quarantine']}/{name}") for name in ("decisions", "outcomes")}
    assert [table["reason"].to_pylist() for table in aside.values()] == [
        ["missing_key", "unparsable", "missing_time", "unparsable,missing_time"],
        ["unparsable", "non_finite"],
    ]
    assert aside["decisions"]["original"][3].as_py() == "5;7"


def test_bad_rows_stop_the_run_before_anything_is_written(stored, joined, tmp_path):
    decisions = stored("decisions", {"user": [1.0, None, 2.0**60], "at": [NOON, NOON, NOON]})
    outcomes = stored("outcomes", {"user": [1, 1], "at": [NOON, 5]})
    with pytest.raises(DataError) as raised:
        joined(decisions, outcomes=outcomes, window="1h")
    for words in (
        f'1 of 3 rows of the decisions have no key\n  key null, time "{NOON}": user is empty',
        "too large to be exact",
        'at is "5", which is not a time before the year 2200; say what it counts with epoch_unit',
        "--on-bad-rows quarantine",
    ):
        assert words in str(raised.value)
    assert not (tmp_path / "log").exists()


def test_what_would_be_a_guess_is_refused(spark):
    decisions = spark.sql(f"SELECT 1 AS user, {NOON} AS at, 2 AS Price")
    daily = spark.sql("SELECT 1 AS user, DATE '2026-03-29' AS ds, 3 AS price")
    settings = {"key": "user", "time": "at"}
    with pytest.raises(UsageError, match=r'would add "price", which the decisions have too.*prefix'):
        build_log(decisions, snapshots=daily, **settings)
    settings |= {"outcomes": daily, "outcome_time": "ds", "window": "1d", "until": "2026-04-01"}
    with pytest.raises(UsageError, match=r"have only dates.*outcome_day=end"):
        build_log(decisions, **settings)
    snapshots = [{"input": daily, "prefix": "end_"}, {"input": daily, "prefix": "start_", "day": "start"}]
    snapshots += [{"input": daily, "prefix": "delayed_", "day": "start", "delay": "13h"}]
    log = build_log(decisions, snapshots=snapshots, outcome_day="end", **settings)
    assert [tuple(row) for row in log.collect()] == [(1, NOON, 2, 1, None, 3, None)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "nothing to join"),
        ({"outcomes": "o"}, "--window 2d"),
        ({"outcomes": "o", "window": 2}, "with a unit"),
        ({"outcomes": "o", "window": "1M"}, "with a unit"),
        ({"outcomes": "o", "window": "1d", "until": "today"}, "a time such as"),
        ({"outcomes": "o", "decision_id": "id", "to_ds": "2026-01-01"}, "--window 2d"),
        ({"outcomes": "o", "window": "1d", "event": "buy"}, "go together"),
        ({"outcomes": "o", "window": "1d", "max_age": "1d"}, "needs --snapshots"),
        ({"snapshots": "s", "snapshot_key": ["a", "b"]}, "differ in length"),
        ({"snapshots": {"input": "s", "maxage": "1d"}}, 'Did you mean "max_age"'),
    ],
)
def test_wrong_settings(settings, words):
    with pytest.raises(UsageError, match=words):
        parse_settings(JoinSettings, {"key": "user", "time": "at"} | settings)
