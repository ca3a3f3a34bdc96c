"""Replay buffers: columns in a ring, sampled as NumPy batches."""
