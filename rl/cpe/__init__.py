"""Counterfactual policy evaluation: what a policy would have earned, judged from another policy's log."""
