"""`prepare --update`: reads only the days that a dataset lacks, and joins them to its stored steps.

From there on the steps take the path of a rebuild, so the outcome is a rebuild's. Where the stored steps
cannot give that, the dataset is built anew.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from timeloom.pipeline.config.etl import PrepareSettings
from timeloom.pipeline.errors import DataError, UsageError, listing
from timeloom.pipeline.formats.dataset import SPLITS, Dataset, DatasetManifest
from timeloom.pipeline.progress import log, progress
from timeloom.pipeline.redaction import redact_settings
from timeloom.pipeline.spark.dataset.chunked_steps import ChunkedSteps, Chunks, for_python, steps_of
from timeloom.pipeline.spark.dataset.writing import LostRowsError
from timeloom.pipeline.spark.internals import from_arrow_schema
from timeloom.pipeline.spark.kernels.stored_steps import STORED, Merger
from timeloom.pipeline.spark.partitioning import one_task_each
from timeloom.pipeline.spark.preparing.building import Job, Result, built, publish
from timeloom.pipeline.spark.preparing.files import spark_urls
from timeloom.pipeline.spark.preparing.ledger import Ledger, Spans, StaleError, obstacle_in, reading_of
from timeloom.pipeline.spark.preparing.names import spans_of, updated_names
from timeloom.pipeline.spark.session.errors import spark_errors
from timeloom.pipeline.spark.sources.day_stamps import NO_DAY, day_stamps
from timeloom.pipeline.spark.sources.files.scans import WHOLE_FILES
from timeloom.pipeline.spark.sources.reading import read_source
from timeloom.pipeline.spark.sources.schema.known_types import KnownTypes, LargeCodesError
from timeloom.pipeline.spark.steps import read_rows
from timeloom.pipeline.storage.artifacts import STORED_STEPS
from timeloom.pipeline.storage.location import Location, PathLike
from timeloom.pipeline.storage.parquet import read_parquet


def dataset_to_update(output: PathLike, settings: PrepareSettings, overwrite: bool) -> Dataset | None:
    """The dataset at `output`, if there is one. Only `overwrite` replaces one of other settings."""
    if not (Location.of(output) / DatasetManifest.file_name).exists():
        return None
    try:
        dataset = Dataset.open(output)
    except DataError:
        if overwrite:
            return None
        raise
    given = redact_settings(settings.recorded())
    del given["from_ds"], given["to_ds"]
    if changed := next(_differences(dataset.manifest.config, given), None):
        if overwrite:
            return None
        raise UsageError(
            f"the dataset {dataset.folder} was prepared with {changed}. Give --update the same settings, or "
            "add --overwrite to build it anew."
        )
    return dataset


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in sorted(before.keys() & now.keys()):  # A later release has more settings.
        if name == "normalization":
            yield from _differences(before[name], now[name], f"{name}.")
        elif before[name] != now[name]:
            yield f"{prefix}{name}={before[name]!r}, not {now[name]!r}"


def updated(job: Job, earlier: Dataset, forgets: bool) -> Result:
    """Bring `earlier` to the job's date range. Days that the table has lost stay, unless it `forgets`."""
    with progress("Reading the table"):
        stamps = day_stamps(job.spark, job.source, job.settings)
    try:
        with spark_errors():
            return _from_stored_steps(job, earlier, stamps, forgets)
    except StaleError as error:
        why = str(error)
    except LargeCodesError:
        why = "a feature has turned out to hold codes"
    except LostRowsError:
        why = "the new rows fall between earlier ones"
    except (DataError, UsageError) as error:
        if error.result:  # The audit's findings are a rebuild's.
            raise
        why = f"the new days alone gave an error ({error})"
    if not forgets and (lost := _lost_days(job, earlier, stamps)):
        raise DataError(
            f"the dataset {earlier.folder} must be built anew, since {why}; and the table lacks its days "
            f"{listing(sorted(lost))}. Give a table that has them, or add --overwrite to do without them."
        )
    log.info("Building the dataset anew, since %s", why)
    result = built(job, stamps)
    return result | {
        "read_from_ds": None,
        "notes": [*result["notes"], f"the dataset was built anew, since {why}"],
    }


