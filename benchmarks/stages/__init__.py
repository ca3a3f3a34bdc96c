"""The parts of speed.py: a module for each stage, and the peers that they are measured beside."""
