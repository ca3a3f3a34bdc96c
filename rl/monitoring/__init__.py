"""Watching a policy after its launch: drift, skew between training and serving, and the realised value."""
