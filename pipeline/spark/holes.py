"""Where a bad row is missing from, when it does not say which episode it belongs to."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.spark.working import holds, in_episode


def widest_link(rows: DataFrame) -> tuple[int | None, list[str]]:
    """The largest sequence gap across which steps may be joined, if any, and a note that says why.

    If the steps are evenly spaced but for no more gaps than there are such rows, those gaps are their holes.
    """
    has_episode = holds(F.col("mdp_id") != "")
    lost = rows.where(~has_episode).count()
    if not lost:
        return None, []
    gap = F.try_subtract(F.lead("sequence_number").over(in_episode()), F.col("sequence_number"))
    gaps = rows.where(has_episode).select(gap.alias("gap")).where("gap > 0").groupBy("gap").count()
    usual, wider = gaps.agg(F.min("gap"), F.sum("count") - F.min_by("count", "gap")).collect()[0]
    if not wider:
        return None, []
    about = f"{lost:,} bad rows name no episode"
    if wider > lost:
        return None, [f"{about}, and the steps are unevenly spaced: nothing shows where they are missing"]
    return usual, [f"{about}, so episodes are cut at the {wider:,} sequence gaps above {usual:,}"]
