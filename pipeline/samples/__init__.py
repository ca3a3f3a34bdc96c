"""Generators of sample logs, for the methods that no stock Gym environment suits."""
