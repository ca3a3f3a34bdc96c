"""`join`: builds a log from tables of decisions, outcomes and feature snapshots."""
