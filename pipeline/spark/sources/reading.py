"""From a user's `SRC` to a `Source`."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, MapType

from timeloom.pipeline.artifacts import read_manifest
from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.schema import ActionKind, Names, TimelineManifest, columns
from timeloom.pipeline.source_settings import SourceSettings
from timeloom.pipeline.spark.sources.source import ORIGINAL, UNPARSABLE, Source
from timeloom.pipeline.storage import Location, PathLike


def read_source(
    spark: SparkSession,
    source: PathLike | DataFrame,
    settings: SourceSettings,
    carry: Sequence[str] = (),
    dates: tuple[str | None, str | None] = (None, None),
) -> Source:
    """The table at `source`, with Timeloom's column names and types."""
    manifest = None
    if isinstance(source, DataFrame):
        frame = source
    else:
        place = Location.of(source)
        if not place.exists():
            raise UsageError(f"there is no table at {place}: the path does not exist")
        paths = [place.path]
        if (place / TimelineManifest.file_name).exists():
            manifest = read_manifest(place, TimelineManifest)
            paths = [(place / name).path for name in manifest.files]
        frame = spark.read.option("basePath", place.path).parquet(*paths)
    kind: ActionKind = "discrete"
    if isinstance(frame.schema["action"].dataType, MapType):
        kind = "parametric" if "possible_actions" in frame.columns else "continuous"
    steps = None
    if not manifest and isinstance(frame.schema["reward"].dataType, ArrayType):
        steps = frame.agg(F.max(F.size("reward"))).collect()[0][0]
    ours = [column.name for column in columns(kind) if column.name in frame.columns]
    nothing = F.lit(None).cast("string")
    frame = frame.select(*dict.fromkeys([*ours, *carry]), nothing.alias(UNPARSABLE), nothing.alias(ORIGINAL))
    return Source(
        frame.withColumn("ds", F.col("ds").cast("string")) if "ds" in ours else frame,
        settings.action_kind or (manifest.action_kind if manifest else kind),
        "next_state_features" in ours,
        manifest.multi_steps if manifest else steps,
        manifest.names if manifest else Names(),
        manifest.environment if manifest else None,
    )
