"""Estimator studies: logs from a simulator, every estimator on them, and the truth to compare with."""