def _from_stored_steps(job: Job, earlier: Dataset, stamps: dict[str, str], forgets: bool) -> Result:
    settings = job.settings
    if obstacle := obstacle_in(settings):
        raise StaleError(obstacle)
    ledger, first_nearby = Ledger.of(earlier), settings.days(settings.lookahead_days)[0] or ""
    oldest, last = settings.days_to_read()
    stored = {
        day: stamp
        for day, stamp in ledger.stamps.items()
        if (oldest or "") <= day <= (last or day) or day == NO_DAY
    }
    lost = sorted(stored.keys() - stamps.keys() - {NO_DAY})
    expired = lost if not forgets and any(day >= first_nearby for day in lost) else []
    stamps = {day: stored[day] for day in expired} | stamps
    changed = {day for day in {*stored, *stamps} if stored.get(day) != stamps.get(day)}
    changed -= {day for day in lost if day < first_nearby}  # Their keys are simply left out.
    new_from = min(changed | {max(stamps.keys() - expired, default=NO_DAY)})
    if first_nearby < ledger.first_nearby:
        raise StaleError("the range starts earlier than it did")
    if not any(first_nearby <= day < new_from for day in stored) or (expired and expired[-1] > new_from):
        raise StaleError(
            f"the table's rows {f'of {new_from}' if new_from else 'without a day'} are new or have changed"
        )
    first, final = settings.days()
    thinned = {
        day: each
        for day, each in ledger.thinned.items()
        if (first or "") <= day < new_from and day <= (final or day)
    }
    with progress("Reading the table"):
        gone = [*(ledger.stamps.keys() - stamps.keys())]
        steps, spans = _joined(job, earlier, ledger, new_from, gone, first_nearby)
    changes = {
        "stamps": stamps,
        "first_nearby": first_nearby,
        "names": steps.source.names,
        "spans": spans,
        "thinned": thinned,
    }
    result = publish(job, steps, ledger.model_copy(update=changes), earlier)
    notes = [f"only the days from {new_from} on were read"]
    if kept := [day for day in expired if day >= (first or "")]:
        notes.append(f"the table lacks the days {listing(kept)}, whose rows stay (--overwrite drops them)")
    return result | {"read_from_ds": new_from, "notes": [*result["notes"], *notes]}


def _joined(
    job: Job, earlier: Dataset, ledger: Ledger, new_from: str, gone: list[str], first_nearby: str
) -> tuple[ChunkedSteps, Spans]:
    """The stored steps before the day `new_from`, and the table's from then on."""
    settings = job.settings
    in_range = date.fromisoformat(new_from) + timedelta(settings.lookahead_days)
    only_new = settings.model_copy(update={"from_ds": in_range.isoformat(), "lookback_days": 0})
    known = KnownTypes(large_codes=frozenset(ledger.large_codes))
    checked = replace(
        read_rows(job.spark, job.source, only_new, known, surveys_ends=False), settings=settings
    )
    if checked.has_lost_rows:
        raise StaleError("some bad rows may be of any episode")
    rows, packer = for_python(checked, settings, ledger.usual_ids)
    if differ := [
        name for name, digest in reading_of(checked, packer.chunker).items() if ledger.reading[name] != digest
    ]:
        raise StaleError(f"the new days have other {differ[0]} than the earlier ones")
    held = {day for day in ledger.stamps if day < new_from} - {*gone}
    new_spans = spans_of(checked.source, only_new.days_to_read())
    names, spans = updated_names(ledger, held, checked.source.names, new_spans)
    merger = Merger(packer, ledger.buckets, new_from, gone, first_nearby, settings.days())
    sizes = {
        name: size for name, size in earlier.manifest.files.items() if name.startswith(f"{STORED_STEPS}/part")
    }
    reader = job.spark.read.options(**WHOLE_FILES).schema(from_arrow_schema(STORED))
    both = reader.parquet(*spark_urls(job.spark, earlier, sizes)).union(
        rows.mapInArrow(merger.send, from_arrow_schema(STORED))
    )
    packed = one_task_each(both, "bucket", range(ledger.buckets)).mapInArrow(
        merger.merge, from_arrow_schema(packer.schema)
    )
    named = replace(checked, source=replace(checked.source, names=names))
    return steps_of(named, Chunks(packed, packer.chunker, packer.summaries)), spans


def _lost_days(job: Job, earlier: Dataset, stamps: dict[str, str]) -> set[str]:
    """The dataset's days within the date range that the table lacks."""
    lost = _days_of(earlier, job.settings) - stamps.keys()
    if lost and NO_DAY in stamps:  # They may only be spelled otherwise.
        settings = job.settings
        carried, days = settings.carried_columns, settings.days_to_read()
        rows = read_source(job.spark, job.source, settings, carried, days, settings.optional_columns).frame
        lost -= {day for (day,) in rows.select("ds").distinct().collect()}
    return lost


def _days_of(dataset: Dataset, settings: PrepareSettings) -> set[str]:
    """The days within the date range that the dataset has rows of."""

    def days(stream: Any) -> pa.Array:
        return pq.ParquetFile(stream).read(["ds"])["ds"].unique()

    (first, last), files = settings.days(), [file for split in SPLITS for file in dataset.files(split)]
    found = {day for file in files for day in read_parquet(file, days).to_pylist()}
    return {day for day in found if day and (first or day) <= day <= (last or day)}
