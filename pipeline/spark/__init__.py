"""Spark stages. The only part of Timeloom that imports pyspark."""
