"""The flags of `join`, and its result in words. It imports nothing heavy, so that help is instant."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from timeloom.pipeline.errors import listing

if TYPE_CHECKING:
    from timeloom.jobs.cli.arguments import _Parser

_SOURCE = "a file, folder or URL (Parquet, ORC, JSON Lines, CSV), or table:db.name"
_FATES = {
    "credited": "credited",
    "immature": "for immature decisions",
    "unmatched": "without a decision",
    "duplicate": "duplicates",
    "ignored": "of other event types",
    "quarantined": "set aside",
}
_BAR = 30


def add_flags(parser: "_Parser") -> None:
    parser.need("--decisions SRC", _SOURCE)
    parser.need("--key COLUMN...", "whose decision it is, such as user_id")
    parser.need("--time COLUMN", "when it was made: a timestamp, a date or an epoch number")
    parser.output()
    parser.flag("--outcomes SRC...", "a table of what happened afterwards")
    parser.flag("--outcome-time COLUMN", "its times (default: the name of --time)")
    parser.flag("--outcome-key COLUMN...", "its key (default: the name of --key)")
    parser.flag("--outcome-id COLUMN", "outcomes with the same id count once")
    parser.flag("--value COLUMN...", "a column to sum for each decision")
    parser.flag("--count NAME", "add a column that counts each decision's outcomes")
    parser.flag("--event-column COLUMN", "the outcomes' event types")
    parser.flag("--event TYPE...", "a type to take, which gets columns of its own")
    parser.flag("--window 2d", "how long after a decision an outcome counts")
    parser.flag("--until TIME", "up to when the outcomes are complete (default: the latest one)")
    parser.flag("--credit last|first|even", "which decisions in the window get an outcome (default last)")
    parser.flag("--decision-id COLUMN", "the column by which an outcome names its decision")
    parser.flag("--snapshots SRC...", "a table of features over time")
    parser.flag("--snapshot-time COLUMN", "its times (default ds); a date counts from the end of that day")
    parser.flag("--snapshot-key COLUMN...", "its key (default: the name of --key)")
    parser.flag("--max-age 3d", "take no older snapshot")
    parser.flag("--from-ds D", "the first date to take decisions from")
    parser.flag("--to-ds D", "the last date to take decisions from")
    parser.flag("--on-bad-rows fail|quarantine", "stop (default), or set them aside")
    parser.spark()


def summary(result: dict[str, Any]) -> Iterator[str]:
    from timeloom.pipeline.formats.joined import example_line

    if "error" in result:  # The error already lists the faults.
        return
    labels = {
        "immature_rows": "immature",
        "duplicate_rows": "exact duplicates",
        "quarantined_rows": "set aside",
    }
    others = "".join(f", {result[key]:,} {label}" for key, label in labels.items() if result[key])
    yield f"{result['decisions']:,} decisions: {result['rows']:,} written{others}"
    for table in result["outcomes"]:
        fates = ", ".join(f"{table[key]:,} {label}" for key, label in _FATES.items() if table[key])
        yield f"{table['rows']:,} {table['name']}: {fates or 'none'}"
        complete = f"; complete until {table['until']}" if table["until"] else ""
        yield f"  Added {listing(table['columns'])}{complete}"
        yield from _delays(table["delays"])
    for table in result["snapshots"]:
        without = table["rows_without_snapshot"]
        yield f"{result['rows'] - without:,} rows with {table['name']}, {without:,} without"
        yield f"  Added {listing(table['columns'])}"
    if result["quarantine"]:
        yield f"The rows set aside are in {result['quarantine']}"
    yield from (f"note: {note}" for note in result["notes"])
    for problem in result["problems"]:
        yield f"{problem['severity']}: {problem['message']}"
        yield from (f"  {example_line(example)}" for example in problem["examples"])


def _delays(bins: list[dict[str, Any]]) -> Iterator[str]:
    counts = [each["outcomes"] for each in bins]
    if not any(counts):
        return
    yield "  Delay after the decision:"
    width = len(f"{max(counts):,}")
    for at, each in enumerate(bins):
        if at and bins[at - 1]["in_window"] and not each["in_window"]:
            yield "    (the window ends)"
        label, count = f"up to {each['up_to']}" if each["up_to"] else "later", each["outcomes"]
        bar = "#" * round(_BAR * count / max(counts))
        yield f"    {label:<12} {count:>{width},} {count / sum(counts):>4.0%} {bar}".rstrip()
