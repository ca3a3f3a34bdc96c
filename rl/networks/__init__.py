"""The networks that algorithms and evaluation are built from."""
