"""Policies that choose an ordered list of candidates."""
