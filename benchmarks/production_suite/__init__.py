"""The logs, policies, peers and figures of `benchmarks/production.py`."""
