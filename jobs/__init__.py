"""Entry points: the command line, spark-submit scripts and run configs."""

from typing import TYPE_CHECKING

from timeloom.pipeline.exports import lazy_exports

if TYPE_CHECKING:
    from timeloom.jobs.distributing import train_on_spark
    from timeloom.jobs.predicting import predict
    from timeloom.jobs.redistributing import redistribute
    from timeloom.jobs.runs import run
    from timeloom.jobs.studying import study

__all__ = ["predict", "redistribute", "run", "study", "train_on_spark"]
__getattr__ = lazy_exports(
    __name__,
    {
        "predict": "predicting",
        "redistribute": "redistributing",
        "run": "runs",
        "study": "studying",
        "train_on_spark": "distributing",
    },
)
