"""A policy as one file: exporting it, the gate before it is published, and deciding with it."""
