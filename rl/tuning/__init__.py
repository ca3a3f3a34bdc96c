"""Tuning: a search over algorithms and their settings, scored on the select split."""
