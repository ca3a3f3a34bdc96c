"""The rule that picks one estimate as the headline, and turns it into a verdict."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from timeloom.rl.cpe.reliability import Judged

Verdict = Literal["better", "worse", "inconclusive"]

_PREFERENCE = (("wdr", "pdwis"), ("dm",))
"""Weighted estimates hold even if the model is wrong, so they come first."""
_ROUNDING = 1e-9


def choose_headline(judged: Mapping[str, Judged]) -> str | None:
    """In the first rank that has a reliable estimate, the one whose paired difference varies least."""
    for rank in _PREFERENCE:
        if reliable := [name for name in rank if name in judged and not judged[name].doubt]:
            return min(reliable, key=lambda name: (judged[name].sampled - judged["logged"].sampled).stderr)
    return None


def decide(judged: Mapping[str, Judged], min_effect: float) -> tuple[Verdict, list[str]]:
    """The verdict, and its reasons as sentences."""
    headline, logged = choose_headline(judged), judged["logged"]
    if headline is None:
        tried = (next((name for name in rank if name in judged), None) for rank in _PREFERENCE)
        doubts = [f"{name} is unreliable: {judged[name].doubt}." for name in tried if name]
        return "inconclusive", ["No estimate of the policy's value is reliable.", *doubts]
    if logged.doubt:
        return "inconclusive", [f"The logged value is unreliable: {logged.doubt}."]
    difference = judged[headline].sampled - logged.sampled
    lower, upper = difference.interval()
    rounding = _ROUNDING * np.abs(logged.sampled.value)
    found = (
        f"By {headline}, the policy's value differs from the logged one by {difference.value:+.4g} "
        f"(95% interval {lower:+.4g} to {upper:+.4g})"
    )
    needed = f"the minimum effect of {min_effect:g}" if min_effect else "0"
    if lower > min_effect + rounding:
        return "better", [f"{found}, which is above {needed}."]
    if upper < -rounding:
        return "worse", [f"{found}, which is below 0."]
    return "inconclusive", [f"{found}, which is neither clearly above {needed} nor clearly below 0."]
