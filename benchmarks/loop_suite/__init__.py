"""A simulated product for the daily loop."""
