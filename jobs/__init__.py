"""Entry points: the command line, spark-submit scripts and run configs."""
