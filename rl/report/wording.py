"""A report in plain words, for the head of its page and of the command's summary."""

from collections.abc import Mapping

from timeloom.rl.limits import REPRICING
from timeloom.rl.report.schema import Interval, Reference, Report, Segment

_MOST_ACTIONS, _LEAST_SHOWN = 3, 0.005


def has_own_baseline(report: Report) -> bool:
    """Whether the policy is held against another one, and not against the log."""
    return bool(report.config.get("baseline", "logged") != "logged")


def plain_verdict(report: Report) -> tuple[str, str]:
    """One sentence in two parts: the verdict, then its size and horizon. The second may be empty."""
    other = "the baseline" if has_own_baseline(report) else "the logged policy"
    change, span = report.difference, _span(report)
    value, lower, upper = (change.value, change.lower, change.upper) if change else (None, None, None)
    if report.verdict != "inconclusive":
        claim = f"The new policy is {report.verdict} than {other}"
    else:
        claim = f"This log cannot tell whether the new policy is better than {other}"
    if value is None or lower is None or upper is None:
        return f"{claim}.", ""
    bounds = f"{gain(report, lower)} to {gain(report, upper)}"
    if report.verdict != "inconclusive":
        size, way = gain(report, abs(value)).lstrip("+"), "more" if value > 0 else "less"
        return f"{claim}:", f"it earns about {size} {way} {span} (95% interval {bounds})."
    minimum = report.config.get("min_effect", 0)
    if upper < 0 or lower > minimum:  # A check withheld the verdict, so the figures must not stand for one.
        return f"{claim}.", ""
    claim += f" by at least {minimum:g}" if minimum else ""
    return f"{claim}:", f"{span}, the change may be anything from {bounds}."


def gain(report: Report, difference: float) -> str:
    """A difference as a percentage of the baseline's value, or as it is unless that is clearly positive."""
    if (scale := baseline_scale(report)) is None:
        return _signed(difference)
    percent = 100 * difference / scale
    return f"{percent:+,.1f}%" if abs(percent) >= 0.1 else f"{_signed(percent, 1)}%"


def baseline_scale(report: Report) -> float | None:
    """The value that percentages are of."""
    baseline: Interval | None = report.baseline
    return baseline.value if baseline and baseline.lower is not None and baseline.lower > 0 else None


def named_references(report: Report) -> dict[str, Reference]:
    """The references that the report has, by what each one does."""
    constant, greedy = report.references.best_constant, report.references.logged_without_exploration
    found: dict[str, Reference] = {f'Always taking "{constant.action}"': constant} if constant else {}
    return found | ({"The logged policy without its exploration": greedy} if greedy else {})


def no_exploration(setting: str | None, has_constraints: bool = False) -> str:
    """What is said of a policy that does not explore. `setting` is the one of `policy` that changes that."""
    said = "The policy does not explore, so its log cannot evaluate any later policy."
    if has_constraints:
        return f"{said} {REPRICING}"
    if setting is None:
        return f"{said} Launch it with some random actions, and log their probabilities."
    return f"{said} To launch with exploration, evaluate and export with --set policy.{setting}=0.1."


def further_reasons(report: Report) -> list[str]:
    """The reasons other than the warnings, which are shown by themselves."""
    return [reason for reason in report.reasons if reason not in (report.caution, report.segment_warning)]


def losing_segments(report: Report) -> str | None:
    """A sentence on the segments in which the policy clearly loses, the largest first."""
    losing = sorted(
        (each for each in report.segments if each.verdict == "worse"), key=lambda each: -each.share
    )
    if not losing or len(report.segments) == 1:
        return None
    where = (f"{each.rule} ({each.share:.0%} of the episodes, by {_loss(each)})" for each in losing)
    return f"The policy clearly loses where {'; and where '.join(where)}."


def main_actions(shares: Mapping[str, float]) -> list[tuple[str, float]]:
    """The most frequent actions with their shares."""
    ranked = sorted(shares.items(), key=lambda each: -each[1])[:_MOST_ACTIONS]
    return [(name, share) for name, share in ranked if share >= _LEAST_SHOWN]


def experiment(report: Report) -> str | None:
    """The A/B test in a sentence or two. None for an older report."""
    if not (test := report.experiment):
        return None
    if not test.units_per_arm:
        return "No A/B test is sized, as there is no estimated gain to confirm."
    said = (
        f"An A/B test needs about {_rough(test.units_per_arm)} users or other units in each arm to confirm "
        f"the estimated gain, with a power of {test.power:.0%}."
    )
    if not test.units_per_arm_at_lower:
        return f"{said} The true gain may be far smaller, and need far more."
    return (
        f"{said} For a gain at the lower end of its interval it needs {_rough(test.units_per_arm_at_lower)}."
    )


def _rough(count: int) -> str:
    """Rounded up to three digits."""
    step = 10 ** max(len(str(count)) - 3, 0)
    return f"{-(-count // step) * step:,}"


def _loss(segment: Segment) -> str:
    change = segment.difference
    assert change is not None
    least, most = (_signed(-(end or 0)).lstrip("+") for end in (change.upper, change.lower))
    return f"{least} to {most}"


def _span(report: Report) -> str:
    if report.horizon is None:
        return "per decision" if report.rows == report.episodes else "per episode"
    unit = "decision" if report.time_unit is None else "time unit"
    return f"over {report.horizon:,} {unit}{'s' * (report.horizon != 1)}"


def _signed(number: float, digits: int = 3) -> str:
    return "0" if not number else f"{number:+,.0f}" if abs(number) >= 100 else f"{number:+.{digits}g}"
