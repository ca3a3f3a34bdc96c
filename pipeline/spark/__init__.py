"""Spark stages. The only part of Timeloom that imports pyspark."""

from timeloom.pipeline.exports import export_lazily

export_lazily(
    __name__,
    {
        "dataframes": ["bad_rows", "build_timeline", "to_spark"],
        "joining.stage": ["build_log", "join"],
        "session.session": ["spark_session"],
        "stages": ["prepare", "timeline", "validate"],
    },
)
