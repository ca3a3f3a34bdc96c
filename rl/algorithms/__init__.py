"""One file for each algorithm: its settings, its networks and its losses."""
