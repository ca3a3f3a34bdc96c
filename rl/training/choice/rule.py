"""Which of several scored candidates to keep."""

from collections.abc import Sequence
from dataclasses import dataclass

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.selection import Selected


@dataclass(frozen=True)
class Candidate:
    name: str
    selected: Selected
    evidence: str | None = None
    """What speaks for it beyond the select split, as a clause."""


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate, str]:
    """The one to keep, and why, as a sentence. Earlier ones win where all else is equal.

    The select split is a seventh of the train split, and seldom tells two good policies apart. So a learner
    whose departures from the logger were checked there stands until the select split clearly refutes it.
    """
    standing = [
        each for each in candidates if not any(other.selected.beats(each.selected) for other in candidates)
    ]
    if len(standing) == 1:
        return standing[0], "On the select split, each other candidate is clearly beaten."
    tied = f"The select split cannot tell {len(standing)} candidates apart"
    if backed := [each for each in standing if each.evidence]:
        return backed[0], f"{tied}. This one {backed[0].evidence}."
    nearest = max(each.selected.agreement for each in standing) - THRESHOLDS.agreement_resolution
    near = [each for each in standing if each.selected.agreement >= nearest]
    return near[0], f"{tied}, and this one is nearest the logger."
