"""What a policy does and for whom it gains: a report's `drivers`, `segments` and `exploration`."""
