"""Datasets into batches, through Petastorm."""
