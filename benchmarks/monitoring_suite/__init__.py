"""The cases of benchmarks/monitoring.py."""
